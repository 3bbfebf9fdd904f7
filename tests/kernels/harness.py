"""Runs kernels as the engine does, in a world where everything undefined is NaN."""

import itertools

import torch

from longstride.kernels.layout import Layout, Row, Sequences

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def dtype_name(value):
    return str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else None


def rows_of(slot, prompt_length, cuts):
    """Rows that run one request from position 0 and end at each of `cuts`."""
    return [Row(slot, start, end - start, prompt_length, 0) for start, end in itertools.pairwise([0, *cuts])]


class Stage:
    """Slots whose pages are shuffled."""

    def __init__(self, kernels, slots=4, context=512, vocabulary=50):
        self.kernels = kernels
        self.sequences = Sequences(slots, context, kernels.page_size, kernels.device)
        self.pages = self.sequences.page_table.numel()
        self.sequences.page_table.copy_(torch.randperm(self.pages).view_as(self.sequences.page_table))
        self.sequences.tokens.copy_(torch.randint(vocabulary, (slots, context)))

    def layout(self, rows, tier=None):
        """A located layout, by default with a little padding."""
        tier = tier or sum(row.length for row in rows) + 3
        generated = sum(row.length for row in rows if row.position >= row.prompt_length)
        layout = Layout(tier, max(generated, sum(row.num_outputs for row in rows)) + 1, self.sequences)
        self.kernels.upload(layout.rows, layout.encode(rows))
        self.kernels.prepare_metadata(layout)
        return layout

    def gather(self, inputs, rows, layout):
        """A step's tokens from inputs of [slots, positions, ...], as a strided view."""
        step = torch.full((layout.max_tokens, *inputs.shape[2:-1], inputs.shape[-1] + 16), torch.nan)
        live = torch.cat([inputs[row.slot, row.position : row.position + row.length] for row in rows])
        step[: len(live), ..., :-16] = live
        return step.to(self.kernels.device, self.kernels.activation_dtype)[..., :-16]

    def run(self, steps, operation, inputs, tier=None):
        """Calls operation(layout, *step_inputs) for each step, and returns each slot's results in order."""
        results = {}
        for rows in steps:
            layout = self.layout(rows, tier)
            result = operation(layout, *(self.gather(x, rows, layout) for x in inputs)).float().cpu()
            for row, part in zip(rows, result[: int(layout.num_tokens)].split([r.length for r in rows]), strict=True):
                results.setdefault(row.slot, []).append(part)
        return {slot: torch.cat(parts) for slot, parts in results.items()}

    def random(self, *shape):
        """Values that the back end's types hold exactly."""
        return torch.randn(shape).to(self.kernels.dtype).float()

    def poisoned(self, *shape):
        return torch.full(shape, torch.nan, device=self.kernels.device)


def assert_near(actual, expected, dtype):
    """Each row is right to about the precision of `dtype`."""
    tolerance = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 2e-2}.get(dtype, dtype)
    actual, expected = actual.cpu().double().flatten(1), expected.double().flatten(1)
    assert actual.shape == expected.shape
    error = (actual - expected).norm(dim=1) / expected.norm(dim=1).clamp_min(1e-30)
    assert error.max() <= tolerance, f"row {error.argmax()} is off by {error.max():.2e}"


def same_bits(a, b):
    return torch.equal(a.contiguous().view(torch.uint8), b.contiguous().view(torch.uint8))
