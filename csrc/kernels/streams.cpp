// Hyper-connections: the reading, weighing and writing of several residual streams.
#include "kernels/kernels.h"
#include "kernels/tile.h"

namespace longstride::ISA {
namespace {

constexpr Size MAX_GATES = MAX_STREAMS * (MAX_STREAMS + 2);
constexpr Size FLOATS_IN_LINE = LINE / sizeof(float);
constexpr int GATE_TILE = 4, TOKEN_TILE = TILE_ROWS / 3;

// One stream of a token times each gate's weights, and times itself.
struct alignas(LINE) StreamProducts {
  float gates[MAX_GATES], squares;
};

void sum_streams(const Tensor& streams, Size token, const float* reads, Range columns, float* out) {
  with_constant<MAX_STREAMS>(streams.heads, [&](auto count) {
    for (Size c = columns.begin; c < columns.end; c += LANES) {
      F sum{};
      UNROLL for (int s = 0; s < count.value; ++s) sum = fma(load(at(streams, token, s) + c), splat(reads[s]), sum);
      store(out + c, sum);
    }
  });
}

// Each product has one vector of sums, whatever its tile.
template <int Tokens>
void multiply_gates(const float* x, Size stride, const float* const (&weights)[GATE_TILE], Size size,
                    float (&out)[TOKEN_TILE][GATE_TILE]) {
  F sums[Tokens][GATE_TILE] = {};
  for (Size c = 0; c < size; c += LANES) {
    F inputs[Tokens];
    UNROLL for (int t = 0; t < Tokens; ++t) inputs[t] = load(x + t * stride + c);
    UNROLL for (int g = 0; g < GATE_TILE; ++g) {
      __builtin_prefetch(weights[g] + c + 8 * FLOATS_IN_LINE);
      const F weight = load(weights[g] + c);
      UNROLL for (int t = 0; t < Tokens; ++t) sums[t][g] = fma(inputs[t], weight, sums[t][g]);
    }
  }
  UNROLL for (int t = 0; t < Tokens; ++t) { UNROLL for (int g = 0; g < GATE_TILE; ++g) out[t][g] = sum_of(sums[t][g]); }
}

// Turns a square of scores into the mix.
void balance(float* mix, Size count, const StreamMixer& mixer) {
  const auto divide = [&](Size along, Size across, float eps) {
    for (Size i = 0; i < count; ++i) {
      float *line = mix + i * across, sum = 0;
      for (Size j = 0; j < count; ++j) sum += line[j * along];
      const float inverse = 1 / (sum + eps);
      for (Size j = 0; j < count; ++j) line[j * along] *= inverse;
    }
  };
  for (float* row = mix; row < mix + count * count; row += count) {
    const F scores = load_some(row, count, -INF);
    store_some(row, count, exp(scores - max_of(scores)));
  }
  divide(1, count, 0);
  for (Size i = 0; i < count * count; ++i) mix[i] += mixer.eps;
  divide(count, 1, mixer.eps);
  for (Size round = 1; round < mixer.rounds; ++round) divide(1, count, mixer.eps), divide(count, 1, mixer.eps);
}

// The first `wanted` gates of a token: those that read, or all.
void open_gates(const StreamProducts* products, const Tensor& streams, const StreamMixer& mixer, Size wanted,
                float* gates) {
  const Size count = streams.heads;
  float squares = 0;
  for (Size s = 0; s < count; ++s) squares += products[s].squares;
  const float inverse = 1 / __builtin_sqrtf(squares / (count * streams.size) + mixer.norm_eps);
  for (Size g = 0; g < wanted; ++g) {
    float sum = 0;
    for (Size s = 0; s < count; ++s) sum += products[s].gates[g];
    const float score = sum * inverse * mixer.scales[g] + mixer.biases[g], share = sigmoid(splat(score))[0];
    gates[g] = g < count ? share + mixer.eps : g < 2 * count ? 2 * share : score;
  }
  if (wanted > count) balance(gates + 2 * count, count, mixer);
}

}  // namespace

void mhc_reduce(Worker& worker, const Tensor& streams, const Tensor& reads, const Live& live, const Tensor& out) {
  for_share(worker, rows_of(worker, live), out.size, FLOATS_IN_LINE,
            [&](Size token, Range columns) { sum_streams(streams, token, at(reads, token), columns, at(out, token)); });
}

// A task is one stream of a few tokens, by a few gates. A stream's tasks come together, so that its weights stay
// cached.
void mhc_pre(Worker& worker, const Tensor& streams, const StreamMixer& mixer, const Tensor& reads, const Live& live,
             const Tensor& gates, const Tensor& out) {
  const Size tokens = rows_of(worker, live), count = streams.heads, size = streams.size;
  const Size token_tiles = ceil_div(tokens, TOKEN_TILE), gate_tiles = ceil_div(gates.size, GATE_TILE);
  auto* products = static_cast<StreamProducts*>(worker.shared(tokens * count * sizeof(StreamProducts)));
  for_share(worker, count * token_tiles * gate_tiles, [&](Size task) {
    const Size gate = task % gate_tiles * GATE_TILE, token = task / gate_tiles % token_tiles * TOKEN_TILE;
    const Size stream = task / gate_tiles / token_tiles, height = min(TOKEN_TILE, tokens - token);
    const float* weights[GATE_TILE];
    for (Size g = 0; g < GATE_TILE; ++g)
      weights[g] = mixer.weight + (min(gate + g, gates.size - 1) * count + stream) * size;
    float tile[TOKEN_TILE][GATE_TILE];
    with_constant<TOKEN_TILE>(height, [&](auto rows) {
      multiply_gates<rows.value>(at(streams, token, stream), streams.token_stride, weights, size, tile);
    });
    for (Size t = 0; t < height; ++t) {
      StreamProducts& own = products[(token + t) * count + stream];
      const float* x = at(streams, token + t, stream);
      __builtin_memcpy(own.gates + gate, tile[t], sizeof tile[t]);
      if (gate == 0) own.squares = dot(x, x, size);
    }
  });
  worker.barrier();
  for_share(worker, tokens, size, FLOATS_IN_LINE, [&](Size token, Range columns) {
    float own[MAX_STREAMS], *opened = columns.begin ? own : at(gates, token);
    open_gates(products + token * count, streams, mixer, columns.begin ? count : gates.size, opened);
    sum_streams(streams, token, reads.data ? at(reads, token) : opened, columns, at(out, token));
  });
}

void mhc_post(Worker& worker, const Tensor& streams, const Tensor& y, const Tensor& gates, const Live& live,
              const Tensor& out) {
  with_constant<MAX_STREAMS>(streams.heads, [&](auto count) {
    constexpr int COUNT = count.value;
    for_share(worker, rows_of(worker, live), out.size, FLOATS_IN_LINE, [&](Size token, Range columns) {
      const float *writes = at(gates, token) + COUNT, *mix = writes + COUNT;
      const Tensor from = from_token(streams, token), to = from_token(out, token);
      for (Size c = columns.begin; c < columns.end; c += LANES) {
        F x[COUNT];
        const F added = load(at(y, token) + c);
        UNROLL for (int i = 0; i < COUNT; ++i) x[i] = load(at(from, 0, i) + c);
        UNROLL for (int j = 0; j < COUNT; ++j) {
          F sum = added * writes[j];
          UNROLL for (int i = 0; i < COUNT; ++i) sum = fma(x[i], splat(mix[i * COUNT + j]), sum);
          store(at(to, 0, j) + c, sum);
        }
      }
    });
  });
}

void engram_gate(Worker& worker, const Tensor& streams, const Tensor& offer, const float* weight, float eps,
                 const Live& live, const Tensor& out) {
  const Size count = streams.heads, size = streams.size;
  for_share(worker, rows_of(worker, live) * count, [&](Size task) {
    const Size token = task / count, stream = task % count;
    const float *x = at(streams, token, stream), *key = at(offer, token, stream), *value = at(offer, token, count);
    F sums{};
    for (Size c = 0; c < size; c += LANES)
      sums = fma(load(x + c) * load(key + c), load(weight + stream * size + c), sums);
    const float match = sum_of(sums) * inverse_rms(x, size, eps) * inverse_rms(key, size, eps) / __builtin_sqrtf(size);
    const F root = sqrt(max(splat(1e-6f), magnitude(splat(match)))), share = sigmoid(match < 0 ? -root : root);
    fill_row(at(out, token, stream), size, [&](Size c, Size) { return fma(load(value + c), share, load(x + c)); });
  });
}

}  // namespace longstride::ISA
