"""Adds random weights to a GGUF file that both Longstride and llama.cpp can time."""

import gguf
import numpy as np

RNG = np.random.default_rng(0)


def random_floats(*shape: int) -> np.typing.NDArray[np.float32]:
    return RNG.standard_normal(shape, np.float32) * np.float32(shape[-1] ** -0.5)


def add_matrix(writer: gguf.GGUFWriter, name: str, out_features: int, in_features: int) -> None:
    """Adds a matrix in Q8_0."""
    q8_0 = gguf.GGMLQuantizationType.Q8_0
    writer.add_tensor(f"{name}.weight", gguf.quantize(random_floats(out_features, in_features), q8_0), raw_dtype=q8_0)


def finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
