"""Runs ops as the engine does, with NaN in all memory that the contracts leave undefined."""

import itertools
from collections import defaultdict

import torch

from longstride.kernels.layout import Layout, Row, Sequences

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 2e-2}
EXTRA_COLUMNS = 16  # beside each input, which makes it a strided view


def dtype_name(value):
    """Gives pytest a short id for a dtype, and leaves other parameters to it."""
    return str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else None


def rows_of(slot, prompt_length, ends):
    """Returns rows that run one request from position 0, and end at each of the positions `ends`."""
    spans = itertools.pairwise([0, *ends])
    return [Row(slot, start, end - start, prompt_length, num_outputs=0) for start, end in spans]


def one_row_per_step(rows):
    return [[row] for row in rows]


def interleave(rows, other_rows):
    """Returns steps of one row from each list, with each list's first in turn."""
    steps = []
    for index, (row, other) in enumerate(zip(rows, other_rows, strict=True)):
        steps.append([other, row] if index % 2 else [row, other])
    return steps


def device_count(kernels, count):
    """Returns a count in the form in which ops take `num_tokens`."""
    return torch.tensor([count], dtype=torch.int32, device=kernels.device)


def fill_with_nan(*tensors):
    for tensor in tensors:
        tensor.view(torch.uint8).fill_(255)  # NaN in every float type


class SlotOutputs:
    """Collects each slot's outputs over several steps."""

    def __init__(self):
        self._chunks = defaultdict(list)

    def add(self, rows, output, kept_lengths=None):
        """Splits a step's output by row, and keeps of each row all tokens, or the first `kept_lengths`."""
        lengths = [row.length for row in rows]
        chunks = output[: sum(lengths)].cpu().clone().split(lengths)
        for row, chunk, length in zip(rows, chunks, kept_lengths or lengths, strict=True):
            self._chunks[row.slot].append(chunk[:length])

    def by_slot(self):
        return {slot: torch.cat(chunks) for slot, chunks in self._chunks.items()}


class OpHarness:
    """A few slots with random tokens and a shuffled page table, on which a test runs steps.

    `shard` is a rank and the number of ranks that share the KV cache.
    """

    def __init__(self, kernels, num_slots=4, max_model_len=512, vocab_size=50, shard=()):
        self.kernels = kernels
        self.sequences = Sequences(num_slots, max_model_len, kernels.page_size, kernels.device, *shard)
        page_table = self.sequences.page_table
        self.num_pages = page_table.numel()
        page_table.copy_(torch.randperm(self.num_pages).view_as(page_table))
        self.sequences.tokens.copy_(torch.randint(vocab_size, (num_slots, max_model_len)))

    def layout(self, rows, tier=None):
        """Returns a layout with its metadata prepared. By default it has a little padding."""
        num_tokens = sum(row.length for row in rows)
        num_decode_tokens = sum(row.length for row in rows if row.position >= row.prompt_length)
        num_outputs = sum(row.num_outputs for row in rows)

        layout = Layout(tier or num_tokens + 3, max(num_decode_tokens, num_outputs) + 1, self.sequences)
        self.kernels.upload(layout.rows, layout.encode(rows))
        self.kernels.prepare_metadata(layout)
        return layout

    def gather(self, inputs, rows, layout):
        """Returns a step's tokens out of `inputs` [slots, positions, ...], as a strided view padded with NaN."""
        tokens = torch.cat([inputs[row.slot, row.position : row.position + row.length] for row in rows])
        *middle, width = tokens.shape[1:]
        padded = torch.full((layout.max_tokens, *middle, width + EXTRA_COLUMNS), torch.nan)
        padded[: len(tokens), ..., :width] = tokens
        return padded.to(self.kernels.device, self.kernels.activation_dtype)[..., :width]

    def run(self, steps, op, inputs, tier=None):
        """Calls op(layout, *step_inputs) for each step, and returns each slot's outputs in order."""
        outputs = SlotOutputs()
        for rows in steps:
            layout = self.layout(rows, tier)
            step_inputs = [self.gather(x, rows, layout) for x in inputs]
            outputs.add(rows, op(layout, *step_inputs).float())
        return outputs.by_slot()

    def random(self, *shape):
        """Returns random float32 values that the back end's types hold exactly."""
        return torch.randn(shape).to(self.kernels.dtype).float()

    def poisoned(self, *shape):
        """Returns a float32 tensor of NaN on the device."""
        return torch.full(shape, torch.nan, device=self.kernels.device)


def assert_near(actual, expected, tolerance):
    """Asserts that each row's relative error is within `tolerance`, which is a number or a dtype's precision."""
    tolerance = TOLERANCES.get(tolerance, tolerance)
    actual = actual.cpu().double().flatten(1)
    expected = expected.double().flatten(1)
    assert actual.shape == expected.shape

    errors = (actual - expected).norm(dim=1) / expected.norm(dim=1).clamp_min(1e-30)
    assert errors.max() <= tolerance, f"row {errors.argmax()} is off by {errors.max():.2e}"


def same_bits(a, b):
    return torch.equal(a.contiguous().view(torch.uint8), b.contiguous().view(torch.uint8))
