// Finds the instruction sets that this machine can run.
#pragma once

#include <string>
#include <vector>

#include "ops.h"

namespace longstride {

struct InstructionSet {
  std::string name;
  const Ops* ops;
};

std::vector<InstructionSet> instruction_sets();  // best first

}  // namespace longstride
