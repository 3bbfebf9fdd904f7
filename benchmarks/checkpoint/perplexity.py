"""Measures perplexity and size in each weight format, beside llama.cpp's on GGUF files of the same model.

    python -m benchmarks.checkpoint.perplexity MODEL TEXT [--llama-bin DIR --gguf FILE...]

It scores as llama-perplexity does: the text is cut into windows of 512 tokens, and the second half of each counts.
"""

import gc
import math
import statistics
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from benchmarks.common.arguments import new_parser
from benchmarks.common.driver import Driver
from benchmarks.common.memory import MIB
from benchmarks.common.tables import print_header, print_row
from benchmarks.peers.llama_cpp import LLAMA_BIN_HELP, LlamaCpp, Perplexity
from longstride.checkpoint.source import ModelSource
from longstride.config.options import EngineOptions
from longstride.config.sampling_params import SamplingParams
from longstride.frontend.tokenization.tokenizer import Tokenizer
from longstride.platform.cores import count_usable_cores
from longstride.startup.build import build_engine

WINDOW_LENGTH = 512
OPTIONS_BY_FORMAT = {
    "float32": {"dtype": "float32"},
    "bfloat16": {"dtype": "bfloat16"},
    "float16": {"dtype": "float16"},
    "fp8": {"quantization": "fp8"},
    "int8": {"quantization": "int8"},
    "int4": {"quantization": "int4"},
    "bfloat16-fp8-cache": {"dtype": "bfloat16", "kv_cache_dtype": "fp8_e4m3"},
}


def encode_file(model: str, text_file: Path) -> list[int]:
    """Encodes a file with its line ends as they are, since that is how llama.cpp reads it."""
    return Tokenizer(ModelSource(model)).encode(text_file.read_bytes().decode())


def read_windows(model: str, text_file: Path, max_windows: int) -> list[list[int]]:
    """Cuts a text into windows. If the tokenizer adds a BOS, that replaces the first token of each."""
    token_ids = encode_file(model, text_file)
    bos = Tokenizer(ModelSource(model)).encode("")
    num_windows = min(max_windows, len(token_ids) // WINDOW_LENGTH)
    if num_windows == 0:
        raise SystemExit(f"{text_file} has fewer than {WINDOW_LENGTH} tokens")

    windows = []
    for start in range(0, num_windows * WINDOW_LENGTH, WINDOW_LENGTH):
        windows.append(bos + token_ids[start + len(bos) : start + WINDOW_LENGTH])
    return windows


def measure_perplexity(model: str, windows: Sequence[list[int]], **options: Any) -> Perplexity:
    gc.collect()  # frees the engine before this one
    engine_options = EngineOptions(speculative_algorithm="NONE", **options)
    with closing(build_engine(ModelSource(model), engine_options)) as engine:
        driver = Driver(engine)
        completions = [driver.add(window, SamplingParams(max_tokens=1, prompt_logprobs=0)) for window in windows]
        driver.step_until_done()

    logprobs = []
    for completion in completions:
        assert completion.prefill
        second_half = completion.prefill.prompt_logprobs[WINDOW_LENGTH // 2 :]
        logprobs += [entry.logprob for entry in second_half]
    return Perplexity(math.exp(-statistics.fmean(logprobs)), engine.weight_bytes)


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument("--windows", type=int, default=32)
    parser.add_argument(
        "--formats", nargs="+", choices=OPTIONS_BY_FORMAT, default=list(OPTIONS_BY_FORMAT), help="the first is the base"
    )
    parser.add_argument("--threads", type=int, default=count_usable_cores())
    parser.add_argument("--llama-bin", type=Path, help=LLAMA_BIN_HELP)
    parser.add_argument("--gguf", type=Path, nargs="*", default=[])
    args = parser.parse_args()
    if args.gguf and not args.llama_bin:
        parser.error("--gguf needs --llama-bin")

    windows = read_windows(args.model, args.text, args.windows)
    results = {}
    for format in args.formats:
        results[format] = measure_perplexity(args.model, windows, threads=args.threads, **OPTIONS_BY_FORMAT[format])
    for gguf_file in args.gguf:
        llama = LlamaCpp(args.llama_bin, gguf_file, args.threads)
        label = f"llama.cpp, {gguf_file.stem}"
        results[label] = llama.perplexity(args.text, window_length=WINDOW_LENGTH, num_windows=len(windows))

    base = args.formats[0]
    print_header("Weights", "MiB", f"Perplexity on {len(windows)} windows", f"Against {base}")
    for label, result in results.items():
        change = result.value / results[base].value - 1
        print_row(label, f"{result.weight_bytes / MIB:.1f}", f"{result.value:.3f}", f"{change:+.2%}")


if __name__ == "__main__":
    main()
