// A vision tower's attention, in which every query sees every key. It is FlashAttention (Dao et al., 2022), transposed.
//
// Lanes are queries, so the online softmax reduces nothing across lanes, and its probabilities are already the right
// operand of the second GEMM. For each chunk of keys and each panel of queries:
//
//   scores [keys][queries] = K @ Q^T        output [dimensions][queries] += V^T @ softmax(scores)
//
// A query's bits thus depend on no other query. Operands are 32-bit *words*: one float32, or two bfloat16 for a
// bfloat16 model on an instruction set that multiplies those. Sums and the softmax are always float32.
#include "kernels/common/bump_allocator.h"
#include "kernels/common/kernel.h"
#include "kernels/common/microkernel.h"

namespace longstride::ISA {
namespace {
namespace vision {

constexpr Size CHUNK_KEYS = 48;     // whole tiles on every instruction set, whose operands stay in the L1 cache
constexpr Size TASK_QUERIES = 128;  // these share the packing of each chunk
constexpr Size WORD_STRIDE = MAX_ATTENTION_HEAD_DIM + ROW_PADDING;

struct Float32Words {
  static constexpr Size ELEMENTS = 1;

  static INLINE VecI pack(const VecF* elements) { return VecI(elements[0]); }
  static INLINE VecF multiply_add(VecF sum, VecI a, VecI b) { return fma(VecF(a), VecF(b), sum); }
};

#ifdef ISA_BF16_DOT
struct BFloat16Words {
  static constexpr Size ELEMENTS = 2;

  // Rounds to the nearest, and a tie away from zero.
  static INLINE VecI pack(const VecF* elements) {
    return VecI((VecU(elements[0]) + 0x8000) >> 16 | ((VecU(elements[1]) + 0x8000) & 0xffff0000));
  }
  static INLINE VecF multiply_add(VecF sum, VecI a, VecI b) { return dot_bf16(sum, a, b); }
};
#else
using BFloat16Words = Float32Words;
#endif

// One row of a matrix whose columns are a panel of queries.
using WordRow = VecI[2];
using FloatRow = VecF[2];

struct QueryPanel {
  WordRow* queries;  // [words of a head]
  FloatRow* output;  // [head_dim], not yet divided by `sum`
  FloatRow max_score;
  FloatRow sum;  // of 2^(score - max_score)
};

// Prefetches a little for each step of a GEMM's inner loop.
struct StepPrefetcher {
  const float* data;
  Size floats_per_step;

  INLINE void advance() {
    prefetch_line(data, 0);
    data += floats_per_step;
  }
};

struct Chunk {
  StepPrefetcher next_keys, next_values;         // of the chunk that follows
  std::int32_t keys[CHUNK_KEYS][WORD_STRIDE];    // a word's elements are dimensions of one key
  std::int32_t values[CHUNK_KEYS][WORD_STRIDE];  // a word's elements are one dimension of consecutive keys
  FloatRow scores[CHUNK_KEYS];
  WordRow probs[CHUNK_KEYS];
};

// Calls write(row, vector, sum) for each vector of a @ b. Word k of a's row r is a[r * RowStride + k * ColumnStride].
template <class Words, Size RowStride, Size ColumnStride>
INLINE void multiply(const std::int32_t* a, Size num_rows, const WordRow* b, Size depth, StepPrefetcher& prefetcher,
                     auto write) {
  StepPrefetcher local_prefetcher = prefetcher;  // a copy stays in registers
  for_each_row_tile(num_rows, [&](Size row, auto height) INLINE_LAMBDA {
    VecF acc[height.value][2];
    zero_accumulators(acc);
    const std::int32_t* column = a + row * RowStride;
    for (Size k = 0; k < depth; ++k, column += ColumnStride) {
      local_prefetcher.advance();
      const VecI b_vectors[] = {b[k][0], b[k][1]};
      UNROLL
      for (int r = 0; r < height.value; ++r) {
        const VecI word = splat(column[r * RowStride]);
        UNROLL
        for (int v = 0; v < 2; ++v) acc[r][v] = Words::multiply_add(acc[r][v], word, b_vectors[v]);
      }
    }

    UNROLL
    for (int r = 0; r < height.value; ++r) {
      UNROLL
      for (int v = 0; v < 2; ++v) write(row + r, v, acc[r][v]);
    }
  });
  prefetcher = local_prefetcher;
}

template <class Words>
struct Attention {
  static constexpr Size ELEMENTS = Words::ELEMENTS;

