// The sampler. Every stage is a vector scan that looks closely at few tokens, and nothing is sorted.
#include "kernels/kernels.h"

namespace longstride::ISA {
namespace {

// Which token each column of the logits is.
struct Columns {
  const std::int32_t* ids;  // rising; null: every token has its own
  Size size;

  Size token(Size column) const { return ids ? ids[column] : column; }
  U tokens(Size first) const {
    if (!ids) return U(lane_numbers()) + std::uint32_t(first);
    return U(load_some(reinterpret_cast<const float*>(ids) + first, size - first));
  }

  // -1 if it has none.
  Size of(Size token) const {
    if (!ids) return token >= 0 && token < size ? token : -1;
    Size low = 0;
    for (Size count = size; count > 1; count -= count / 2) low += ids[low + count / 2] <= token ? count / 2 : 0;
    return ids[low] == token ? low : -1;
  }
};

struct Scores {
  const float* data;
  Size size;

  F vector(Size i) const { return load_some(data + i, size - i, -INF); }

  // Calls `visit` with each id, in order, whose score is above `bar`, which `visit` may raise.
  void for_above(const float& bar, auto visit) const {
    for (Size i = 0; i < size; i += LANES) {
      if (!any(vector(i) > bar)) continue;
      for (Size id = i; id < min(i + LANES, size); ++id) {
        if (data[id] > bar) visit(id);
      }
    }
  }

  Size best() const {
    Size winner = 0;
    float bar = -INF;
    for_above(bar, [&](Size id) { bar = data[winner = id]; });
    return winner;
  }

  // The sum of exp(score - peak) over scores no lower than `floor`.
  double mass(float floor, float peak) const {
    constexpr Size RUN = 1024;  // summed in float32
    double total = 0;
    for (Size start = 0; start < size; start += RUN) {
      F sums{};
      for (Size i = start; i < min(start + RUN, size); i += LANES) {
        const F v = vector(i);
        if (any(v >= floor)) sums += v >= floor ? exp(v - peak) : F{};
      }
      total += sum_of(sums);
    }
    return total;
  }

  // The k-th best, by bisection over the bits of a float.
  float kth_by_counting(Size k) const {
    const auto to_score = [](std::uint32_t rank) {
      return __builtin_bit_cast(float, rank >> 31 ? rank << 1 >> 1 : ~rank);
    };
    std::uint32_t rank = 0;
    for (std::uint32_t bit = 1u << 31; bit; bit >>= 1) {
      const float bar = to_score(rank | bit);
      I counts{};
      for (Size i = 0; i < size; i += LANES) counts -= vector(i) >= bar;
      if (sum_of(counts) >= k) rank |= bit;
    }
    return to_score(rank);
  }

  // The k-th best. Scores that may be among the best gather in `kept`, which is thinned whenever it fills.
  float kth(Size k, float* kept) const {
    float bar = -INF;
    Size count = 0;
    const auto thin = [&] {
      bar = Scores{kept, count}.kth_by_counting(k);
      Size better = 0;
      for (Size i = 0; i < count; ++i) {
        if (kept[i] > bar) kept[better++] = kept[i];
      }
      count = better;
    };
    for_above(bar, [&](Size id) {
      kept[count++] = data[id];
      if (count == 4 * k + 256) thin();
    });
    if (count >= k) thin();
    return bar;
  }
};

float just_above(float x) { return __builtin_fabsf(x) < __FLT_MIN__ ? __FLT_MIN__ : __builtin_nextafterf(x, INF); }

// Mirrors `sampling.gumbel_noise`.
struct Noise {
  std::uint32_t first, second;

  template <class T>
  static T mix(T x) {
    x = (x ^ x >> 16) * 0x85EBCA6B;
    x = (x ^ x >> 13) * 0xC2B2AE35;
    return x ^ x >> 16;
  }

  Noise(const Settings& settings, std::uint32_t position)
      : first(mix(mix(mix(position + 0x9E3779B9) ^ settings.seed_low) + settings.seed_high)),
        second(mix(mix(first ^ settings.seed_high) + position) ^ settings.seed_low) {}

