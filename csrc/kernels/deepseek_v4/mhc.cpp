// Hyper-connections (Xie et al., "mHC: Manifold-Constrained Hyper-Connections", 2025), which widen the residual to S
// parallel *streams*. A token has S pre gates, which sum its streams into a layer's input; S post gates, which spread
// the layer's output over them; and an S by S comb matrix, which mixes them.
//
// `mhc_pre` first projects the streams onto the gates' weights. After a barrier, threads compute the gates and sum the
// streams, by columns. A tensor of streams is [tokens, S, width].
#include "kernels/common/kernel.h"
#include "kernels/common/microkernel.h"

namespace longstride::ISA {
namespace {

constexpr Size MAX_GATES = MAX_MHC_STREAMS * (MAX_MHC_STREAMS + 2);

// The register tile of the projection.
constexpr int TILE_GATES = 4;
constexpr int TILE_TOKENS = TILE_ROWS / 3;

// The dot products of one stream of one token with each gate's weights, and with itself.
struct alignas(CACHE_LINE) StreamProjection {
  float gates[MAX_GATES];
  float sum_of_squares;
};

void sum_streams(const Tensor& streams, Size token, const float* pre_gates, Range columns, float* out) {
  dispatch_constant<MAX_MHC_STREAMS>(streams.num_heads, [&](auto num_streams) {
    for (Size c = columns.begin; c < columns.end; c += LANES) {
      VecF sum{};
      UNROLL
      for (int s = 0; s < num_streams.value; ++s) sum = fma(load(at(streams, token, s) + c), splat(pre_gates[s]), sum);
      store(out + c, sum);
    }
  });
}

// Each dot product has one vector of sums, so its bits do not depend on its tile.
template <int Tokens>
void project_tile(const float* x, Size token_stride, const float* const (&weights)[TILE_GATES], Size width,
                  float (&out)[TILE_TOKENS][TILE_GATES]) {
  constexpr Size PREFETCH_DISTANCE = 8 * FLOATS_PER_CACHE_LINE;
  VecF acc[Tokens][TILE_GATES] = {};
  for (Size c = 0; c < width; c += LANES) {
    VecF inputs[Tokens];
    UNROLL
    for (int t = 0; t < Tokens; ++t) inputs[t] = load(x + t * token_stride + c);
    UNROLL
    for (int g = 0; g < TILE_GATES; ++g) {
      __builtin_prefetch(weights[g] + c + PREFETCH_DISTANCE);
      const VecF weight = load(weights[g] + c);
      UNROLL
      for (int t = 0; t < Tokens; ++t) acc[t][g] = fma(inputs[t], weight, acc[t][g]);
    }
  }
  UNROLL
  for (int t = 0; t < Tokens; ++t) {
    UNROLL
    for (int g = 0; g < TILE_GATES; ++g) out[t][g] = reduce_sum(acc[t][g]);
  }
}

// Writes `projections`, which are [token][stream]. A task is one tile of one stream. A stream's tasks come together, so
// that its weights stay cached.
INLINE void project_streams(Worker& worker, const Tensor& streams, const float* weight, Size num_tokens, Size num_gates,
                            StreamProjection* projections) {
  const Size num_streams = streams.num_heads;
  const Size width = streams.width;
  const Size num_token_tiles = ceil_div(num_tokens, TILE_TOKENS);
  const Size num_gate_tiles = ceil_div(num_gates, TILE_GATES);

  parallel_for(worker, num_streams * num_token_tiles * num_gate_tiles, [&](Size task) {
    const Size first_gate = task % num_gate_tiles * TILE_GATES;
    const Size first_token = task / num_gate_tiles % num_token_tiles * TILE_TOKENS;
    const Size stream = task / num_gate_tiles / num_token_tiles;
    const Size tile_tokens = min(TILE_TOKENS, num_tokens - first_token);

    const float* weights[TILE_GATES];
    for (Size g = 0; g < TILE_GATES; ++g) {
      const Size gate = min(first_gate + g, num_gates - 1);
      weights[g] = weight + (gate * num_streams + stream) * width;
    }
    float tile[TILE_TOKENS][TILE_GATES];
    dispatch_constant<TILE_TOKENS>(tile_tokens, [&](auto height) {
      project_tile<height.value>(at(streams, first_token, stream), streams.token_stride, weights, width, tile);
    });

    for (Size t = 0; t < tile_tokens; ++t) {
      StreamProjection& projection = projections[(first_token + t) * num_streams + stream];
      const float* x = at(streams, first_token + t, stream);
      copy_floats(projection.gates + first_gate, tile[t], TILE_GATES);
      if (first_gate == 0) projection.sum_of_squares = dot(x, x, width);
    }
  });
}

// Turns a square of logits into a nearly doubly stochastic matrix, by a softmax and the Sinkhorn-Knopp iteration.
void sinkhorn(float* comb, Size size, const HyperConnection& connection) {
  const auto normalize = [&](Size line_stride, Size element_stride, float eps) {
    for (Size i = 0; i < size; ++i) {
      float* line = comb + i * line_stride;
      float sum = 0;
      for (Size j = 0; j < size; ++j) sum += line[j * element_stride];
      const float inverse = 1 / (sum + eps);
      for (Size j = 0; j < size; ++j) line[j * element_stride] *= inverse;
    }
  };
  const auto normalize_rows = [&](float eps) { normalize(size, 1, eps); };
  const auto normalize_columns = [&](float eps) { normalize(1, size, eps); };

  for (float* row = comb; row < comb + size * size; row += size) {
    const VecF logits = load_partial(row, size, -INF);
    store_partial(row, size, exp(logits - reduce_max(logits)));
  }
  normalize_rows(0);
  for (Size i = 0; i < size * size; ++i) comb[i] += connection.eps;

  normalize_columns(connection.eps);
  for (Size iteration = 1; iteration < connection.sinkhorn_iterations; ++iteration) {
    normalize_rows(connection.eps);
    normalize_columns(connection.eps);
  }
}

// Computes a token's first `num_gates` gates, which are either the pre gates or all of them.
void compute_gates(const StreamProjection* projections, const Tensor& streams, const HyperConnection& connection,
                   Size num_gates, float* gates) {
  const Size num_streams = streams.num_heads;
  float sum_of_squares = 0;
  for (Size s = 0; s < num_streams; ++s) sum_of_squares += projections[s].sum_of_squares;
  const float inv_rms = 1 / __builtin_sqrtf(sum_of_squares / (num_streams * streams.width) + connection.norm_eps);

  for (Size g = 0; g < num_gates; ++g) {
    float projection = 0;
    for (Size s = 0; s < num_streams; ++s) projection += projections[s].gates[g];
    const float logit = projection * inv_rms * connection.scales[g] + connection.biases[g];
    if (g >= 2 * num_streams) {
      gates[g] = logit;
    } else {
      const float probability = sigmoid(splat(logit))[0];
      const bool is_pre_gate = g < num_streams;
      gates[g] = is_pre_gate ? probability + connection.eps : 2 * probability;
    }
  }
  if (num_gates > num_streams) sinkhorn(gates + 2 * num_streams, num_streams, connection);
}

}  // namespace

void mhc_reduce(Worker& worker, const Tensor& streams, const Tensor& pre_gates, const RowCount& token_count,
                const Tensor& out) {
  const Size num_tokens = checked_count(worker, token_count);
  parallel_for_2d(worker, num_tokens, out.width, FLOATS_PER_CACHE_LINE, [&](Size token, Range columns) {
    sum_streams(streams, token, at(pre_gates, token), columns, at(out, token));
  });
}

void mhc_pre(Worker& worker, const Tensor& streams, const HyperConnection& connection, const Tensor& pre_gates,
             const RowCount& token_count, const Tensor& gates, const Tensor& out) {
  const Size num_tokens = checked_count(worker, token_count);
  const Size num_streams = streams.num_heads;
  const Size projection_bytes = num_tokens * num_streams * sizeof(StreamProjection);
  auto* projections = static_cast<StreamProjection*>(worker.shared_scratch(projection_bytes));
  project_streams(worker, streams, connection.weight, num_tokens, gates.width, projections);
  worker.barrier();

  parallel_for_2d(worker, num_tokens, streams.width, FLOATS_PER_CACHE_LINE, [&](Size token, Range columns) {
    // The thread with a token's first columns writes all its gates. Any other computes just the pre gates, for itself.
    const bool writes_gates = columns.begin == 0;
    float local_gates[MAX_MHC_STREAMS];
    float* token_gates = writes_gates ? at(gates, token) : local_gates;
    const Size num_gates = writes_gates ? gates.width : num_streams;
    compute_gates(projections + token * num_streams, streams, connection, num_gates, token_gates);
    sum_streams(streams, token, pre_gates.data ? at(pre_gates, token) : token_gates, columns, at(out, token));
  });
}

void mhc_post(Worker& worker, const Tensor& streams, const Tensor& layer_output, const Tensor& gates,
              const RowCount& token_count, const Tensor& out) {
  const Size num_tokens = checked_count(worker, token_count);
  dispatch_constant<MAX_MHC_STREAMS>(streams.num_heads, [&](auto num_streams) {
    constexpr int S = num_streams.value;
    parallel_for_2d(worker, num_tokens, out.width, FLOATS_PER_CACHE_LINE, [&](Size token, Range columns) {
      const float* post_gates = at(gates, token) + S;
      const float* comb = post_gates + S;
      const Tensor from = slice_from(streams, token);
      const Tensor to = slice_from(out, token);
      for (Size c = columns.begin; c < columns.end; c += LANES) {
        const VecF output = load(at(layer_output, token) + c);
        VecF x[S];
        UNROLL
        for (int i = 0; i < S; ++i) x[i] = load(at(from, 0, i) + c);
        UNROLL
        for (int j = 0; j < S; ++j) {
          VecF sum = output * post_gates[j];
          UNROLL
          for (int i = 0; i < S; ++i) sum = fma(x[i], splat(comb[i * S + j]), sum);
          store(at(to, 0, j) + c, sum);
        }
      }
    });
  });
}

}  // namespace longstride::ISA