  const Tensor &q, &k, &v, &out;
  const float scale;  // times log2(e), so that the exponential is a power of 2
  const Size head_dim = q.width;
  const Size head_words = head_dim / ELEMENTS;

  // Writes `count` words. Word i holds element i of each row, where row e starts at `rows + e * row_stride`.
  static INLINE void pack_words(const float* rows, Size row_stride, Size count, std::int32_t* words) {
    for (Size start = 0; start < count; start += LANES) {
      const Size i = max(0, min(start, count - LANES));  // the last vector overlaps the one before
      VecF elements[ELEMENTS];
      UNROLL
      for (Size e = 0; e < ELEMENTS; ++e) elements[e] = load_partial(rows + e * row_stride + i, count - i);
      store(words + i, Words::pack(elements));
    }
  }

  // Lanes past the last query repeat it.
  void start_panel(QueryPanel& panel, Size head, Range queries) const {
    for (Size lane = 0; lane < PANEL_WIDTH; ++lane) {
      std::int32_t words[WORD_STRIDE];
      pack_words(at(q, min(queries.begin + lane, queries.end - 1), head), head_words, head_words, words);
      auto* column = reinterpret_cast<std::int32_t*>(panel.queries) + lane;
      for (Size i = 0; i < head_words; ++i) column[i * PANEL_WIDTH] = words[i];
    }
    zero_floats(reinterpret_cast<float*>(panel.output), head_dim * PANEL_WIDTH);
    for (VecF& max_score : panel.max_score) max_score = splat(-__FLT_MAX__);
    for (VecF& sum : panel.sum) sum = VecF{};
  }

  // If the last word of the values lacks a key, it repeats the one before, and gets a probability of 0.
  void pack_chunk(Chunk& chunk, Size head, Range keys) const {
    for (Size key = keys.begin; key < keys.end; ++key) {
      pack_words(at(k, key, head), head_words, head_words, chunk.keys[key - keys.begin]);
    }
    for (Size key = keys.begin; key < keys.end; key += ELEMENTS) {
      const Size stride = key + 1 < keys.end ? v.token_stride : 0;
      pack_words(at(v, key, head), stride, head_dim, chunk.values[(key - keys.begin) / ELEMENTS]);
    }
  }

  // Turns the scores into probabilities, and updates the panel's maximum and sum. Writes what its output is then due.
  INLINE void softmax(Chunk& chunk, Size num_words, const FloatRow& new_max, QueryPanel& panel,
                      FloatRow& correction) const {
    FloatRow sums = {};
    for (Size word = 0; word < num_words; ++word) {
      VecF probs[2 * ELEMENTS];
      UNROLL
      for (Size i = 0; i < 2 * ELEMENTS; ++i) {
        probs[i] = chunk.scores[word * ELEMENTS + i % ELEMENTS][i / ELEMENTS] - new_max[i / ELEMENTS];
      }
      exp2_in_place(probs);
      UNROLL
      for (Size i = 0; i < 2 * ELEMENTS; ++i) sums[i / ELEMENTS] += probs[i];
      UNROLL
      for (int vector = 0; vector < 2; ++vector) chunk.probs[word][vector] = Words::pack(probs + vector * ELEMENTS);
    }

    for (int vector = 0; vector < 2; ++vector) correction[vector] = panel.max_score[vector] - new_max[vector];
    exp2_in_place(correction);
    for (int vector = 0; vector < 2; ++vector) {
      panel.sum[vector] = fma(panel.sum[vector], correction[vector], sums[vector]);
      panel.max_score[vector] = new_max[vector];
    }
  }

