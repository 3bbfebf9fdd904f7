// The sampler: penalties, temperature, top-k, top-p and min-p, then a Gumbel-max draw and the log-probabilities.
//
// Top-k and min-p are thresholds on the score. Top-p (Holtzman et al., "The Curious Case of Neural Text Degeneration",
// 2019) is by rejection, so only processed log-probabilities need the edge of the nucleus. A task is one output.
#include "kernels/common/kernel.h"
#include "kernels/sampling/gumbel.h"

namespace longstride::ISA {
namespace {

// One slot's sampling record.
struct SamplingParams {
  float temperature, top_p, min_p;
  float repetition_penalty, presence_penalty, frequency_penalty;
  std::int32_t top_k, logprobs, penalty_window, forced_length, processed_logprobs;
  std::uint32_t seed_low, seed_high;

  static SamplingParams read(const SamplingRecords& records, Size slot) {
    const Size i = slot * records.stride;
    return {.temperature = records.temperature[i],
            .top_p = records.top_p[i],
            .min_p = records.min_p[i],
            .repetition_penalty = records.repetition_penalty[i],
            .presence_penalty = records.presence_penalty[i],
            .frequency_penalty = records.frequency_penalty[i],
            .top_k = records.top_k[i],
            .logprobs = records.logprobs[i],
            .penalty_window = records.penalty_window[i],
            .forced_length = records.forced_length[i],
            .processed_logprobs = records.processed_logprobs[i],
            .seed_low = records.seed_low[i],
            .seed_high = records.seed_high[i]};
  }

