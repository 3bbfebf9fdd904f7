// The ops that every instruction set implements. The Python method of the same name in longstride.kernels.ops has each
// one's contract. Like types.h, this header holds no function bodies.
//
// With `accumulate`, an op adds its result to `out`.
#pragma once

#include "types.h"
#include "worker.h"

namespace longstride {

namespace signature {

// Weights
using quantize = void(Worker&, const std::byte* values, Format source_format, Size num_rows, Size in_features,
                      Format target_format, const float* importance, Size rows_per_matrix, std::byte* codes,
                      std::byte* scales);
using pack = void(Worker&, const Weight&, Size start_row, Size num_rows, const std::byte* values,
                  const std::byte* scales, const std::int8_t* zeros);
using unpack = void(Worker&, const Weight&, const Tensor& out);

// The step
using prepare_metadata = void(Worker&, const Layout&);
using gather_rows = void(Worker&, const Tensor& x, Size num_source_rows, const std::int32_t* indices,
                         const RowCount& num_rows, const Tensor& out);
using rms_norm = void(Worker&, const Tensor& x, const RMSNorm&, const RowCount& num_tokens, const Tensor& out);
using add_rms_norm = void(Worker&, const Tensor& x, const RMSNorm&, const float* scale, const RowCount& num_tokens,
                          const Tensor& residual);
using soft_cap = void(Worker&, const Tensor& logits, float cap, const RowCount& num_rows);

// Images
using overlay_embeddings = void(Worker&, const Tensor& overlay, Size num_overlay_rows, const std::int32_t* indices,
                                const RowCount& num_tokens, const Tensor& embeddings);
using mrope_cos_sin = void(Worker&, const float* inv_freq, const std::int32_t* axes, float scale,
                           const std::int32_t* slot_offsets, const std::int32_t* token_offsets, const Layout&,
                           const Tensor& out);
using vision_attention = void(Worker&, const Tensor& q, const Tensor& k, const Tensor& v, Size num_queries,
                              Size num_keys, float scale, Format, const Tensor& out);

// GEMM and MoE
using embed = void(Worker&, const Weight&, const std::int32_t* token_ids, bool is_shard, Size vocab_start,
                   const RowCount& num_tokens, const Tensor& out);
using linear = void(Worker&, const Tensor& x, const RMSNorm&, const Weight&, const RowCount& num_tokens,
                    bool accumulate, const Tensor& out);
using fused_experts = void(Worker&, const Tensor& x, const RMSNorm&, const Tensor& router_logits,
                           const std::int32_t* token_ids, const MoEWeights&, const RowCount& num_tokens,
                           std::uint32_t* ready_flag, const Tensor& predicted_logits, bool accumulate,
                           const Tensor& out);

// LoRA
using lora_linear = void(Worker&, const Tensor& x, const RMSNorm&, const Weight&, const LoraWeights&,
                         const std::int32_t* lora_indices, const RowCount& num_tokens, bool accumulate,
                         const Tensor& out);

// Attention
using rope_cos_sin = void(Worker&, const float* inv_freq, float scale, const Layout&, const Tensor& out);
using rope = void(Worker&, const Tensor& q, const RMSNorm&, const Tensor& cos_sin, const Layout&, const Tensor& out);
using rope_and_cache = void(Worker&, const Tensor& q, const Tensor& k, const Tensor& v, const RMSNorm& q_norm,
                            const RMSNorm& k_norm, const RMSNorm& v_norm, const QueryScaling&, const Tensor& cos_sin,
                            const KVCache&, const Layout&, const Tensor& out);
using paged_attention = void(Worker&, const Tensor& q, const Tensor& gate, const float* sinks, const KVCache&,
                             float scale, const AttentionMask&, const Layout&, const Tensor& out, const Tensor& lse);
using merge_attention_states = void(Worker&, const Tensor& partials, const Tensor& lse, const Tensor& gate,
                                    const RowCount& num_tokens, const Tensor& out);

// Gated DeltaNet and Mamba-2
using causal_conv1d = void(Worker&, const Tensor& x, const float* weight, const float* bias, const Tensor& conv_state,
                           const Layout&, const Tensor& out);
using gated_delta_rule = void(Worker&, const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& z,
                              const Tensor& a, const Tensor& b, const float* decay_rate, const float* dt_bias,
                              const RMSNorm&, bool sigmoid_gate, const Tensor& ssm_state,
                              const Tensor& buffered_updates, const Layout&, const Tensor& out);
using mamba2_scan = void(Worker&, const Tensor& x, const Tensor& b, const Tensor& c, const Tensor& z, const Tensor& dt,
                         const float* decay_rate, const float* dt_bias, const float* skip, const Tensor& ssm_state,
                         const Tensor& buffered_updates, const Layout&, const Tensor& out);
using group_rms_norm = void(Worker&, const Tensor& x, const RMSNorm&, const RowCount& num_tokens, const Tensor& out);

// Sampling
using apply_bias_and_bitmask = void(Worker&, const Tensor& logits, const BiasAndBitmask&, const RowCount& num_rows);
using sample = void(Worker&, const Tensor& logits, const std::int32_t* token_ids, const SamplingRecords&, const Layout&,
                    const SampleRecords&);

// Collectives
using shm_exchange = void(Worker&, const Transfer& first, const Transfer& second, const Transfer& third,
                          const SharedBuffer&, const RowCount& num_tokens);
using sum_ranks = void(Worker&, const Tensor& partials, const RowCount& num_tokens, bool accumulate, const Tensor& out);

// Drafting
using prepare_verify_rows = void(Worker&, const IndexMatrix& draft_sources, const IndexMatrix& sampled_ids,
                                 const Layout&);
using accept_drafts = void(Worker&, const SampleRecords&, const std::int32_t* max_accepted, const Layout&);
using prepare_draft_rows = void(Worker&, const Rows& source_rows, Size num_source_rows, const Layout&, Size offset,
                                Size length, Size num_outputs, Size fill_token);
using elementwise = void(Worker&, ElementwiseOp, const Tensor& a, const Tensor& b, const Tensor& c,
                         const RowCount& num_tokens, const Tensor& out);
using dynamic_conv1d = void(Worker&, const Tensor& x, const float* base_weight, const Tensor& dynamic_weight,
                            const Layout&, bool accumulate, const Tensor& out);
using scatter_logits = void(Worker&, const Tensor& scores, const IndexMatrix& token_ids, const RowCount& num_rows,
                            const Tensor& out);

// DeepSeek-V4's sparse attention
using rms_norm_rope = void(Worker&, const Tensor& x, const RMSNorm&, const Tensor& cos_sin, const RowCount& num_tokens,
                           const Tensor& out);
using write_window_cache = void(Worker&, const Tensor& x, const Tensor& window_cache, const Layout&);
using compress_kv = void(Worker&, const Tensor& x, const Tensor& window_cache, const Tensor& position_bias, Size ratio,
                         const Layout&, const Tensor& out);
using store_compressed_kv = void(Worker&, const Tensor& x, const RMSNorm&, const float* inv_freq, Size num_freqs,
                                 const CompressedKV&, const Layout&);
using indexer_top_k = void(Worker&, const Tensor& q, const Tensor& head_weights, const Tensor& cos_sin,
                           const CompressedKV& compressed_k, const CandidateBlocks&, const Layout&,
                           const IndexMatrix& out);
using merge_top_k = void(Worker&, const IndexMatrix& best, Size rank, Size interleave, const RowCount& num_tokens,
                         const IndexMatrix& out);
using sparse_mla = void(Worker&, const Tensor& q, bool normalize_q, float q_norm_eps, const Tensor& cos_sin,
                        const Tensor& kv, const SlidingWindow&, const float* sinks, const CompressedKV&,
                        const IndexMatrix& topk_indices, const Layout&, const Tensor& out, const Tensor& lse);

// Hyper-connections and Engram
using mhc_reduce = void(Worker&, const Tensor& streams, const Tensor& pre_gates, const RowCount& num_tokens,
                        const Tensor& out);
using mhc_pre = void(Worker&, const Tensor& streams, const HyperConnection&, const Tensor& pre_gates,
                     const RowCount& num_tokens, const Tensor& gates, const Tensor& out);
using mhc_post = void(Worker&, const Tensor& streams, const Tensor& layer_output, const Tensor& gates,
                      const RowCount& num_tokens, const Tensor& out);
using hash_ngrams = void(Worker&, const NgramHash&, const Layout&, const IndexMatrix& out);
using host_embedding = void(Worker&, const HostTable&, const std::int32_t* indices, const RowCount& num_tokens,
                            const Tensor& out);
using engram_gate = void(Worker&, const Tensor& streams, const Tensor& kv, const float* weight, float eps,
                         bool add_streams, const RowCount& num_tokens, const Tensor& out);

// Qwen4
using mix_streams = void(Worker&, const Tensor& x, const Tensor& gate_logits, const RowCount& num_tokens,
                         const Tensor& out);
using inject_and_norm = void(Worker&, const Tensor& streams, const Tensor& layer_output, const Tensor& gate_logits,
                             const RMSNorm&, const RowCount& num_tokens, const Tensor& new_streams, const Tensor& out);
using add_dilated_conv1d = void(Worker&, const Tensor& streams, const Tensor& values, const Tensor& x,
                                const float* weight, Size kernel_size, Size dilation, const Tensor& window_cache,
                                const Layout&, const Tensor& out);
using store_index_keys = void(Worker&, const Tensor& k, const Tensor& k_window, const Tensor& cos_sin,
                              const Tensor& cos_sin_window, const RMSNorm&, const CompressedKV&, const Layout&);
using block_sparse_attention = void(Worker&, const Tensor& q, const Tensor& gate, const KVCache&, float scale,
                                    const IndexMatrix& blocks, Size block_size, const Layout&, const Tensor& out,
                                    const Tensor& lse);

}  // namespace signature

// clang-format off

// The ops that read packed weights or use dot products, which are those in kernels/gemm, moe and vision.
#define LONGSTRIDE_WEIGHT_OPS(X) \
  X(pack) X(unpack) X(embed) X(linear) X(lora_linear) X(fused_experts) X(vision_attention)

#define LONGSTRIDE_OTHER_OPS(X) \
  X(quantize) X(prepare_metadata) X(gather_rows) X(rms_norm) X(add_rms_norm) X(soft_cap) \
  X(overlay_embeddings) X(mrope_cos_sin) \
  X(rope_cos_sin) X(rope) X(rope_and_cache) X(paged_attention) X(merge_attention_states) \
  X(causal_conv1d) X(gated_delta_rule) X(mamba2_scan) X(group_rms_norm) \
  X(apply_bias_and_bitmask) X(sample) \
  X(shm_exchange) X(sum_ranks) \
  X(prepare_verify_rows) X(accept_drafts) X(prepare_draft_rows) X(elementwise) X(dynamic_conv1d) X(scatter_logits) \
  X(rms_norm_rope) X(write_window_cache) X(compress_kv) X(store_compressed_kv) X(indexer_top_k) X(sparse_mla) \
  X(merge_top_k) X(mhc_reduce) X(mhc_pre) X(mhc_post) X(hash_ngrams) X(host_embedding) X(engram_gate) \
  X(mix_streams) X(inject_and_norm) X(add_dilated_conv1d) X(store_index_keys) X(block_sparse_attention)

// clang-format on

// One instruction set's kernels.
struct OpTable {
  Size panel_width;  // output features that are packed together; a cached value is padded to a multiple of it
  Size (*packed_weight_bytes)(const Weight&);
  int (*activation_bits)(Format);

#define OP_POINTER(name) signature::name* name;
  LONGSTRIDE_WEIGHT_OPS(OP_POINTER)
  LONGSTRIDE_OTHER_OPS(OP_POINTER)
#undef OP_POINTER
};

}  // namespace longstride