  NOINLINE void attend(Chunk& chunk, Size num_keys, QueryPanel& panel) const {
    FloatRow new_max = {panel.max_score[0], panel.max_score[1]};
    const auto write_score = [&, scale = scale](Size key, int vector, VecF product) INLINE_LAMBDA {
      const VecF score = product * scale;
      chunk.scores[key][vector] = score;
      new_max[vector] = max(new_max[vector], score);
    };
    multiply<Words, WORD_STRIDE, 1>(chunk.keys[0], num_keys, panel.queries, head_words, chunk.next_keys, write_score);
    if (num_keys % ELEMENTS) {
      for (VecF& score : chunk.scores[num_keys]) score = splat(-INF);
    }

    const Size num_words = ceil_div(num_keys, ELEMENTS);
    FloatRow correction;
    softmax(chunk, num_words, new_max, panel, correction);

    const auto add_output = [&, output = panel.output](Size dimension, int vector, VecF product) INLINE_LAMBDA {
      output[dimension][vector] = fma(output[dimension][vector], correction[vector], product);
    };
    multiply<Words, 1, WORD_STRIDE>(chunk.values[0], head_dim, chunk.probs, num_words, chunk.next_values, add_output);
  }

  void write_outputs(QueryPanel& panel, Size head, Range queries) const {
    for (Size d = 0; d < head_dim; ++d) {
      for (int vector = 0; vector < 2; ++vector) panel.output[d][vector] /= panel.sum[vector];
    }
    for (Size query = queries.begin; query < queries.end; ++query) {
      const float* column = reinterpret_cast<const float*>(panel.output) + (query - queries.begin);
      float* to = at(out, query, head);
      for (Size d = 0; d < head_dim; ++d) to[d] = column[d * PANEL_WIDTH];
    }
  }

  void run_task(Worker& worker, Size head, Range queries, Size num_keys) const {
    const Size num_panels = ceil_div(queries.end - queries.begin, PANEL_WIDTH);
    QueryPanel panels[TASK_QUERIES / PANEL_WIDTH];
    Chunk* chunk = nullptr;
    const auto allocate = [&](BumpAllocator allocator) {
      chunk = allocator.allocate<Chunk>(1);
      for (QueryPanel& panel : panels) {
        panel.queries = allocator.allocate<WordRow>(head_words);
        panel.output = allocator.allocate<FloatRow>(head_dim);
      }
      return allocator.num_bytes;
    };
    allocate({.buffer = worker.thread_scratch(allocate({}))});

    const auto queries_of = [&](Size panel) {
      const Size first = queries.begin + panel * PANEL_WIDTH;
      return Range{first, min(first + PANEL_WIDTH, queries.end)};
    };
    for (Size p = 0; p < num_panels; ++p) start_panel(panels[p], head, queries_of(p));

    const Size floats_per_step = ceil_div(TILE_ROWS * ELEMENTS, num_panels);
    for (Size key = 0; key < num_keys; key += CHUNK_KEYS) {
      const Size count = min(CHUNK_KEYS, num_keys - key);
      pack_chunk(*chunk, head, {key, key + count});
      chunk->next_keys = {at(k, key + count, head), floats_per_step};
      chunk->next_values = {at(v, key + count, head), floats_per_step};
      for (Size p = 0; p < num_panels; ++p) attend(*chunk, count, panels[p]);
    }
    for (Size p = 0; p < num_panels; ++p) write_outputs(panels[p], head, queries_of(p));
  }

  void run(Worker& worker, Size num_queries, Size num_keys) const {
    const Size tasks_per_head = ceil_div(num_queries, TASK_QUERIES);
    parallel_for_dynamic(worker, q.num_heads * tasks_per_head, [&](Size task) {
      const Size first = task % tasks_per_head * TASK_QUERIES;
      run_task(worker, task / tasks_per_head, {first, min(first + TASK_QUERIES, num_queries)}, num_keys);
    });
  }
};

}  // namespace vision
}  // namespace

// `format` is the model's. A head of an odd size does not fill whole words, so it stays in float32.
void vision_attention(Worker& worker, const Tensor& q, const Tensor& k, const Tensor& v, Size num_queries,
                      Size num_keys, float scale, Format format, const Tensor& out) {
  constexpr float LOG2_E = 1.44269504f;
  const auto run = [&]<class Words>(Words) {
    const vision::Attention<Words> attention{.q = q, .k = k, .v = v, .out = out, .scale = scale * LOG2_E};
    attention.run(worker, num_queries, num_keys);
  };
  if (format == Format::BFLOAT16 && q.width % 2 == 0) {
    run(vision::BFloat16Words{});
  } else {
    run(vision::Float32Words{});
  }
}

}  // namespace longstride::ISA