  bool has_penalties() const { return repetition_penalty != 1 || presence_penalty != 0 || frequency_penalty != 0; }
};

// A request's tokens before the one that is being sampled.
struct TokenHistory {
  const std::int32_t* tokens;
  Size prompt_length, length;
};

// `counts` is scratch with a number for each column. Only those of tokens in the history are touched.
void apply_penalties(float* scores, TokenMap token_map, const SamplingParams& params, TokenHistory history,
                     std::int32_t* counts) {
  constexpr std::int32_t ALREADY_PENALIZED = -1;
  const bool has_window = params.penalty_window > 0;
  const Size repetition_start = has_window ? max(history.length - params.penalty_window, 0) : 0;
  const Size frequency_start = has_window ? repetition_start : history.prompt_length;
  const auto for_each_token = [&](auto body) {
    for (Size position = repetition_start; position < history.length; ++position) {
      const Size column = token_map.column_of(history.tokens[position]);
      if (column >= 0) body(position, column);
    }
  };

  for_each_token([&](Size, Size column) { counts[column] = 0; });
  for_each_token([&](Size position, Size column) { counts[column] += position >= frequency_start ? 1 : 0; });
  for_each_token([&](Size, Size column) {
    const std::int32_t count = counts[column];
    if (count == ALREADY_PENALIZED) return;
    float& score = scores[column];
    score = score > 0 ? score / params.repetition_penalty : score * params.repetition_penalty;
    if (count > 0) score -= params.frequency_penalty * count + params.presence_penalty;
    counts[column] = ALREADY_PENALIZED;
  });
}

// Returns the next float that compares as larger. Subnormal numbers compare as 0 here.
float next_larger(float x) { return __builtin_fabsf(x) < __FLT_MIN__ ? __FLT_MIN__ : __builtin_nextafterf(x, INF); }

// What the filters keep: the scores that reach `threshold`, and whose betters hold less than `nucleus_mass`.
struct Filter {
  float threshold;
  double nucleus_mass;  // only with top-p
};

Filter find_filter(Scores scores, float max_score, const SamplingParams& params, float* scratch) {
  const bool has_top_k = params.top_k > 0 && params.top_k < scores.size;
  float threshold = has_top_k ? scores.kth_largest(params.top_k, scratch) : -INF;
  const double nucleus_mass = params.top_p < 1 ? params.top_p * scores.sum_exp(threshold, max_score) : 0;
  if (params.min_p > 0) threshold = __builtin_fmaxf(threshold, max_score + __builtin_logf(params.min_p));
  return {threshold, nucleus_mass};
}

// Returns a threshold that exactly the scores reach from which `sample_top_k_top_p` draws.
float lowest_kept_score(Scores scores, const SamplingParams& params, float* scratch) {
  const float max_score = scores.data[scores.argmax()];
  if (params.temperature == 0 || !__builtin_isfinite(max_score)) return -INF;

  const Filter filter = find_filter(scores, max_score, params, scratch);
  if (params.top_p >= 1) return filter.threshold;
  const float edge = Scores::bisect(
      [&](float score) { return score <= max_score && scores.sum_exp(score, max_score) >= filter.nucleus_mass; });
  return __builtin_fmaxf(filter.threshold, edge);
}

// Draws a column from scores that are already penalized and divided by the temperature.
Size sample_top_k_top_p(Scores scores, TokenMap token_map, const SamplingParams& params, Size position,
                        float* scratch) {
  const Size argmax = scores.argmax();
  const float max_score = scores.data[argmax];
  if (params.temperature == 0 || !__builtin_isfinite(max_score)) return argmax;

  auto [threshold, nucleus_mass] = find_filter(scores, max_score, params, scratch);

  // If the winner lies outside the nucleus, so does every lower score. The rest then draw again, with the same noise.
  const UniformNoise noise(params.seed_low, params.seed_high, position);
  for (;;) {
    const Size winner = gumbel_argmax(scores, token_map, threshold, argmax, noise);
    if (params.top_p >= 1 || scores.data[winner] == max_score) return winner;
    threshold = next_larger(scores.data[winner]);
    const double mass_above_winner = scores.sum_exp(threshold, max_score);
    if (mass_above_winner < nucleus_mass) return winner;
  }
}

// Applies the penalties and the temperature. The logits stay as they are, and any changed scores go to `adjusted`.
Scores compute_scores(Scores logits, TokenMap token_map, const SamplingParams& params, TokenHistory history,
                      float* adjusted, float* scratch) {
  const Size size = logits.size;
  Scores scores = logits;
  if (params.has_penalties()) {
    copy_floats(adjusted, logits.data, size);
    apply_penalties(adjusted, token_map, params, history, reinterpret_cast<std::int32_t*>(scratch));
    scores.data = adjusted;
  }
  if (params.temperature != 0 && params.temperature != 1) {
    for (Size i = 0; i < size; i += LANES)
      store_partial(adjusted + i, size - i, scores.load_vector(i) / params.temperature);
    scores.data = adjusted;
  }
  return scores;
}

// A token is masked with -inf, so that counts only in the sampled token.
bool has_non_finite_logits(Scores logits, Size sampled_column) {
  VecI nan_or_inf{};
  for (Size i = 0; i < logits.size; i += LANES) nan_or_inf |= ~(logits.load_vector(i) < INF);
  return any(nan_or_inf) || logits.data[sampled_column] == -INF;
}

// Writes the columns of the `count` largest logits, the largest first, by an insertion sort.
void find_top_columns(Scores logits, Size count, std::int32_t* top) {
  Size num_found = 0;
  float threshold = -INF;
  logits.for_each_above(threshold, [&](Size column) {
    if (num_found < count) ++num_found;
    Size i = num_found - 1;
    for (; i > 0 && logits.data[column] > logits.data[top[i - 1]]; --i) top[i] = top[i - 1];
    top[i] = column;
    if (num_found == count) threshold = logits.data[top[count - 1]];
  });

  // Masked tokens fill any places that are left.
  for (Size column = 0; num_found < count; ++column) {
    if (!(logits.data[column] > -INF)) top[num_found++] = column;
  }
}

// Normalizes over the logits that reach `threshold`. `record` is the offset of the output's record.
void write_logprobs(Scores logits, float threshold, TokenMap token_map, Size sampled_column, Size num_top,
                    const SampleRecords& samples, Size record) {
  const float max_logit = logits.data[logits.argmax()];
  const float log_sum = __builtin_log(logits.sum_exp(threshold, max_logit));
  const auto logprob_of = [&](Size column) {
    return logits.data[column] < threshold ? -INF : logits.data[column] - max_logit - log_sum;
  };
  samples.logprob[record] = logprob_of(sampled_column);
  if (num_top == 0) return;

  std::int32_t* top = samples.top_tokens + record;
  find_top_columns(logits, num_top, top);
  for (Size i = 0; i < num_top; ++i) {
    samples.top_logprobs[record + i] = logprob_of(top[i]);
    top[i] = token_map.token_of(top[i]);
  }
}

}  // namespace

void sample(Worker& worker, const Tensor& all_logits, const std::int32_t* token_ids, const SamplingRecords& records,
            const Layout& layout, const SampleRecords& samples) {
  const TokenMap token_map{token_ids, all_logits.width};
  parallel_for_dynamic(worker, *layout.num_outputs, [&](Size output) {
    const Size token = layout.logits_indices[output];
    const Size row = layout.token_row[token];
    const Size slot = layout.rows.slot[row];
    const Size next_position = layout.positions[token] + 1;
    const Size prompt_length = layout.rows.prompt_length[row];
    const SamplingParams params = SamplingParams::read(records, slot);
    const Scores logits{at(all_logits, output), all_logits.width};
    std::int32_t* tokens = slot_tokens(layout.sequences, slot);

    auto* adjusted = static_cast<float*>(worker.thread_scratch(2 * logits.size * sizeof(float)));
    float* scratch = adjusted + logits.size;
    const TokenHistory history{.tokens = tokens, .prompt_length = prompt_length, .length = next_position};
    const bool in_prompt = next_position < prompt_length;
    const Scores scores = in_prompt ? logits : compute_scores(logits, token_map, params, history, adjusted, scratch);

    Size column;
    if (in_prompt || next_position < min(params.forced_length, layout.sequences.max_model_len)) {
      column = token_map.column_of(tokens[next_position]);
      if (column < 0) return worker.fail("a token id is outside the vocabulary");
    } else {
      column = sample_top_k_top_p(scores, token_map, params, next_position, scratch);
      // A masked token wins only if every allowed token's score has overflowed to -inf.
      if (logits.data[column] == -INF) column = logits.argmax();
      const bool ends_row = next_position == end_position(layout, row);
      if (ends_row && next_position < layout.sequences.max_model_len)
        tokens[next_position] = token_map.token_of(column);
    }

    const Size record = output * samples.stride;
    samples.token[record] = token_map.token_of(column);
    samples.non_finite[record] = has_non_finite_logits(logits, column);
    if (params.logprobs >= 0) {
      const Size num_top = min(params.logprobs, min(logits.size, samples.max_top_logprobs));
      const bool is_processed = params.processed_logprobs && !in_prompt;
      const float threshold = is_processed ? lowest_kept_score(scores, params, scratch) : -INF;
      write_logprobs(is_processed ? scores : logits, threshold, token_map, column, num_top, samples, record);
    }
  });
}

}  // namespace longstride::ISA
