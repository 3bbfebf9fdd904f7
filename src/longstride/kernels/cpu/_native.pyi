"""
The extension built from csrc/. `make stubs` generates its stub. A pointer is an address, or 0.
"""

import enum

GROUP_SIZE: int = 32

KV_PAGE_SIZE: int = 32

GDN_CHUNK_SIZE: int = 16

MAX_HEAD_DIM: int = 256

MAX_ATTENTION_HEAD_DIM: int = 512

MAX_MLA_HEAD_DIM: int = 512

MAX_MHC_STREAMS: int = 4

LORA_RANK_BLOCK: int = 4

class Format(enum.Enum):
    FLOAT32 = 0

    BFLOAT16 = 1

    FLOAT16 = 2

    INT8 = 3

    INT6 = 4

    INT5 = 5

    INT4 = 6

    INT4_AFFINE = 7

    INT8_ZEROS = 8

    INT4_ZEROS = 9

    FP8 = 10

    FP8_W8A8 = 11

    MXFP4 = 12

    INT4_K = 13

    INT5_K = 14

    INT6_K = 15

    IQ4 = 16

    GRID3 = 17

    GRID2 = 18

    INT3_K = 19

    INT2_K = 20

    NVFP4 = 21

class ElementwiseOp(enum.Enum):
    COPY = 0

    TANH = 1

    PRODUCT = 2

    GATE = 3

    BLEND = 4

    SWIGLU = 5

class Activation(enum.Enum):
    IDENTITY = 0

    SILU = 1

    GELU_TANH = 2

    RELU2 = 3

    SWIGLU_OAI = 4

class Scoring(enum.Enum):
    SOFTMAX = 0

    SIGMOID = 1

    SQRT_SOFTPLUS = 2

class Tensor:
    def __init__(self, *, data: int, num_heads: int, width: int, token_stride: int, head_stride: int) -> None: ...

class IndexMatrix:
    def __init__(self, *, data: int, num_rows: int, width: int, row_stride: int) -> None: ...

class RowCount:
    def __init__(self, *, value: int, capacity: int) -> None: ...

class Rows:
    def __init__(
        self,
        *,
        slot: int,
        position: int,
        length: int,
        prompt_length: int,
        num_outputs: int,
        num_drafts: int,
        num_accepted: int,
    ) -> None: ...

class Sequences:
    def __init__(
        self,
        *,
        tokens: int,
        anchors: int,
        page_table: int,
        num_slots: int,
        max_model_len: int,
        pages_per_slot: int,
        dcp_rank: int,
        dcp_size: int,
    ) -> None: ...

class Layout:
    def __init__(
        self,
        *,
        sequences: Sequences,
        max_tokens: int,
        max_rows: int,
        max_outputs: int,
        rows: Rows,
        num_rows: int,
        num_tokens: int,
        num_outputs: int,
        query_start_loc: int,
        anchor_indices: int,
        token_row: int,
        positions: int,
        input_ids: int,
        slot_mapping: int,
        next_token_ids: int,
        logits_indices: int,
    ) -> None: ...

class RMSNorm:
    def __init__(self, *, weight: int, eps: float) -> None: ...

class WeightStorage:
    def __init__(
        self,
        *,
        data: int,
        format: Format,
        group_size: int,
        num_sub_scales: int,
        codebook: int,
        codebook_unit: float,
        grid: int,
    ) -> None: ...

class Weight:
    def __init__(
        self,
        *,
        data: int,
        format: Format,
        group_size: int,
        num_sub_scales: int,
        codebook: int,
        codebook_unit: float,
        grid: int,
        up: WeightStorage,
        out_features: int,
        in_features: int,
        num_experts: int,
        gated: bool,
        bias: int,
        input_permutation: int,
        output_scale: float,
        swiglu_limit: float,
        activation: Activation,
    ) -> None: ...

class Router:
    def __init__(
        self,
        *,
        num_experts: int,
        first_expert: int,
        top_k: int,
        scoring: Scoring,
        renormalize: bool,
        expert_scales: int,
        correction_bias: int,
        hash_table: IndexMatrix,
        routed_experts: int,
    ) -> None: ...

class MoEWeights:
    def __init__(
        self, *, router: Router, gate_up: Weight, down: Weight, shared_gate_up: Weight, shared_down: Weight
    ) -> None: ...

class LoraWeights:
    def __init__(
        self,
        *,
        a: int,
        b: int,
        ranks: int,
        scales: int,
        column_parts: int,
        max_loras: int,
        num_parts: int,
        max_rank: int,
        format: Format,
    ) -> None: ...

