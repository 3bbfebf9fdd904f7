"""The gap between our log-probabilities and transformers', on the checkpoints that the tests use and on real ones.

Usage, in the checkout: python -m benchmarks.accuracy [cpu | triton]
"""

import sys
import tempfile
from pathlib import Path

from tests.checkpoints import SMOLLM
from tests.models.test_against_transformers import (
    REAL_HEADS,
    SHAPES,
    long_errors,
    worst_error,
    worst_error_on_real_weights,
)

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def main(backend="cpu"):
    print("| Checkpoint | Weights | Mean gap | Worst gap |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        worst = max(worst_error(Path(folder, shape), backend, shape) for shape in SHAPES)
        print(f"| {len(SHAPES)} small random shapes | float32 | | {worst:.1e} |")
        for family in REAL_HEADS:
            for quantization in (None, "int8", "int4"):
                errors = long_errors(Path(folder, family), backend, family, quantization)
                figures = f"{errors.mean():.4f} | {errors.max():.3f}"
                print(f"| random {family}, 8,224 tokens | {quantization or 'bfloat16'} | {figures} |", flush=True)
    for name in (SMOLLM, GRANITE):
        print(
            f"| {name.partition('/')[2]} | float32 | | {worst_error_on_real_weights(backend, name):.1e} |", flush=True
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
