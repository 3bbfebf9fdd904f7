// The sizes, constants and argument types of the ops. Most mirror a Python class of the same name in
// longstride.kernels, which documents it. Python sets every field by name, so the order of the fields here is free.
//
// Code compiled for different instruction sets shares this header, so it holds no function bodies: the linker would
// keep one copy of each, perhaps one that the machine cannot run.
#pragma once

#include <cstddef>
#include <cstdint>

namespace longstride {

using Size = std::int64_t;

struct Range {
  Size begin, end;
};

constexpr Size GROUP_SIZE = 32;      // the smallest group of weights that share a scale, and the group of activations
constexpr Size KV_PAGE_SIZE = 32;    // tokens in a page of the KV cache
constexpr Size GDN_CHUNK_SIZE = 16;  // tokens in a chunk of the gated delta rule, or of Mamba-2
constexpr Size MAX_HEAD_DIM = 256;
constexpr Size MAX_ATTENTION_HEAD_DIM = 512;
constexpr Size MAX_MLA_HEAD_DIM = 512;
constexpr Size MAX_MHC_STREAMS = 4;
constexpr Size LORA_RANK_BLOCK = 4;  // ranks of an adapter that are stored and multiplied together

// How a weight is stored. Caches and tables use the floating-point formats too.
enum class Format {
  FLOAT32,
  BFLOAT16,
  FLOAT16,
  INT8,
  INT6,
  INT5,
  INT4,
  INT4_AFFINE,
  INT8_ZEROS,
  INT4_ZEROS,
  FP8,
  FP8_W8A8,
  MXFP4,
  INT4_K,
  INT5_K,
  INT6_K,
  IQ4,
  GRID3,  // these two serve every grid format of their bits
  GRID2,
  INT3_K,
  INT2_K,
  NVFP4,
};

enum class ElementwiseOp { COPY, TANH, PRODUCT, GATE, BLEND, SWIGLU };
enum class Activation { IDENTITY, SILU, GELU_TANH, RELU2, SWIGLU_OAI };
enum class Scoring { SOFTMAX, SIGMOID, SQRT_SOFTPLUS };

// Tensors

// Activations of [tokens, num_heads, width], with a dense last dimension. A matrix has one head.
struct Tensor {
  float* data;  // null if an optional tensor is absent
  Size num_heads, width;
  Size token_stride, head_stride;
};

struct IndexMatrix {
  std::int32_t* data;  // null if an optional matrix is absent
  Size num_rows, width;
  Size row_stride;
};

// How many rows of a matrix are not padding. The count is read when the kernel runs.
struct RowCount {
  const std::int32_t* value;
  Size capacity;
};

// The step

// The step's rows, with an array for each field of Python's `Row`.
struct Rows {
  std::int32_t* slot;
  std::int32_t* position;
  std::int32_t* length;
  std::int32_t* prompt_length;
  std::int32_t* num_outputs;
  std::int32_t* num_drafts;
  std::int32_t* num_accepted;
};

// A slot's newest token, from which its next drafts start.
struct Anchor {
  std::int32_t position;
  std::int32_t step_index;  // the index in the step of the token before it
};

struct Sequences {
  std::int32_t* tokens;            // [num_slots, max_model_len]
  Anchor* anchors;                 // [num_slots]
  const std::int32_t* page_table;  // [num_slots, pages_per_slot]
  Size num_slots, max_model_len, pages_per_slot;
  Size dcp_rank, dcp_size;
};

struct Layout {
  Sequences sequences;
  Size max_tokens, max_rows, max_outputs;
  Rows rows;
  std::int32_t *num_rows, *num_tokens, *num_outputs;
  std::int32_t *query_start_loc, *anchor_indices;                                   // [max_rows]
  std::int32_t *token_row, *positions, *input_ids, *slot_mapping, *next_token_ids;  // [max_tokens]
  std::int32_t* logits_indices;                                                     // [max_outputs]
};

// Weights

struct RMSNorm {
  const float* weight;  // null: no norm
  float eps;
};

// Where a matrix's rows are packed, and how.
struct WeightStorage {
  std::byte* data;
  Format format;
  Size group_size, num_sub_scales;
  const std::int8_t* codebook;  // 16 multiples of `codebook_unit`; null unless the format has a codebook
  float codebook_unit;
  const std::uint16_t* grid;  // null unless the format has one
};

struct Weight : WeightStorage {
  WeightStorage up;  // has data only if the weight has halves, and then the weight's own storage is the gate's
  Size out_features, in_features, num_experts;
  bool gated;
  const float* bias;                      // may be null
  const std::int32_t* input_permutation;  // may be null
  float output_scale, swiglu_limit;
  Activation activation;
};

struct LoraWeights {
  const std::byte *a, *b;
  const std::int32_t* ranks;  // this and `scales` are [max_loras, num_parts]
  const float* scales;
  const std::int32_t* column_parts;
  Size max_loras, num_parts, max_rank;
  Format format;
};

struct Router {
  Size num_experts;   // of the whole layer
  Size first_expert;  // of those that the weights hold
  Size top_k;
  Scoring scoring;
  bool renormalize;
  const float *expert_scales, *correction_bias;  // either may be null
  IndexMatrix hash_table;                        // may be absent
  std::int32_t* routed_experts;                  // may be null; gets each token's `top_k` experts
};

struct MoEWeights {
  Router router;
  Weight gate_up, down;
  Weight shared_gate_up, shared_down;  // these have no data if there is no shared expert
};

// Attention

struct AttentionMask {
  bool causal;
  Size sliding_window;  // 0: none
};

struct QueryScaling {
  float beta;  // 0: none
  Size period;
};

struct KVCache {
  std::byte *keys, *values;
  const std::int32_t* page_table;  // null: that of the sequences
  Size num_pages, num_kv_heads;
  Format format;
  float k_scale, v_scale;
};

// Sampling

struct BiasAndBitmask {
  const std::int32_t *bitmask_indices, *bias_indices;  // each output's row in the tables below, or -1
  const std::uint32_t* bitmasks;                       // [num_bitmasks, ceil(vocab size / 32)]
  const std::int32_t* bias_token_ids;                  // [num_bias_rows, bias_width]
  const float* biases;                                 // [num_bias_rows, bias_width]
  Size num_bitmasks, num_bias_rows, bias_width;
};

// An array of Python's SAMPLING_RECORD, one a slot. Each pointer is to that field of the first record.
struct SamplingRecords {
  Size stride;  // in 32-bit words
  const float *temperature, *top_p, *min_p;
  const float *repetition_penalty, *presence_penalty, *frequency_penalty;
  const std::int32_t *top_k, *logprobs, *penalty_window, *forced_length, *processed_logprobs;
  const std::uint32_t *seed_low, *seed_high;
};

// An array of Python's SAMPLE_RECORD, one an output, given in the same way.
struct SampleRecords {
  Size stride;
  Size max_top_logprobs;  // the length of `top_tokens` and of `top_logprobs`
  std::int32_t *token, *top_tokens, *non_finite;
  float *logprob, *top_logprobs;
};

// Collectives

// Memory that all the ranks of one host map. It begins with header lines of `line_bytes`.
struct SharedBuffer {
  std::byte* data;
  Size num_bytes, line_bytes;
  Size rank, num_ranks;
};

// One tensor of an exchange between ranks.
struct Transfer {
  Tensor send;  // [rows, receiver, width], with one receiver if all ranks get the same
  Tensor recv;  // [rows, sender, width]
};

// DeepSeek-V4

struct CompressedKV {
  std::byte* data;  // [page][entry][head_dim]; may be null
  Size num_pages, ratio, head_dim, interleave;
  Size num_replicas;  // 1, or the DCP size if every rank holds all entries
  Format format;
  float scale;
};

struct SlidingWindow {
  Tensor cache;  // [slots, capacity, head_dim]: a ring buffer for each slot
  Size size;
  bool bidirectional;
};

struct CandidateBlocks {
  IndexMatrix indices;  // may be absent
  Size block_size;
  bool is_output;  // whether the indexer writes `indices`, or reads them
};

struct HyperConnection {
  const float *weight, *scales, *biases;
  float norm_eps, eps;
  Size sinkhorn_iterations;
};

struct NgramHash {
  const std::int32_t *token_map, *primes, *offsets;
  const std::int64_t* multipliers;
  Size vocab_size, pad_id, max_ngram_size;
  bool stops_at_pad;
};

struct HostTable {
  const std::byte* const* shards;
  const std::uint8_t* scales;  // may be null
  Size num_rows, rows_per_shard, width;
  Format format;

  // Unless `levels` is null, the rows are blocks of a `BlockEncoding`, and `format` means nothing.
  const float* levels;
  Size code_bits;
  bool has_minimum;
};

}  // namespace longstride