class AttentionMask:
    def __init__(self, *, causal: bool, sliding_window: int) -> None: ...

class QueryScaling:
    def __init__(self, *, beta: float, period: int) -> None: ...

class KVCache:
    def __init__(
        self,
        *,
        keys: int,
        values: int,
        page_table: int,
        num_pages: int,
        num_kv_heads: int,
        format: Format,
        k_scale: float,
        v_scale: float,
    ) -> None: ...

class BiasAndBitmask:
    def __init__(
        self,
        *,
        bitmask_indices: int,
        bias_indices: int,
        bitmasks: int,
        bias_token_ids: int,
        biases: int,
        num_bitmasks: int,
        num_bias_rows: int,
        bias_width: int,
    ) -> None: ...

class SamplingRecords:
    def __init__(
        self,
        *,
        stride: int,
        temperature: int,
        top_p: int,
        min_p: int,
        repetition_penalty: int,
        presence_penalty: int,
        frequency_penalty: int,
        top_k: int,
        logprobs: int,
        penalty_window: int,
        forced_length: int,
        processed_logprobs: int,
        seed_low: int,
        seed_high: int,
    ) -> None: ...

class SampleRecords:
    def __init__(
        self,
        *,
        stride: int,
        max_top_logprobs: int,
        token: int,
        top_tokens: int,
        non_finite: int,
        logprob: int,
        top_logprobs: int,
    ) -> None: ...

class SharedBuffer:
    def __init__(self, *, data: int, num_bytes: int, line_bytes: int, rank: int, num_ranks: int) -> None: ...

class Transfer:
    def __init__(self, *, send: Tensor, recv: Tensor) -> None: ...

class CompressedKV:
    def __init__(
        self,
        *,
        data: int,
        num_pages: int,
        ratio: int,
        head_dim: int,
        format: Format,
        scale: float,
        interleave: int,
        num_replicas: int,
    ) -> None: ...

class SlidingWindow:
    def __init__(self, *, cache: Tensor, size: int, bidirectional: bool) -> None: ...

class CandidateBlocks:
    def __init__(self, *, indices: IndexMatrix, block_size: int, is_output: bool) -> None: ...

class HyperConnection:
    def __init__(
        self, *, weight: int, scales: int, biases: int, norm_eps: float, eps: float, sinkhorn_iterations: int
    ) -> None: ...

class NgramHash:
    def __init__(
        self,
        *,
        token_map: int,
        primes: int,
        offsets: int,
        multipliers: int,
        vocab_size: int,
        pad_id: int,
        max_ngram_size: int,
        stops_at_pad: bool,
    ) -> None: ...

class HostTable:
    def __init__(
        self,
        *,
        shards: int,
        scales: int,
        num_rows: int,
        rows_per_shard: int,
        width: int,
        format: Format,
        levels: int,
        code_bits: int,
        has_minimum: bool,
    ) -> None: ...

class Isa:
    def __init__(self, name: str, op_table: int) -> None: ...
    @property
    def name(self) -> str: ...
    @property
    def panel_width(self) -> int: ...
    def packed_weight_bytes(self, weight: Weight) -> int: ...
    def activation_bits(self, format: Format) -> int: ...

def supported_isas() -> list[Isa]: ...

