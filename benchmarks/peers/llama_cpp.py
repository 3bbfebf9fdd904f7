"""Runs the programs of a native build of llama.cpp or ik_llama.cpp. Other benchmarks use this."""

import json
import re
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from benchmarks.common.cpu_engine import CONTEXT_LENGTH, NUM_SINGLE_TURNS, NUM_STEPS, Work

LLAMA_BIN_HELP = "the folder with the programs of a native build of llama.cpp"
_BYTES_BY_UNIT = {"MiB": 2**20, "GiB": 2**30}


class Perplexity(NamedTuple):
    value: float
    weight_bytes: float


class _Setting(NamedTuple):
    """The flags of one run of llama-batched-bench. Each run times a prefill, and then a batch's decode."""

    num_requests: int
    flash_attention: str


@dataclass(frozen=True)
class LlamaCpp:
    """One GGUF file in llama.cpp."""

    bin_folder: Path
    gguf_file: Path
    num_threads: int

    def tokenize(self, text_file: Path) -> list[int]:
        result = self.run("llama-tokenize", "--ids --no-escape --log-disable", text_file)
        return list(json.loads(result.stdout))

    def perplexity(self, text_file: Path, *, window_length: int, num_windows: int) -> Perplexity:
        """Its `weight_bytes` counts the file's tensors, and not its tokenizer."""
        flags = f"-c {window_length} -b {window_length} --chunks {num_windows} -t {self.num_threads} --no-escape -v"
        result = self.run("llama-perplexity", flags, text_file)

        log = result.stdout + result.stderr
        value = _search(r"PPL = ([\d.]+)", log)[1]
        size, unit = _search(r"file size\s*= ([\d.]+) ([MG]iB)", log).groups()
        return Perplexity(float(value), float(size) * _BYTES_BY_UNIT[unit])

    def run(self, program: str, flags: str, text_file: Path | None = None) -> subprocess.CompletedProcess[str]:
        command = [str(self.bin_folder / program), "-m", str(self.gguf_file), *flags.split()]
        if text_file:
            command += ["-f", str(text_file)]
        return subprocess.run(command, capture_output=True, text=True, errors="replace", check=True)


class LlamaCppTimer:
    """Times llama.cpp in rounds. The first tries flash attention on and off; later ones keep what won each work."""

    def __init__(self, llama: LlamaCpp, works: Sequence[Work], *, has_recurrent_state: bool = False) -> None:
        self._llama = llama
        self._works = works
        self._has_recurrent_state = has_recurrent_state

        batch_sizes = {work.num_requests for work in works}
        self._settings = {_Setting(size, flash) for size in batch_sizes for flash in ("on", "off")}

    def run_round(self) -> dict[Work, float]:
        """Returns the best tokens a second for each work."""
        speeds_by_setting = {setting: self._run(setting) for setting in sorted(self._settings)}

        best_speeds = {}
        winners = {}
        for work in self._works:
            speeds = {setting: speeds.get(work, 0) for setting, speeds in speeds_by_setting.items()}
            winners[work] = max(speeds, key=speeds.__getitem__)
            best_speeds[work] = speeds[winners[work]]

        # Every run times the prefill, so that needs a run of its own only if no decode shares its flash attention.
        prefill_winner = winners.pop(Work.PREFILL)
        self._settings = set(winners.values())
        if all(setting.flash_attention != prefill_winner.flash_attention for setting in self._settings):
            self._settings.add(_Setting(1, prefill_winner.flash_attention))
        return best_speeds

    def _run(self, setting: _Setting) -> dict[Work, float]:
        is_single = setting.num_requests == 1
        max_steps = NUM_STEPS * NUM_SINGLE_TURNS
        num_steps = max_steps if is_single else NUM_STEPS
        cache_length = setting.num_requests * (CONTEXT_LENGTH + max_steps)
        flags = (
            f"-t {self._llama.num_threads} --output-format jsonl -c {cache_length} -npp {CONTEXT_LENGTH} -pps "
            f"-ntg {num_steps} -npl {setting.num_requests} -fa {setting.flash_attention}"
        )
        if self._has_recurrent_state:
            # Its copy of a prompt ends by undoing a token, which a recurrent state cannot. So requests share the keys.
            flags += " -kvu"

        result = self._llama.run("llama-batched-bench", flags)
        record = json.loads(_search(r"\{.*\}", result.stdout)[0])
        decode_work = Work.DECODE if is_single else Work.BATCH_DECODE
        return {decode_work: record["speed_tg"], Work.PREFILL: record["speed_pp"]}


class IkLlamaCppTimer:
    """Times one request in ik_llama.cpp. The first round tries `-rtr` on and off; later ones keep what won a work."""

    def __init__(self, llama: LlamaCpp) -> None:
        self._llama = llama
        self._repack_flags = {"", "-rtr"}

    def run_round(self) -> dict[Work, float]:
        """Returns the best tokens a second of decode and of prefill."""
        speeds = {flag: self._run(flag) for flag in sorted(self._repack_flags)}
        winners = {work: max(speeds, key=lambda flag: speeds[flag][work]) for work in (Work.DECODE, Work.PREFILL)}
        self._repack_flags = set(winners.values())
        return {work: speeds[flag][work] for work, flag in winners.items()}

    def _run(self, repack_flag: str) -> dict[Work, float]:
        num_steps = NUM_STEPS * NUM_SINGLE_TURNS
        flags = f"-t {self._llama.num_threads} -c {2 * CONTEXT_LENGTH} -npp {CONTEXT_LENGTH} -ntg {num_steps} -npl 1"
        result = self._llama.run("llama-batched-bench", f"{flags} {repack_flag}")

        # It prints only a table: PP, TG, B, N_KV, and then the seconds and the speed of the prefill and of the decode.
        row = _search(rf"\|\s*{CONTEXT_LENGTH} \|.*", result.stdout + result.stderr)[0]
        cells = [float(cell) for cell in row.strip("| ").split("|")]
        return {Work.PREFILL: cells[5], Work.DECODE: cells[7]}


def _search(pattern: str, output: str) -> re.Match[str]:
    match = re.search(pattern, output)
    if not match:
        raise ValueError(f"llama.cpp printed nothing like {pattern}:\n{output[-2000:]}")
    return match
