"""An MoE layer whose routed experts run on the host, while the GPU runs the router and the shared expert.

The host and the GPU take turns, so the host's memory would be idle during the GPU's turn. To use that time, the GPU
also gives each layer's input to the router of the next offloaded layer, and the host prefetches the experts of that
prediction into its caches. No result depends on the prediction.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from longstride.kernels.offload import HostWeight
from longstride.kernels.ops.core import Kernels
from longstride.kernels.ops.moe import MoEWeights
from longstride.kernels.triton.graphs import Action
from longstride.kernels.triton.launch import Gpu
from longstride.kernels.triton.offload.host_callback import BufferSpec, HostCallbacks, HostCopy, load_from_host
from longstride.kernels.triton.primitives import pdl_begin, sigmoid
from longstride.kernels.triton.rms_norm import apply_input_norm
from longstride.kernels.triton.tensors import tile_offsets
from longstride.kernels.weights import RMSNorm

# Up to this many tokens, experts are prefetched and the GPU waits inside its graph. A larger step takes far more
# experts than the host's caches hold.
_MAX_SMALL_STEP_TOKENS = 32


class _HostBuffers(NamedTuple):
    """The pinned memory through which the GPU and the host exchange one layer's inputs and output."""

    num_tokens: Tensor
    x: Tensor
    router_logits: Tensor
    token_ids: Tensor
    predicted_logits: Tensor
    out: Tensor


@dataclass
class _HostLayer:
    """What is kept about one offloaded layer."""

    moe: MoEWeights
    norm: RMSNorm | None
    routed: MoEWeights  # the host's part: without the shared expert, and with the routing tables in host memory
    callbacks: dict[int, Action] = field(default_factory=dict)  # the host's recorded work, by tier


