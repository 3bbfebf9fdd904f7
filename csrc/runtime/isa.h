// Finds the instruction sets (ISAs) that this machine can run.
#pragma once

#include <string>
#include <vector>

#include "ops.h"

namespace longstride {

struct Isa {
  std::string name;
  const OpTable* ops;
};

// Returns them with the best first.
std::vector<Isa> supported_isas();

}  // namespace longstride