  F uniform(U tokens) const { return (to_float(I(mix(mix(tokens + first) ^ second) >> 9)) + 0.5f) * 0x1p-23f; }
};

// The best score plus noise among scores no lower than `floor`, of which `likeliest` is one.
Size draw(Scores scores, Columns columns, float floor, Size likeliest, const Noise& noise) {
  constexpr float MAX_NOISE = 17, MIN_NOISE = -3;
  Size winner = likeliest;
  float best = scores.data[likeliest] + MIN_NOISE;
  for (Size i = 0; i < scores.size; i += LANES) {
    const F v = scores.vector(i);
    if (!any((v >= floor) & (v >= best - MAX_NOISE))) continue;
    // The noise is below -log(1 - u), which rules out most tokens without a logarithm.
    const F u = noise.uniform(columns.tokens(i));
    const I hopeful = (v >= floor) & ((v >= best) | (1.f - u < 2.f * exp(v - best)));
    if (!any(hopeful)) continue;
    for (Size lane = 0; lane < LANES; ++lane) {
      const float noisy = hopeful[lane] ? v[lane] - __builtin_logf(-__builtin_logf(u[lane])) : -INF;
      if (noisy > best) best = noisy, winner = i + lane;
    }
  }
  return winner;
}

Size choose(Scores scores, Columns columns, const Settings& settings, Size position, float* spare) {
  const Size likeliest = scores.best();
  const float peak = scores.data[likeliest];
  if (settings.temperature == 0 || !__builtin_isfinite(peak)) return likeliest;
  float floor = settings.top_k > 0 && settings.top_k < scores.size ? scores.kth(settings.top_k, spare) : -INF;
  const double nucleus = settings.top_p < 1 ? settings.top_p * scores.mass(floor, peak) : 0;
  if (settings.min_p > 0) floor = __builtin_fmaxf(floor, peak + __builtin_logf(settings.min_p));
  // The nucleus's edge is never found. If the winner lies outside it so does every lower score, and the rest draw again
  // with the same noise.
  const Noise noise(settings, position);
  for (;;) {
    const Size winner = draw(scores, columns, floor, likeliest, noise);
    if (settings.top_p >= 1 || scores.data[winner] == peak) return winner;
    floor = just_above(scores.data[winner]);
    if (scores.mass(floor, peak) < nucleus) return winner;
  }
}

void penalize(float* scores, Columns columns, const Settings& settings, const std::int32_t* tokens, Size prompt,
              Size length, std::int32_t* counts) {
  const Size first_seen = settings.penalty_window > 0 ? max(length - settings.penalty_window, 0) : 0;
  const Size first_counted = settings.penalty_window > 0 ? first_seen : prompt;
  const auto for_tokens = [&](auto visit) {
    for (Size i = first_seen; i < length; ++i) {
      if (const Size column = columns.of(tokens[i]); column >= 0) visit(i, scores[column], counts[column]);
    }
  };
  for_tokens([&](Size, float&, std::int32_t& count) { count = 0; });
  for_tokens([&](Size i, float&, std::int32_t& count) { count += i >= first_counted; });
  for_tokens([&](Size, float& score, std::int32_t& count) {
    if (count < 0) return;
    score = score > 0 ? score / settings.repetition_penalty : score * settings.repetition_penalty;
    if (count > 0) score -= settings.frequency_penalty * count + settings.presence_penalty;
    count = -1;
  });
}

// Minus infinity is how a token is masked, so it counts only in the chosen token.
bool is_non_finite(Scores logits, Size chosen) {
  I found{};
  for (Size i = 0; i < logits.size; i += LANES) found |= ~(logits.vector(i) < INF);
  return any(found) || logits.data[chosen] == -INF;
}

void report_logprobs(Scores logits, Columns columns, Size chosen, Size wanted, Sample& sample) {
  const float peak = logits.data[logits.best()], log_total = __builtin_log(logits.mass(-INF, peak));
  sample.logprob = logits.data[chosen] - peak - log_total;
  if (wanted == 0) return;
  std::int32_t* top = sample.top_tokens;
  Size count = 0;
  float bar = -INF;
  const auto insert = [&](Size id) {
    Size place = count < wanted ? count++ : count - 1;
    for (; place > 0 && logits.data[id] > logits.data[top[place - 1]]; --place) top[place] = top[place - 1];
    top[place] = id;
    if (count == wanted) bar = logits.data[top[count - 1]];
  };
  logits.for_above(bar, insert);
  for (Size id = 0; count < wanted; ++id) {
    if (!(logits.data[id] > -INF)) top[count++] = id;
  }
  for (Size i = 0; i < count; ++i) {
    sample.top_logprobs[i] = logits.data[top[i]] - peak - log_total;
    top[i] = columns.token(top[i]);
  }
}

}  // namespace

void sample(Worker& worker, const Tensor& all_logits, const std::int32_t* ids, const Settings* all_settings,
            const Layout& layout, Sample* samples) {
  for_claimed(worker, *layout.num_outputs, [&](Size output) {
    const Size token = layout.logits_indices[output], row = layout.token_row[token], slot = layout.row_slot[row];
    const Size next = layout.positions[token] + 1, prompt = layout.row_prompt_length[row], size = all_logits.size;
    const Settings& settings = all_settings[slot];
    const Scores logits{at(all_logits, output), size};
    std::int32_t* tokens = layout.sequences.tokens + slot * layout.sequences.context;
    const Columns columns{ids, size};
    Size chosen;

    if (next < prompt) {
      chosen = columns.of(tokens[next]);
      if (chosen < 0) return worker.fail("a token id is outside the vocabulary");
    } else {
      const bool penalized =
          settings.repetition_penalty != 1 || settings.presence_penalty != 0 || settings.frequency_penalty != 0;
      const bool scaled = settings.temperature != 0 && settings.temperature != 1;
      float *copy = static_cast<float*>(worker.scratch(2 * size * sizeof(float))), *spare = copy + size;
      Scores scores = logits;
      if (penalized) {
        __builtin_memcpy(copy, logits.data, size * sizeof(float));
        penalize(copy, columns, settings, tokens, prompt, next, reinterpret_cast<std::int32_t*>(spare));
        scores.data = copy;
      }
      if (scaled) {
        for (Size i = 0; i < size; i += LANES) store_some(copy + i, size - i, scores.vector(i) / settings.temperature);
        scores.data = copy;
      }
      chosen = choose(scores, columns, settings, next, spare);
      if (logits.data[chosen] == -INF) chosen = logits.best();  // every allowed score has overflowed
      const bool last = next == layout.row_position[row] + layout.row_length[row];
      if (last && next < layout.sequences.context) tokens[next] = columns.token(chosen);
    }
    samples[output].token = columns.token(chosen);
    samples[output].non_finite = is_non_finite(logits, chosen);
    const Size wanted = min(settings.logprobs, min(size, MAX_TOP_LOGPROBS));
    if (wanted >= 0) report_logprobs(logits, columns, chosen, wanted, samples[output]);
  });
}

}  // namespace longstride::ISA