class Program:
    def __init__(self, isa: Isa) -> None: ...
    def quantize(
        self,
        values: int,
        source_format: Format,
        num_rows: int,
        in_features: int,
        target_format: Format,
        importance: int,
        rows_per_matrix: int,
        codes: int,
        scales: int,
    ) -> None: ...
    def pack(self, weight: Weight, start_row: int, num_rows: int, values: int, scales: int, zeros: int) -> None: ...
    def unpack(self, weight: Weight, out: Tensor) -> None: ...
    def prepare_metadata(self, layout: Layout) -> None: ...
    def gather_rows(self, x: Tensor, num_source_rows: int, indices: int, num_rows: RowCount, out: Tensor) -> None: ...
    def rms_norm(self, x: Tensor, norm: RMSNorm, num_tokens: RowCount, out: Tensor) -> None: ...
    def add_rms_norm(self, x: Tensor, norm: RMSNorm, scale: int, num_tokens: RowCount, residual: Tensor) -> None: ...
    def soft_cap(self, logits: Tensor, cap: float, num_rows: RowCount) -> None: ...
    def overlay_embeddings(
        self, overlay: Tensor, num_overlay_rows: int, indices: int, num_tokens: RowCount, embeddings: Tensor
    ) -> None: ...
    def mrope_cos_sin(
        self, inv_freq: int, axes: int, scale: float, slot_offsets: int, token_offsets: int, layout: Layout, out: Tensor
    ) -> None: ...
    def embed(
        self, weight: Weight, token_ids: int, is_shard: bool, vocab_start: int, num_tokens: RowCount, out: Tensor
    ) -> None: ...
    def linear(
        self, x: Tensor, norm: RMSNorm, weight: Weight, num_tokens: RowCount, accumulate: bool, out: Tensor
    ) -> None: ...
    def fused_experts(
        self,
        x: Tensor,
        norm: RMSNorm,
        router_logits: Tensor,
        token_ids: int,
        moe: MoEWeights,
        num_tokens: RowCount,
        ready_flag: int,
        predicted_logits: Tensor,
        accumulate: bool,
        out: Tensor,
    ) -> None: ...
    def vision_attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        num_queries: int,
        num_keys: int,
        scale: float,
        format: Format,
        out: Tensor,
    ) -> None: ...
    def lora_linear(
        self,
        x: Tensor,
        norm: RMSNorm,
        weight: Weight,
        lora: LoraWeights,
        lora_indices: int,
        num_tokens: RowCount,
        accumulate: bool,
        out: Tensor,
    ) -> None: ...
    def rope_cos_sin(self, inv_freq: int, scale: float, layout: Layout, out: Tensor) -> None: ...
    def rope(self, q: Tensor, norm: RMSNorm, cos_sin: Tensor, layout: Layout, out: Tensor) -> None: ...
    def rope_and_cache(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        q_norm: RMSNorm,
        k_norm: RMSNorm,
        v_norm: RMSNorm,
        query_scaling: QueryScaling,
        cos_sin: Tensor,
        kv_cache: KVCache,
        layout: Layout,
        out: Tensor,
    ) -> None: ...
    def paged_attention(
        self,
        q: Tensor,
        gate: Tensor,
        sinks: int,
        kv_cache: KVCache,
        scale: float,
        mask: AttentionMask,
        layout: Layout,
        out: Tensor,
        lse: Tensor,
    ) -> None: ...
    def merge_attention_states(
        self, partials: Tensor, lse: Tensor, gate: Tensor, num_tokens: RowCount, out: Tensor
    ) -> None: ...
    def causal_conv1d(
        self, x: Tensor, weight: int, bias: int, conv_state: Tensor, layout: Layout, out: Tensor
    ) -> None: ...
    def gated_delta_rule(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        z: Tensor,
        a: Tensor,
        b: Tensor,
        decay_rate: int,
        dt_bias: int,
        norm: RMSNorm,
        sigmoid_gate: bool,
        ssm_state: Tensor,
        buffered_updates: Tensor,
        layout: Layout,
        out: Tensor,
    ) -> None: ...
    def mamba2_scan(
        self,
        x: Tensor,
        b: Tensor,
        c: Tensor,
        z: Tensor,
        dt: Tensor,
        decay_rate: int,
        dt_bias: int,
        skip: int,
        ssm_state: Tensor,
        buffered_updates: Tensor,
        layout: Layout,
        out: Tensor,
    ) -> None: ...
    def group_rms_norm(self, x: Tensor, norm: RMSNorm, num_tokens: RowCount, out: Tensor) -> None: ...
    def apply_bias_and_bitmask(self, logits: Tensor, bias_and_bitmask: BiasAndBitmask, num_rows: RowCount) -> None: ...
    def sample(
        self, logits: Tensor, token_ids: int, sampling_records: SamplingRecords, layout: Layout, samples: SampleRecords
    ) -> None: ...
    def shm_exchange(
        self, first: Transfer, second: Transfer, third: Transfer, buffer: SharedBuffer, num_tokens: RowCount
    ) -> None: ...
    def sum_ranks(self, partials: Tensor, num_tokens: RowCount, accumulate: bool, out: Tensor) -> None: ...
    def prepare_verify_rows(self, draft_sources: IndexMatrix, sampled_ids: IndexMatrix, layout: Layout) -> None: ...
    def accept_drafts(self, samples: SampleRecords, max_accepted: int, layout: Layout) -> None: ...
    def prepare_draft_rows(
        self,
        source_rows: Rows,
        num_source_rows: int,
        layout: Layout,
        offset: int,
        length: int,
        num_outputs: int,
        fill_token: int,
    ) -> None: ...
    def elementwise(
        self, op: ElementwiseOp, a: Tensor, b: Tensor, c: Tensor, num_tokens: RowCount, out: Tensor
    ) -> None: ...
    def dynamic_conv1d(
        self, x: Tensor, base_weight: int, dynamic_weight: Tensor, layout: Layout, accumulate: bool, out: Tensor
    ) -> None: ...
    def scatter_logits(self, scores: Tensor, token_ids: IndexMatrix, num_rows: RowCount, out: Tensor) -> None: ...
    def rms_norm_rope(self, x: Tensor, norm: RMSNorm, cos_sin: Tensor, num_tokens: RowCount, out: Tensor) -> None: ...
    def write_window_cache(self, x: Tensor, window_cache: Tensor, layout: Layout) -> None: ...
    def compress_kv(
        self, x: Tensor, window_cache: Tensor, position_bias: Tensor, ratio: int, layout: Layout, out: Tensor
    ) -> None: ...
    def store_compressed_kv(
        self, x: Tensor, norm: RMSNorm, inv_freq: int, num_freqs: int, compressed_kv: CompressedKV, layout: Layout
    ) -> None: ...
    def indexer_top_k(
        self,
        q: Tensor,
        head_weights: Tensor,
        cos_sin: Tensor,
        compressed_k: CompressedKV,
        candidates: CandidateBlocks,
        layout: Layout,
        out: IndexMatrix,
    ) -> None: ...
    def merge_top_k(
        self, best: IndexMatrix, rank: int, interleave: int, num_tokens: RowCount, out: IndexMatrix
    ) -> None: ...
    def sparse_mla(
        self,
        q: Tensor,
        normalize_q: bool,
        q_norm_eps: float,
        cos_sin: Tensor,
        kv: Tensor,
        window: SlidingWindow,
        sinks: int,
        compressed_kv: CompressedKV,
        topk_indices: IndexMatrix,
        layout: Layout,
        out: Tensor,
        lse: Tensor,
    ) -> None: ...
    def mhc_reduce(self, streams: Tensor, pre_gates: Tensor, num_tokens: RowCount, out: Tensor) -> None: ...
    def mhc_pre(
        self,
        streams: Tensor,
        connection: HyperConnection,
        pre_gates: Tensor,
        num_tokens: RowCount,
        gates: Tensor,
        out: Tensor,
    ) -> None: ...
    def mhc_post(
        self, streams: Tensor, layer_output: Tensor, gates: Tensor, num_tokens: RowCount, out: Tensor
    ) -> None: ...
    def hash_ngrams(self, ngram_hash: NgramHash, layout: Layout, out: IndexMatrix) -> None: ...
    def host_embedding(self, table: HostTable, indices: int, num_tokens: RowCount, out: Tensor) -> None: ...
    def engram_gate(
        self, streams: Tensor, kv: Tensor, weight: int, eps: float, add_streams: bool, num_tokens: RowCount, out: Tensor
    ) -> None: ...
    def mix_streams(self, x: Tensor, gate_logits: Tensor, num_tokens: RowCount, out: Tensor) -> None: ...
    def inject_and_norm(
        self,
        streams: Tensor,
        layer_output: Tensor,
        gate_logits: Tensor,
        norm: RMSNorm,
        num_tokens: RowCount,
        new_streams: Tensor,
        out: Tensor,
    ) -> None: ...
    def add_dilated_conv1d(
        self,
        streams: Tensor,
        values: Tensor,
        x: Tensor,
        weight: int,
        kernel_size: int,
        dilation: int,
        window_cache: Tensor,
        layout: Layout,
        out: Tensor,
    ) -> None: ...
    def store_index_keys(
        self,
        k: Tensor,
        k_window: Tensor,
        cos_sin: Tensor,
        cos_sin_window: Tensor,
        norm: RMSNorm,
        compressed_k: CompressedKV,
        layout: Layout,
    ) -> None: ...
    def block_sparse_attention(
        self,
        q: Tensor,
        gate: Tensor,
        kv_cache: KVCache,
        scale: float,
        blocks: IndexMatrix,
        block_size: int,
        layout: Layout,
        out: Tensor,
        lse: Tensor,
    ) -> None: ...

class ThreadPool:
    def __init__(self, num_threads: int, oversubscribed: bool) -> None: ...
    def run(self, program: Program) -> None: ...
