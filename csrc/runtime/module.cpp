// The Python module. A pointer arrives as an address, which the Python side has checked, and 0 is null.
//
// After a change here, `make stubs` writes _native.pyi again.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <type_traits>

#include "runtime/isa.h"
#include "runtime/thread_pool.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace longstride {
namespace {

// A list of kernel calls for one instruction set.
struct Program {
  const OpTable* ops;
  std::vector<KernelCall> calls;
};

// Owns a thread pool, but leaks it in a forked child, where joining its threads would hang.
struct ThreadPoolHandle {
  std::unique_ptr<ThreadPool> pool;

  ThreadPoolHandle(Size num_threads, bool oversubscribed) : pool(new ThreadPool(num_threads, oversubscribed)) {}
  ~ThreadPoolHandle() {
    if (pool->is_forked()) (void)pool.release();
  }
};

// The type in which Python passes a T.
template <class T>
using FromPython = std::conditional_t<std::is_pointer_v<T>, std::uintptr_t, T>;

// A field of a struct, with its name as a keyword argument.
template <class Struct, class T>
struct Field {
  T Struct::* member;
  const char* name;
};

template <class Struct, class T>
Field(T Struct::*, const char*) -> Field<Struct, T>;

// Binds a plain struct, with a constructor that takes these fields as keyword arguments.
template <class Struct, class... Owner, class... T>
void bind_struct(nb::module_& module, const char* name, Field<Owner, T>... fields) {
  const auto construct = [... members = fields.member](Struct* self, FromPython<T>... values) {
    new (self) Struct{};
    ((self->*members = (T)values), ...);
  };
  nb::class_<Struct>(module, name).def("__init__", construct, nb::kw_only(), nb::arg(fields.name)...);
}

// Binds an op as a method that appends a call to the program.
template <class... Args>
void bind_op(nb::class_<Program>& program, const char* name, void (*OpTable::*op)(Worker&, Args...), auto... keywords) {
  const auto append_call = [op](Program& self, FromPython<Args>... args) {
    const auto kernel = self.ops->*op;
    self.calls.emplace_back([=](Worker& worker) { kernel(worker, (Args)args...); });
  };
  program.def(name, append_call, keywords...);
}

void bind_constants(nb::module_& module) {
  module.attr("GROUP_SIZE") = GROUP_SIZE;
  module.attr("KV_PAGE_SIZE") = KV_PAGE_SIZE;
  module.attr("GDN_CHUNK_SIZE") = GDN_CHUNK_SIZE;
  module.attr("MAX_HEAD_DIM") = MAX_HEAD_DIM;
  module.attr("MAX_ATTENTION_HEAD_DIM") = MAX_ATTENTION_HEAD_DIM;
  module.attr("MAX_MLA_HEAD_DIM") = MAX_MLA_HEAD_DIM;
  module.attr("MAX_MHC_STREAMS") = MAX_MHC_STREAMS;
  module.attr("LORA_RANK_BLOCK") = LORA_RANK_BLOCK;

  nb::enum_<Format>(module, "Format")
      .value("FLOAT32", Format::FLOAT32)
      .value("BFLOAT16", Format::BFLOAT16)
      .value("FLOAT16", Format::FLOAT16)
      .value("INT8", Format::INT8)
      .value("INT6", Format::INT6)
      .value("INT5", Format::INT5)
      .value("INT4", Format::INT4)
      .value("INT4_AFFINE", Format::INT4_AFFINE)
      .value("INT8_ZEROS", Format::INT8_ZEROS)
      .value("INT4_ZEROS", Format::INT4_ZEROS)
      .value("FP8", Format::FP8)
      .value("FP8_W8A8", Format::FP8_W8A8)
      .value("MXFP4", Format::MXFP4)
      .value("INT4_K", Format::INT4_K)
      .value("INT5_K", Format::INT5_K)
      .value("INT6_K", Format::INT6_K)
      .value("IQ4", Format::IQ4)
      .value("GRID3", Format::GRID3)
      .value("GRID2", Format::GRID2)
      .value("INT3_K", Format::INT3_K)
      .value("INT2_K", Format::INT2_K)
      .value("NVFP4", Format::NVFP4);

  nb::enum_<ElementwiseOp>(module, "ElementwiseOp")
      .value("COPY", ElementwiseOp::COPY)
      .value("TANH", ElementwiseOp::TANH)
      .value("PRODUCT", ElementwiseOp::PRODUCT)
      .value("GATE", ElementwiseOp::GATE)
      .value("BLEND", ElementwiseOp::BLEND)
      .value("SWIGLU", ElementwiseOp::SWIGLU);

  nb::enum_<Activation>(module, "Activation")
      .value("IDENTITY", Activation::IDENTITY)
      .value("SILU", Activation::SILU)
      .value("GELU_TANH", Activation::GELU_TANH)
      .value("RELU2", Activation::RELU2)
      .value("SWIGLU_OAI", Activation::SWIGLU_OAI);

  nb::enum_<Scoring>(module, "Scoring")
      .value("SOFTMAX", Scoring::SOFTMAX)
      .value("SIGMOID", Scoring::SIGMOID)
      .value("SQRT_SOFTPLUS", Scoring::SQRT_SOFTPLUS);
}

void bind_structs(nb::module_& module) {
#define FIELD(name) Field{&Struct::name, #name}
#define BIND(name, ...)                              \
  {                                                  \
    using Struct = name;                             \
    bind_struct<Struct>(module, #name, __VA_ARGS__); \
  }
  BIND(Tensor, FIELD(data), FIELD(num_heads), FIELD(width), FIELD(token_stride), FIELD(head_stride));
  BIND(IndexMatrix, FIELD(data), FIELD(num_rows), FIELD(width), FIELD(row_stride));
  BIND(RowCount, FIELD(value), FIELD(capacity));

  BIND(Rows, FIELD(slot), FIELD(position), FIELD(length), FIELD(prompt_length), FIELD(num_outputs), FIELD(num_drafts),
       FIELD(num_accepted));
  BIND(Sequences, FIELD(tokens), FIELD(anchors), FIELD(page_table), FIELD(num_slots), FIELD(max_model_len),
       FIELD(pages_per_slot), FIELD(dcp_rank), FIELD(dcp_size));
  BIND(Layout, FIELD(sequences), FIELD(max_tokens), FIELD(max_rows), FIELD(max_outputs), FIELD(rows), FIELD(num_rows),
       FIELD(num_tokens), FIELD(num_outputs), FIELD(query_start_loc), FIELD(anchor_indices), FIELD(token_row),
       FIELD(positions), FIELD(input_ids), FIELD(slot_mapping), FIELD(next_token_ids), FIELD(logits_indices));

  BIND(RMSNorm, FIELD(weight), FIELD(eps));
#define STORAGE_FIELDS                                                                                         \
  FIELD(data), FIELD(format), FIELD(group_size), FIELD(num_sub_scales), FIELD(codebook), FIELD(codebook_unit), \
      FIELD(grid)
  BIND(WeightStorage, STORAGE_FIELDS);
  BIND(Weight, STORAGE_FIELDS, FIELD(up), FIELD(out_features), FIELD(in_features), FIELD(num_experts), FIELD(gated),
       FIELD(bias), FIELD(input_permutation), FIELD(output_scale), FIELD(swiglu_limit), FIELD(activation));
  BIND(Router, FIELD(num_experts), FIELD(first_expert), FIELD(top_k), FIELD(scoring), FIELD(renormalize),
       FIELD(expert_scales), FIELD(correction_bias), FIELD(hash_table), FIELD(routed_experts));
  BIND(MoEWeights, FIELD(router), FIELD(gate_up), FIELD(down), FIELD(shared_gate_up), FIELD(shared_down));
  BIND(LoraWeights, FIELD(a), FIELD(b), FIELD(ranks), FIELD(scales), FIELD(column_parts), FIELD(max_loras),
       FIELD(num_parts), FIELD(max_rank), FIELD(format));

  BIND(AttentionMask, FIELD(causal), FIELD(sliding_window));
  BIND(QueryScaling, FIELD(beta), FIELD(period));
  BIND(KVCache, FIELD(keys), FIELD(values), FIELD(page_table), FIELD(num_pages), FIELD(num_kv_heads), FIELD(format),
       FIELD(k_scale), FIELD(v_scale));

  BIND(BiasAndBitmask, FIELD(bitmask_indices), FIELD(bias_indices), FIELD(bitmasks), FIELD(bias_token_ids),
       FIELD(biases), FIELD(num_bitmasks), FIELD(num_bias_rows), FIELD(bias_width));
  BIND(SamplingRecords, FIELD(stride), FIELD(temperature), FIELD(top_p), FIELD(min_p), FIELD(repetition_penalty),
       FIELD(presence_penalty), FIELD(frequency_penalty), FIELD(top_k), FIELD(logprobs), FIELD(penalty_window),
       FIELD(forced_length), FIELD(processed_logprobs), FIELD(seed_low), FIELD(seed_high));
  BIND(SampleRecords, FIELD(stride), FIELD(max_top_logprobs), FIELD(token), FIELD(top_tokens), FIELD(non_finite),
       FIELD(logprob), FIELD(top_logprobs));

  BIND(SharedBuffer, FIELD(data), FIELD(num_bytes), FIELD(line_bytes), FIELD(rank), FIELD(num_ranks));
  BIND(Transfer, FIELD(send), FIELD(recv));

  BIND(CompressedKV, FIELD(data), FIELD(num_pages), FIELD(ratio), FIELD(head_dim), FIELD(format), FIELD(scale),
       FIELD(interleave), FIELD(num_replicas));
  BIND(SlidingWindow, FIELD(cache), FIELD(size), FIELD(bidirectional));
  BIND(CandidateBlocks, FIELD(indices), FIELD(block_size), FIELD(is_output));
  BIND(HyperConnection, FIELD(weight), FIELD(scales), FIELD(biases), FIELD(norm_eps), FIELD(eps),
       FIELD(sinkhorn_iterations));
  BIND(NgramHash, FIELD(token_map), FIELD(primes), FIELD(offsets), FIELD(multipliers), FIELD(vocab_size), FIELD(pad_id),
       FIELD(max_ngram_size), FIELD(stops_at_pad));
  BIND(HostTable, FIELD(shards), FIELD(scales), FIELD(num_rows), FIELD(rows_per_shard), FIELD(width), FIELD(format),
       FIELD(levels), FIELD(code_bits), FIELD(has_minimum));
#undef BIND
#undef FIELD
}

void bind_isa(nb::module_& module) {
  // The tests construct one, from an op table that they build on an emulation of AMX.
  const auto construct = [](Isa* self, const std::string& name, std::uintptr_t op_table) {
    new (self) Isa{name, reinterpret_cast<const OpTable*>(op_table)};
  };
  const auto panel_width = [](const Isa& self) { return self.ops->panel_width; };
  const auto weight_bytes = [](const Isa& self, const Weight& weight) { return self.ops->packed_weight_bytes(weight); };
  const auto activation_bits = [](const Isa& self, Format format) { return self.ops->activation_bits(format); };

  nb::class_<Isa>(module, "Isa")
      .def("__init__", construct, "name"_a, "op_table"_a)
      .def_ro("name", &Isa::name)
      .def_prop_ro("panel_width", panel_width)
      .def("packed_weight_bytes", weight_bytes, "weight"_a)
      .def("activation_bits", activation_bits, "format"_a);
  module.def("supported_isas", supported_isas);
}

void bind_program(nb::module_& module) {
  nb::class_<Program> program(module, "Program");
  program.def("__init__", [](Program* self, const Isa& isa) { new (self) Program{isa.ops, {}}; }, "isa"_a);

#define BIND(name, ...) bind_op(program, #name, &OpTable::name, __VA_ARGS__)
  BIND(quantize, "values"_a, "source_format"_a, "num_rows"_a, "in_features"_a, "target_format"_a, "importance"_a,
       "rows_per_matrix"_a, "codes"_a, "scales"_a);
  BIND(pack, "weight"_a, "start_row"_a, "num_rows"_a, "values"_a, "scales"_a, "zeros"_a);
  BIND(unpack, "weight"_a, "out"_a);

  BIND(prepare_metadata, "layout"_a);
  BIND(gather_rows, "x"_a, "num_source_rows"_a, "indices"_a, "num_rows"_a, "out"_a);
  BIND(rms_norm, "x"_a, "norm"_a, "num_tokens"_a, "out"_a);
  BIND(add_rms_norm, "x"_a, "norm"_a, "scale"_a, "num_tokens"_a, "residual"_a);
  BIND(soft_cap, "logits"_a, "cap"_a, "num_rows"_a);

  BIND(overlay_embeddings, "overlay"_a, "num_overlay_rows"_a, "indices"_a, "num_tokens"_a, "embeddings"_a);
  BIND(mrope_cos_sin, "inv_freq"_a, "axes"_a, "scale"_a, "slot_offsets"_a, "token_offsets"_a, "layout"_a, "out"_a);

  BIND(embed, "weight"_a, "token_ids"_a, "is_shard"_a, "vocab_start"_a, "num_tokens"_a, "out"_a);
  BIND(linear, "x"_a, "norm"_a, "weight"_a, "num_tokens"_a, "accumulate"_a, "out"_a);
  BIND(fused_experts, "x"_a, "norm"_a, "router_logits"_a, "token_ids"_a, "moe"_a, "num_tokens"_a, "ready_flag"_a,
       "predicted_logits"_a, "accumulate"_a, "out"_a);

  BIND(vision_attention, "q"_a, "k"_a, "v"_a, "num_queries"_a, "num_keys"_a, "scale"_a, "format"_a, "out"_a);

  BIND(lora_linear, "x"_a, "norm"_a, "weight"_a, "lora"_a, "lora_indices"_a, "num_tokens"_a, "accumulate"_a, "out"_a);

  BIND(rope_cos_sin, "inv_freq"_a, "scale"_a, "layout"_a, "out"_a);
  BIND(rope, "q"_a, "norm"_a, "cos_sin"_a, "layout"_a, "out"_a);
  BIND(rope_and_cache, "q"_a, "k"_a, "v"_a, "q_norm"_a, "k_norm"_a, "v_norm"_a, "query_scaling"_a, "cos_sin"_a,
       "kv_cache"_a, "layout"_a, "out"_a);
  BIND(paged_attention, "q"_a, "gate"_a, "sinks"_a, "kv_cache"_a, "scale"_a, "mask"_a, "layout"_a, "out"_a, "lse"_a);
  BIND(merge_attention_states, "partials"_a, "lse"_a, "gate"_a, "num_tokens"_a, "out"_a);

  BIND(causal_conv1d, "x"_a, "weight"_a, "bias"_a, "conv_state"_a, "layout"_a, "out"_a);
  BIND(gated_delta_rule, "q"_a, "k"_a, "v"_a, "z"_a, "a"_a, "b"_a, "decay_rate"_a, "dt_bias"_a, "norm"_a,
       "sigmoid_gate"_a, "ssm_state"_a, "buffered_updates"_a, "layout"_a, "out"_a);
  BIND(mamba2_scan, "x"_a, "b"_a, "c"_a, "z"_a, "dt"_a, "decay_rate"_a, "dt_bias"_a, "skip"_a, "ssm_state"_a,
       "buffered_updates"_a, "layout"_a, "out"_a);
  BIND(group_rms_norm, "x"_a, "norm"_a, "num_tokens"_a, "out"_a);

  BIND(apply_bias_and_bitmask, "logits"_a, "bias_and_bitmask"_a, "num_rows"_a);
  BIND(sample, "logits"_a, "token_ids"_a, "sampling_records"_a, "layout"_a, "samples"_a);

  BIND(shm_exchange, "first"_a, "second"_a, "third"_a, "buffer"_a, "num_tokens"_a);
  BIND(sum_ranks, "partials"_a, "num_tokens"_a, "accumulate"_a, "out"_a);

  BIND(prepare_verify_rows, "draft_sources"_a, "sampled_ids"_a, "layout"_a);
  BIND(accept_drafts, "samples"_a, "max_accepted"_a, "layout"_a);
  BIND(prepare_draft_rows, "source_rows"_a, "num_source_rows"_a, "layout"_a, "offset"_a, "length"_a, "num_outputs"_a,
       "fill_token"_a);
  BIND(elementwise, "op"_a, "a"_a, "b"_a, "c"_a, "num_tokens"_a, "out"_a);
  BIND(dynamic_conv1d, "x"_a, "base_weight"_a, "dynamic_weight"_a, "layout"_a, "accumulate"_a, "out"_a);
  BIND(scatter_logits, "scores"_a, "token_ids"_a, "num_rows"_a, "out"_a);

  BIND(rms_norm_rope, "x"_a, "norm"_a, "cos_sin"_a, "num_tokens"_a, "out"_a);
  BIND(write_window_cache, "x"_a, "window_cache"_a, "layout"_a);
  BIND(compress_kv, "x"_a, "window_cache"_a, "position_bias"_a, "ratio"_a, "layout"_a, "out"_a);
  BIND(store_compressed_kv, "x"_a, "norm"_a, "inv_freq"_a, "num_freqs"_a, "compressed_kv"_a, "layout"_a);
  BIND(indexer_top_k, "q"_a, "head_weights"_a, "cos_sin"_a, "compressed_k"_a, "candidates"_a, "layout"_a, "out"_a);
  BIND(merge_top_k, "best"_a, "rank"_a, "interleave"_a, "num_tokens"_a, "out"_a);
  BIND(sparse_mla, "q"_a, "normalize_q"_a, "q_norm_eps"_a, "cos_sin"_a, "kv"_a, "window"_a, "sinks"_a,
       "compressed_kv"_a, "topk_indices"_a, "layout"_a, "out"_a, "lse"_a);

  BIND(mhc_reduce, "streams"_a, "pre_gates"_a, "num_tokens"_a, "out"_a);
  BIND(mhc_pre, "streams"_a, "connection"_a, "pre_gates"_a, "num_tokens"_a, "gates"_a, "out"_a);
  BIND(mhc_post, "streams"_a, "layer_output"_a, "gates"_a, "num_tokens"_a, "out"_a);
  BIND(hash_ngrams, "ngram_hash"_a, "layout"_a, "out"_a);
  BIND(host_embedding, "table"_a, "indices"_a, "num_tokens"_a, "out"_a);
  BIND(engram_gate, "streams"_a, "kv"_a, "weight"_a, "eps"_a, "add_streams"_a, "num_tokens"_a, "out"_a);

  BIND(mix_streams, "x"_a, "gate_logits"_a, "num_tokens"_a, "out"_a);
  BIND(inject_and_norm, "streams"_a, "layer_output"_a, "gate_logits"_a, "norm"_a, "num_tokens"_a, "new_streams"_a,
       "out"_a);
  BIND(add_dilated_conv1d, "streams"_a, "values"_a, "x"_a, "weight"_a, "kernel_size"_a, "dilation"_a, "window_cache"_a,
       "layout"_a, "out"_a);
  BIND(store_index_keys, "k"_a, "k_window"_a, "cos_sin"_a, "cos_sin_window"_a, "norm"_a, "compressed_k"_a, "layout"_a);
  BIND(block_sparse_attention, "q"_a, "gate"_a, "kv_cache"_a, "scale"_a, "blocks"_a, "block_size"_a, "layout"_a,
       "out"_a, "lse"_a);
#undef BIND
}

void bind_thread_pool(nb::module_& module) {
  const auto run = [](ThreadPoolHandle& self, const Program& program) { self.pool->run(program.calls); };

  nb::class_<ThreadPoolHandle>(module, "ThreadPool")
      .def(nb::init<Size, bool>(), "num_threads"_a, "oversubscribed"_a)
      .def("run", run, "program"_a, nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace

NB_MODULE(_native, module) {
  module.doc() = "The extension built from csrc/. `make stubs` generates its stub. A pointer is an address, or 0.";
  bind_constants(module);
  bind_structs(module);
  bind_isa(module);
  bind_program(module);
  bind_thread_pool(module);
  nb::set_leak_warnings(false);  // a daemon thread may hold a pool while the interpreter exits
}

}  // namespace longstride