class HostExperts:
    """Runs the offloaded MoE layers of one model, which it tells apart by `HostWeight.layer_id`."""

    def __init__(self, gpu: Gpu, callbacks: HostCallbacks) -> None:
        self._gpu = gpu
        self._callbacks = callbacks
        self.layers: dict[int, _HostLayer] = {}

    def fused_moe(
        self,
        kernels: Kernels,
        hidden_states: Tensor,
        moe: MoEWeights,
        norm: RMSNorm | None,
        num_tokens: Tensor,
        token_ids: Tensor | None,
        router_logits: Tensor | None,
        out: Tensor,
        *,
        add_residual: bool,
    ) -> Tensor:
        """Writes the layer's output to the float32 `out`, or adds it to the residual there."""
        assert isinstance(moe.gate_up, HostWeight)
        layer_id = moe.gate_up.layer_id
        self._register(layer_id, moe, norm)
        M, hidden_size = hidden_states.shape
        num_experts = moe.num_experts
        is_small_step = M <= _MAX_SMALL_STEP_TOKENS
        buffers = self._buffers(M, hidden_size, num_experts)

        x = apply_input_norm(self._gpu, hidden_states, norm, kernels.dtype)
        logits = router_logits
        if logits is None:
            logits = kernels.linear(x, moe.router.weight, num_tokens, out_dtype=torch.float32)
        copies = [HostCopy(x, buffers.x), HostCopy(logits[:, :num_experts], buffers.router_logits)]
        if token_ids is not None and moe.router.hash_table is not None:
            copies.append(HostCopy(token_ids.unsqueeze(1), buffers.token_ids))
        self._callbacks.send(num_tokens, buffers.num_tokens, copies)

        # The shared expert is added first. Where `out` is the residual stream, that improves the prediction's input.
        if moe.shared_expert:
            gate_up, down = moe.shared_expert
            intermediate = kernels.linear(x, gate_up, num_tokens)
            shared = kernels.linear(intermediate, down, num_tokens, out_dtype=torch.float32)
            gate_logits = logits[:, num_experts] if moe.router.weight.out_features > num_experts else None
            self._add_output(shared, gate_logits, num_tokens, out, accumulate=add_residual)

        next_layer = self._next_layer(layer_id)
        if is_small_step and next_layer is not None:
            self._send_prediction(kernels, hidden_states, next_layer, num_tokens, buffers)

        callback = self._callback(layer_id, buffers, is_small_step=is_small_step)
        self._callbacks.run_on_host(callback, polls_flag=True, is_short=is_small_step)
        self._add_output(buffers.out, None, num_tokens, out, accumulate=add_residual or moe.shared_expert is not None)
        return out

    def _register(self, layer_id: int, moe: MoEWeights, norm: RMSNorm | None) -> None:
        """Notes a layer when it first runs. A step runs before it is recorded, so by then all layers are known."""
        if layer_id in self.layers:
            if self.layers[layer_id].moe is not moe:
                raise ValueError(f"two offloaded MoE layers have the id {layer_id}; a back end serves one model")
            return

        routed = replace(moe, router=moe.router.with_tables_on(torch.device("cpu")), shared_expert=None)
        self.layers[layer_id] = _HostLayer(moe, norm, routed)

    def _next_layer(self, layer_id: int) -> _HostLayer | None:
        """Returns the offloaded layer after this one, if its sizes let it share this one's input and buffers."""
        later_ids = [other_id for other_id in self.layers if other_id > layer_id]
        if not later_ids:
            return None
        next_layer = self.layers[min(later_ids)]
        ours = self.layers[layer_id].moe
        theirs = next_layer.moe
        width = theirs.gate_up.in_features
        has_same_sizes = ours.num_experts == theirs.num_experts and ours.gate_up.in_features == width
        routes_by_input = theirs.router.weight.in_features == width  # latent experts do not
        return next_layer if has_same_sizes and routes_by_input else None

    def _buffers(self, M: int, hidden_size: int, num_experts: int) -> _HostBuffers:
        hidden_states = BufferSpec(hidden_size, torch.float32)
        logits = BufferSpec(num_experts, torch.float32)
        token_ids = BufferSpec(1, torch.int32)
        return _HostBuffers(*self._callbacks.buffers(M, hidden_states, logits, token_ids, logits, hidden_states))

    def _send_prediction(
        self, kernels: Kernels, hidden_states: Tensor, next_layer: _HostLayer, num_tokens: Tensor, buffers: _HostBuffers
    ) -> None:
        """Sends the logits that the next layer's router gives this layer's input."""
        moe = next_layer.moe
        router = moe.router.weight
        logits = kernels.linear(hidden_states, router, num_tokens, norm=next_layer.norm, out_dtype=torch.float32)
        copy = HostCopy(logits[:, : moe.num_experts], buffers.predicted_logits)
        self._callbacks.send(num_tokens, buffers.num_tokens, [copy], set_flag=False)

    def _callback(self, layer_id: int, buffers: _HostBuffers, *, is_small_step: bool) -> Action:
        """Returns the host's work for a layer in one tier. The CPU back end records it the first time."""
        layer = self.layers[layer_id]
        tier = len(buffers.x)
        if tier in layer.callbacks:
            return layer.callbacks[tier]

        assert isinstance(layer.routed.gate_up, HostWeight)
        cpu_kernels = layer.routed.gate_up.kernels
        is_predicted = is_small_step and any(self._next_layer(other_id) is layer for other_id in self.layers)

        def run_experts() -> None:
            cpu_kernels.fused_experts(
                buffers.x,
                buffers.router_logits,
                layer.routed,
                buffers.num_tokens,
                buffers.out,
                token_ids=buffers.token_ids[:, 0],
                ready_flag=self._callbacks.flag,
                predicted_logits=buffers.predicted_logits if is_predicted else None,
            )

        layer.callbacks[tier] = cpu_kernels.capture(run_experts)
        return layer.callbacks[tier]

    def _add_output(
        self, x: Tensor, gate_logits: Tensor | None, num_tokens: Tensor, out: Tensor, *, accumulate: bool
    ) -> None:
        M, N = out.shape
        block_m = self._gpu.block_size(1, interpreted=128)
        block_n = self._gpu.block_size(512, interpreted=128)
        self._gpu.launch(
            add_expert_output_kernel,
            (triton.cdiv(M, block_m), triton.cdiv(N, block_n)),
            x_ptr=x,
            stride_xm=x.stride(0),
            gate_logits_ptr=gate_logits,
            stride_gm=None if gate_logits is None else gate_logits.stride(0),
            num_tokens_ptr=num_tokens,
            M=M,
            out_ptr=out,
            stride_om=out.stride(0),
            N=N,
            ACCUMULATE=accumulate,
            BLOCK_M=block_m,
            BLOCK_N=block_n,
        )


@triton.jit(do_not_specialize=["M"])
def add_expert_output_kernel(
    x_ptr,  # the shared expert's output on the GPU, or the routed experts' in host memory
    stride_xm,
    gate_logits_ptr,
    stride_gm,
    num_tokens_ptr,
    M,
    out_ptr,
    stride_om,
    N,
    ACCUMULATE: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
):
    """Adds x, times the sigmoid of any gate, to `out`. Unless ACCUMULATE it overwrites `out`, and zeroes padding."""
    pdl_begin()
    offs_m, offs_n = tile_offsets(BLOCK_M, BLOCK_N)
    is_real = offs_m < tl.load(num_tokens_ptr)
    mask = is_real & (offs_n < N)

    x = load_from_host(x_ptr + offs_m * stride_xm + offs_n, mask)
    if gate_logits_ptr is not None:
        x *= sigmoid(tl.load(gate_logits_ptr + offs_m * stride_gm, is_real, 0.0))

    out_ptrs = out_ptr + (offs_m * stride_om + offs_n)
    if ACCUMULATE:
        tl.store(out_ptrs, tl.load(out_ptrs, mask) + x, mask)
    else:
        tl.store(out_ptrs, x, (offs_m < M) & (offs_n < N))
