"""Logit bias, token bitmasks and sampling on the CPU (csrc/kernels/sampling)."""

import math

import numpy as np
import torch
from torch import Tensor

from longstride.kernels.cpu import _native
from longstride.kernels.cpu.base import CpuBase
from longstride.kernels.cpu.checks import check_tensor, require
from longstride.kernels.cpu.recording import Recording
from longstride.kernels.layout import Layout
from longstride.kernels.ops.sampling import BiasAndBitmask
from longstride.kernels.sampling import SAMPLE_RECORD, SAMPLE_RECORD_WORDS, SAMPLING_RECORD, SAMPLING_RECORD_WORDS

TOKENS_PER_BITMASK_WORD = 32


class CpuSamplingOps(CpuBase):
    def apply_bias_and_bitmask(self, logits: Tensor, bias_and_bitmask: BiasAndBitmask, num_rows: Tensor) -> None:
        max_rows, vocab_size = logits.shape
        capacity = min(max_rows, bias_and_bitmask.indices.shape[1])
        with self._record() as rec:
            rec.program.apply_bias_and_bitmask(
                logits=rec.tensor(logits, max_rows, vocab_size),
                bias_and_bitmask=_convert_bias_and_bitmask(rec, bias_and_bitmask, vocab_size),
                num_rows=rec.row_count(num_rows, capacity),
            )

    def sample(self, logits: Tensor, sampling_records: Tensor, samples: Tensor, layout: Layout) -> None:
        with self._record() as rec:
            record_sample(rec, logits, sampling_records, samples, layout)


def record_sample(
    rec: Recording,
    logits: Tensor,
    sampling_records: Tensor,
    samples: Tensor,
    layout: Layout,
    token_ids: Tensor | None = None,
) -> None:
    """Records the sampler. With `token_ids`, the columns of the logits are those tokens."""
    num_columns = logits.shape[-1]
    require(num_columns > 0, "at least one token to sample from")
    max_outputs = max(len(logits), layout.max_outputs)
    rec.program.sample(
        logits=rec.tensor(logits, max_outputs, num_columns),
        token_ids=rec.optional_address(token_ids, torch.int32, num_columns),
        sampling_records=_convert_sampling_records(rec, sampling_records, layout),
        layout=rec.layout(layout),
        samples=convert_samples(rec, samples, layout),
    )


def convert_samples(rec: Recording, samples: Tensor, layout: Layout) -> _native.SampleRecords:
    max_outputs = max(len(samples), layout.max_outputs)
    address = rec.address(samples, torch.int32, max_outputs, SAMPLE_RECORD_WORDS)
    return _native.SampleRecords(
        stride=SAMPLE_RECORD_WORDS,
        max_top_logprobs=SAMPLE_RECORD["top_tokens"].shape[0],
        **_field_addresses(SAMPLE_RECORD, address),
    )


def _convert_sampling_records(rec: Recording, records: Tensor, layout: Layout) -> _native.SamplingRecords:
    num_slots = max(len(records), layout.sequences.num_slots)
    address = rec.address(records, torch.int32, num_slots, SAMPLING_RECORD_WORDS)
    return _native.SamplingRecords(
        stride=SAMPLING_RECORD_WORDS,
        **_field_addresses(SAMPLING_RECORD, address),
    )


def _field_addresses(record_type: np.dtype[np.void], record_address: int) -> dict[str, int]:
    """Locates each field of a record. The C++ takes them by name, so it holds no copy of the record's layout."""
    assert record_type.fields
    addresses = {}
    for name, field in record_type.fields.items():
        offset = field[1]
        addresses[name] = record_address + offset
    return addresses


def _convert_bias_and_bitmask(rec: Recording, tables: BiasAndBitmask, vocab_size: int) -> _native.BiasAndBitmask:
    max_outputs = tables.indices.shape[-1]
    check_tensor(tables.indices, torch.int32, (2, max_outputs))
    bitmask_indices, bias_indices = tables.indices

    num_bitmasks = len(tables.bitmasks)
    bitmask_words = math.ceil(vocab_size / TOKENS_PER_BITMASK_WORD)
    num_bias_rows, bias_width = tables.bias_token_ids.shape
    return _native.BiasAndBitmask(
        bitmask_indices=rec.address(bitmask_indices, torch.int32, max_outputs),
        bias_indices=rec.address(bias_indices, torch.int32, max_outputs),
        bitmasks=rec.address(tables.bitmasks, torch.int32, num_bitmasks, bitmask_words),
        bias_token_ids=rec.address(tables.bias_token_ids, torch.int32, num_bias_rows, bias_width),
        biases=rec.address(tables.biases, torch.float32, num_bias_rows, bias_width),
        num_bitmasks=num_bitmasks,
        num_bias_rows=num_bias_rows,
        bias_width=bias_width,
    )
