import torch

from longstride.kernels.weights import WeightFormat, dequantize, quantize
from longstride.training.gptq import gptq_int4


def test_error_feedback_beats_plain_rounding_on_new_inputs_like_its_samples():
    torch.manual_seed(0)
    weight = torch.randn(40, 96)
    inputs = torch.randn(2000, 96) / torch.arange(1, 97) @ torch.randn(96, 96)
    weight[0] = 0  # a scale of 0
    inputs[:, 5] = 0  # a singular Hessian
    samples, new_inputs = inputs.chunk(2)

    with_feedback = dequantize(*gptq_int4(weight, samples.T @ samples))
    plain = dequantize(*quantize(weight, WeightFormat.INT4))
    error = (new_inputs @ (with_feedback - weight).T).norm()
    plain_error = (new_inputs @ (plain - weight).T).norm()
    assert error < 0.5 * plain_error
    assert not with_feedback[0].any()
