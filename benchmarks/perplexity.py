"""Perplexity and size in each weight format, beside llama.cpp's on GGUF files of the same model.

It scores as llama-perplexity does: the text is cut into windows of 512 tokens, and the second half of each counts.
"""

import argparse
import gc
import math
import re
import statistics
import subprocess
from pathlib import Path

from engines import add_request
from tokenizers import Tokenizer

from longstride import SamplingParams
from longstride.checkpoint.source import ModelSource
from longstride.config.options import EngineOptions
from longstride.platform.cores import usable_cores
from longstride.startup.build import build_engine

WINDOW = 512
FORMATS = {
    "float32": {"dtype": "float32"},
    "bfloat16": {"dtype": "bfloat16"},
    "float16": {"dtype": "float16"},
    "fp8": {"quantization": "fp8"},
    "int8": {"quantization": "int8"},
    "int4": {"quantization": "int4"},
    "bfloat16-fp8-cache": {"dtype": "bfloat16", "kv_cache_dtype": "fp8_e4m3"},
}


def ours(source, options, windows):
    gc.collect()  # the engine before this one
    engine = build_engine(source, EngineOptions(**options, speculative_algorithm="NONE"))
    requests = [add_request(engine, window, SamplingParams(max_tokens=1, prompt_logprobs=0)) for window in windows]
    while engine.busy:
        engine.step()
    scores = [entry.logprob for request in requests for entry in request.prompt_logprobs[WINDOW // 2 :]]
    return math.exp(-statistics.fmean(scores)), engine.weight_bytes


def theirs(args, gguf, windows):
    """The size is that of the file's tensors, without its tokenizer."""
    command = [args.llama_bin / "llama-perplexity", "-m", gguf, "-f", args.text, "-c", WINDOW, "-b", WINDOW]
    command += ["--chunks", windows, "-t", args.threads, "--no-escape", "-v"]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace", check=True)
    log = done.stdout + done.stderr
    amount, unit = re.search(r"file size\s*= ([\d.]+) ([MG])iB", log).groups()
    return float(re.search(r"PPL = ([\d.]+)", log)[1]), float(amount) * {"M": 2**20, "G": 2**30}[unit]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument("--windows", type=int, default=32)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS), help="the first is the base")
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--llama-bin", type=Path, help="the programs of a build of llama.cpp")
    parser.add_argument("--gguf", type=Path, nargs="*", default=[])
    args = parser.parse_args()
    if args.gguf and not args.llama_bin:
        parser.error("--gguf needs --llama-bin")

    source = ModelSource(args.model)
    tokens = Tokenizer.from_file(str(source.require("tokenizer.json"))).encode(args.text.read_text("utf-8")).ids
    windows = [tokens[i * WINDOW : (i + 1) * WINDOW] for i in range(min(args.windows, len(tokens) // WINDOW))]
    if not windows:
        parser.error(f"{args.text} has fewer than {WINDOW} tokens")

    results = {name: ours(source, FORMATS[name] | {"threads": args.threads}, windows) for name in args.formats}
    results |= {f"llama.cpp, {gguf.stem}": theirs(args, gguf, len(windows)) for gguf in args.gguf}
    base = results[args.formats[0]][0]
    print(f"| Weights | MiB | Perplexity on {len(windows)} windows | Against {args.formats[0]} |\n|---|---|---|---|")
    for name, (perplexity, nbytes) in results.items():
        print(f"| {name} | {nbytes / 2**20:.1f} | {perplexity:.3f} | {perplexity / base - 1:+.2%} |")


if __name__ == "__main__":
    main()
