// The operations that every instruction set implements, and their arguments. `Kernels` in Python has their meaning.
//
// Code compiled for different instruction sets shares this header, so it holds no function bodies: the linker would
// keep one copy of each, perhaps one that the machine cannot run.
#pragma once

#include <cstddef>
#include <cstdint>

namespace longstride {

using Size = std::int64_t;

enum class Format {
  FLOAT32,
  BFLOAT16,
  FLOAT16,
  INT8,
  INT6,
  INT4,
  INT8_ZEROS,
  INT4_ZEROS,
  FP8,
  FP8_W8A8,
  MXFP4,
  INT4_K,
  INT5_K,
  INT6_K
};
enum class Formula { COPY, TANH, PRODUCT, GATE, BLEND };

constexpr Size GROUP = 32;       // inputs in a block of weights, and activations that share a scale
constexpr Size PAGE = 32;        // tokens in a page of the KV cache
constexpr Size SCAN_CHUNK = 16;  // tokens in a chunk of the delta rule
constexpr Size MAX_HEAD = 256;
constexpr Size MAX_LATENT = 512;
constexpr Size MAX_STREAMS = 4;
constexpr Size MAX_TOP_LOGPROBS = 20;
constexpr Size MAILBOX_LINE = 128;
constexpr std::uint32_t TAKEN = 2;  // the flag of a device, which sets it to 1, once its rows are being worked on

struct Range {
  Size begin, end;
};

class Team;
enum class Ticket : std::uint32_t {};

// One thread's view of its team. Every thread runs every operation, and a barrier follows each.
struct Worker {
  Team* team;
  Size index, count;

  void barrier();
  Range share(Size total) const;  // this thread's even part of [0, total)
  Size claim(Size owner = 0);     // 0, 1, 2, ... from that thread's counter, which starts again after each barrier
  void* scratch(Size bytes);      // this thread's own, valid until it asks again
  void* shared(Size bytes);       // the team's; all threads must ask, for the same size
  void fail(const char* why);     // raises once the program ends; the caller skips the item at fault

  // A barrier in parts, for a thread that has something to do while it waits.
  Ticket arrive();
  bool may_leave(Ticket) const;
  void leave(Ticket);

