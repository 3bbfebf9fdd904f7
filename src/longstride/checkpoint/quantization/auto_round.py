"""AutoRound checkpoints, which use the tensors of GPTQ or AWQ, as their `packing_format` says."""

from longstride.checkpoint.quantization.awq import AWQ_BITS, awq_scheme
from longstride.checkpoint.quantization.gptq import gptq_scheme
from longstride.checkpoint.quantization.method import (
    QuantMethod,
    UnsupportedQuantization,
    present_key,
    read_bits,
    read_choice,
    read_group_size,
)
from longstride.checkpoint.quantization.scheme import QuantScheme
from longstride.checkpoint.settings import Settings

_GPTQ_V1_PACKINGS = ("auto_gptq", "gptq", "auto")  # each may be followed by a colon and a kernel's name
_GPTQ_V2_PACKINGS = ("auto_round", "gptqmodel", "exllamav2", "tritonv2")


class AutoRound(QuantMethod):
    overrides_key = "extra_config"

    def read_schemes(self, config: Settings) -> list[QuantScheme]:
        read_choice(config, "data_type", "int", "int_sym", "int_asym")
        read_choice(config, "rotation_config", None)
        bits = read_bits(config, "bits")
        group_size = read_group_size(config, "group_size")
        is_symmetric = config.get_bool("sym", default=True)

        packing_key = present_key(config, "packing_format", otherwise="backend")
        packing_format = str(config.get(packing_key, "auto_round:auto_gptq"))
        packing = packing_format.removeprefix("auto_round:")

        if "awq" in packing:
            read_choice(config, "bits", AWQ_BITS)
            return [awq_scheme(group_size, is_symmetric=is_symmetric)]
        if packing in _GPTQ_V2_PACKINGS:
            return [gptq_scheme(bits, group_size, is_symmetric=is_symmetric, is_v1=False)]
        if packing.partition(":")[0] in _GPTQ_V1_PACKINGS:
            return [gptq_scheme(bits, group_size, is_symmetric=is_symmetric, is_v1=True)]
        raise UnsupportedQuantization(f"{packing_key} {packing_format}")