  // Waits until another process has raised `count` to `target`. Returns false, at once, if `stop` is set.
  bool wait_for(const std::uint32_t* count, std::uint32_t target, const std::uint32_t* stop);
  // Waits until a device has set `flag`. Returns false if that takes longer than a thread stays awake.
  bool watch(const std::uint32_t* flag);
};

// Activations of [tokens, heads, size]. A matrix has one head.
struct Tensor {
  float* data;
  Size heads, size, token_stride, head_stride;
};

// Integers of [rows, size]. Without data there are none.
struct Indices {
  std::int32_t* data;
  Size rows, size, stride;
};

// How many rows of a matrix count.
struct Live {
  const std::int32_t* count;
  Size capacity;
};

struct Mask {
  bool causal;
  Size window;  // 0: none
};

struct Norm {
  const float* weight;  // null: no norm
  float eps;
};

struct Weight {
  std::byte* data;
  Size outputs, inputs, group, experts;
  Format format;
  bool gated;
  const float* bias;          // may be null
  const std::int32_t* order;  // may be null
  float gain, limit;
};

struct Mixture {
  Weight up, down, shared_up, shared_down;  // the last two may have no data
  Size top;
  bool renormalize, softplus;
  const float* favour;  // may be null
  Indices table;
};

struct Steering {
  const std::int32_t *output_mask, *output_biases;
  const std::uint32_t* masks;
  const std::int32_t* ids;
  const float* biases;
  Size mask_rows, bias_rows, width;
};

struct Cache {
  std::byte *keys, *values;
  Size pages, heads;
  Format format;
  float key_scale, value_scale;
};

struct Entries {
  std::byte* data;  // [page][entry][size]; may be null
  Size pages, ratio, size;
  Format format;
};

struct Window {
  Tensor ring;
  Size span;
  bool block;
};

struct Blocks {
  Indices listed;
  Size size;
  bool wanted;  // whether `listed` is written, not read
};

struct StreamMixer {
  const float *weight, *scales, *biases;
  float norm_eps, eps;
  Size rounds;
};

struct NgramHash {
  const std::int32_t *codes, *primes, *offsets;
  const std::int64_t* multipliers;
  Size vocabulary, padding, longest;
};

struct HostTable {
  const std::byte* values;
  const std::uint8_t* scales;  // may be null
  Size rows, width;
  Format format;
};

struct Sequences {
  std::int32_t *tokens, *anchors;
  const std::int32_t* pages;
  Size slots, context, pages_per_slot, shard, shards;
};

struct Layout {
  Sequences sequences;
  Size max_tokens, max_rows, max_outputs;
  std::int32_t *row_slot, *row_position, *row_length, *row_prompt_length, *row_outputs, *row_drafts, *row_accepted;
  std::int32_t *live_rows, *num_tokens, *num_outputs, *query_start_loc, *anchor_indices;
  std::int32_t *token_row, *positions, *token_id, *slot_mapping, *next_token_ids, *logits_indices;
};

struct Mailbox {
  std::byte* data;
  Size bytes, rank, ranks;
};

// [rows, receiver, width] and [rows, sender, width]. What goes to every rank has one receiver.
struct Parcel {
  Tensor sent, received;
};

struct Settings {
  float temperature, top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty;
  std::int32_t top_k, logprobs;
  std::uint32_t seed_low, seed_high;
  std::int32_t penalty_window;
};

struct Sample {
  std::int32_t token;
  float logprob;
  std::int32_t top_tokens[MAX_TOP_LOGPROBS];
  float top_logprobs[MAX_TOP_LOGPROBS];
  std::int32_t non_finite;
};

// Each operation's signature.
namespace op {
using quantize = void(Worker&, const std::byte* values, Format from, Size rows, Size inputs, Format to,
                      std::byte* codes, std::byte* scales);
using pack = void(Worker&, const Weight&, Size start, Size rows, const std::byte* values, const std::byte* scales,
                  const std::int8_t* zeros);
using unpack = void(Worker&, const Weight&, const Tensor& out);
using locate = void(Worker&, const Layout&);
using embed = void(Worker&, const Weight&, const std::int32_t* ids, bool share, Size first, const Live&,
                   const Tensor& out);
using select = void(Worker&, const Tensor& stream, Size rows, const std::int32_t* index, const Live&,
                    const Tensor& out);
using linear = void(Worker&, const Tensor& x, const Norm&, const Weight&, const Live&, bool add, const Tensor& out);
using fused_moe = void(Worker&, const Tensor& x, const Norm&, const Tensor& scores, const std::int32_t* ids,
                       const Mixture&, const Live&, std::uint32_t* flag, const Tensor& guesses, bool add,
                       const Tensor& out);
using rotary = void(Worker&, const float* frequencies, float scale, const Layout&, const Tensor& out);
using rope_and_cache = void(Worker&, const Tensor& q, const Tensor& k, const Tensor& v, const Norm& q_norm,
                            const Norm& k_norm, const Tensor& rotary, const Cache&, const Layout&, const Tensor& out);
using attend = void(Worker&, const Tensor& q, const Tensor& gate, const Cache&, float scale, const Mask&, const Layout&,
                    const Tensor& out, const Tensor& lse);
using convolve = void(Worker&, const Tensor& x, const float* taps, const Tensor& state, const Layout&,
                      const Tensor& out);
using delta_rule = void(Worker&, const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& z, const Tensor& a,
                        const Tensor& b, const float* decay_rate, const float* decay_bias, const Norm&,
                        const Tensor& state, const Tensor& held, const Layout&, const Tensor& out);
using steer = void(Worker&, const Tensor& logits, const Steering&, const Live&);
using sample = void(Worker&, const Tensor& logits, const std::int32_t* ids, const Settings*, const Layout&, Sample*);
using exchange = void(Worker&, const Parcel& a, const Parcel& b, const Parcel& c, const Mailbox&, const Live&);
using sum_ranks = void(Worker&, const Tensor& parts, const Live&, bool add, const Tensor& out);
using merge_attention_states = void(Worker&, const Tensor& parts, const Tensor& lse, const Tensor& gate, const Live&,
                                    const Tensor& out);
using accept = void(Worker&, const Sample*, const Layout&);
using follow = void(Worker&, const std::int32_t* slots, const std::int32_t* prompt_lengths, Size rows, const Layout&,
                    Size shift, Size length, Size outputs, Size fill);
using normalize = void(Worker&, const Tensor& x, const Norm&, const Live&, const Tensor& out);
using pointwise = void(Worker&, Formula, const Tensor& a, const Tensor& b, const Tensor& c, const Live&,
                       const Tensor& out);
using dynamic_conv1d = void(Worker&, const Tensor& x, const float* base, const Tensor& dynamic, const Layout&, bool add,
                            const Tensor& out);
using scatter = void(Worker&, const Tensor& scores, const Indices& ids, const Live&, const Tensor& out);
using turn = void(Worker&, const Tensor& x, const Norm&, const Tensor& rotary, const Live&, const Tensor& out);
using remember = void(Worker&, const Tensor& x, const Tensor& ring, const Layout&);
using compress_kv = void(Worker&, const Tensor& x, const Tensor& ring, const Tensor& bias, Size ratio, const Layout&,
                         const Tensor& out);
using store_compressed_kv = void(Worker&, const Tensor& x, const Norm&, const float* frequencies, Size count,
                                 const Entries&, const Layout&);
using indexer_top_k = void(Worker&, const Tensor& q, const Tensor& weights, const Tensor& rotary, const Entries&,
                           const Blocks&, const Layout&, const Indices& out);
using sparse_mla = void(Worker&, const Tensor& q, bool normalize, float eps, const Tensor& rotary, const Tensor& keys,
                        const Window&, const float* sinks, const Entries&, const Indices& picks, const Layout&,
                        const Tensor& out);
using mhc_reduce = void(Worker&, const Tensor& streams, const Tensor& reads, const Live&, const Tensor& out);
using mhc_pre = void(Worker&, const Tensor& streams, const StreamMixer&, const Tensor& reads, const Live&,
                     const Tensor& gates, const Tensor& out);
using mhc_post = void(Worker&, const Tensor& streams, const Tensor& y, const Tensor& gates, const Live&,
                      const Tensor& out);
using engram_gate = void(Worker&, const Tensor& streams, const Tensor& offer, const float* weight, float eps,
                         const Live&, const Tensor& out);
using hash_ngrams = void(Worker&, const NgramHash&, const Layout&, const Indices& out);
using look_up_rows = void(Worker&, const HostTable&, const std::int32_t* rows, const Live&, const Tensor& out);
}  // namespace op

// clang-format off
#define LONGSTRIDE_OPS(X) \
  X(quantize) X(pack) X(unpack) X(locate) X(embed) X(select) X(linear) X(fused_moe) X(rotary) X(rope_and_cache) \
  X(attend) X(convolve) X(delta_rule) X(steer) X(sample) X(exchange) X(sum_ranks) X(merge_attention_states) X(accept) \
  X(follow) X(normalize) X(pointwise) X(dynamic_conv1d) X(scatter) X(turn) X(remember) X(compress_kv) X(store_compressed_kv) \
  X(indexer_top_k) X(sparse_mla) X(mhc_reduce) X(mhc_pre) X(mhc_post) X(engram_gate) X(hash_ngrams) \
  X(look_up_rows)
// clang-format on

// One instruction set's kernels.
struct Ops {
  Size panel;  // outputs that are packed together; a cached value's size is padded to a multiple of it
  Size (*weight_bytes)(const Weight&);
#define X(name) op::name* name;
  LONGSTRIDE_OPS(X)
#undef X
};

}  // namespace longstride
