// Top-k routing: chooses each token's experts from its router logits, and sorts the tokens by expert.
#pragma once

#include "kernels/gemm/gemm.h"

namespace longstride::ISA {

struct SelectedExpert {
  std::int32_t expert;  // its number in the weights; if another rank holds it, the complement of that in the layer
  float weight;

  bool is_held() const { return expert >= 0; }
  std::int32_t number_in_layer(const Router& router) const {
    return is_held() ? expert + std::int32_t(router.first_expert) : ~expert;
  }
};

// Up to BLOCK_M consecutive sorted tokens of one expert, which make one GEMM.
struct ExpertBatch {
  Size expert;
  Size first_row;  // in the sorted tokens
  Size num_rows;
};

struct ExpertBatches {
  ExpertBatch* data;
  Size count;

  const ExpertBatch* begin() const { return data; }
  const ExpertBatch* end() const { return data + count; }
};

// One step of an insertion sort that keeps the best `top_k`, with their scores in `weight`. Experts must come in rising
// order from 0, so a tie goes to the lowest.
INLINE void insert_top_k(Size expert, float score, Size top_k, SelectedExpert* selected) {
  if (expert >= top_k && !(score > selected[top_k - 1].weight)) return;
  Size i = min(expert, top_k - 1);
  for (; i > 0 && score > selected[i - 1].weight; --i) selected[i] = selected[i - 1];
  selected[i] = {std::int32_t(expert), score};
}

inline void topk_softmax(const float* logits, const MoEWeights& moe, SelectedExpert* selected) {
  const Size num_experts = moe.router.num_experts;
  const Size top_k = moe.router.top_k;
  for (Size expert = 0; expert < num_experts; ++expert) insert_top_k(expert, logits[expert], top_k, selected);

  const float max_logit = selected[0].weight;
  float denominator = 0;
  for (Size i = 0; i < top_k; ++i) {
    selected[i].weight = exp(splat(selected[i].weight - max_logit))[0];
    denominator += selected[i].weight;
  }
  if (!moe.router.renormalize) {
    VecF sums{};
    for (Size i = 0; i < num_experts; i += LANES)
      sums += exp(load_partial(logits + i, num_experts - i, -INF) - max_logit);
    denominator = reduce_sum(sums);
  }
  for (Size i = 0; i < top_k; ++i) selected[i].weight /= denominator;
}

// Chooses by token id. Returns false if the id or the table is out of bounds, and then expert 0 stands in.
INLINE bool select_by_hash(Size token_id, const MoEWeights& moe, SelectedExpert* selected) {
  const bool id_is_valid = token_id >= 0 && token_id < moe.router.hash_table.num_rows;
  bool valid = true;
  for (Size i = 0; i < moe.router.top_k; ++i) {
    const std::int32_t expert = id_is_valid ? at(moe.router.hash_table, token_id)[i] : -1;
    valid &= expert >= 0 && expert < moe.router.num_experts;
    selected[i].expert = valid ? expert : 0;
  }
  return valid;
}

INLINE VecF score(Scoring scoring, VecF logits) {
  return scoring == Scoring::SIGMOID ? sigmoid(logits) : sqrt(softplus(logits));
}

// Routing in which an expert's score depends on its own logit alone. Returns false as `select_by_hash` does.
inline bool topk_elementwise(const float* logits, Size token_id, const MoEWeights& moe, SelectedExpert* selected) {
  const Size num_experts = moe.router.num_experts;
  const Size top_k = moe.router.top_k;
  bool valid = true;
  if (moe.router.hash_table.data) {
    valid = select_by_hash(token_id, moe, selected);
  } else {
    for (Size first = 0; first < num_experts; first += LANES) {
      const Size remaining = num_experts - first;
      VecF scores = score(moe.router.scoring, load_partial(logits + first, remaining));
      if (moe.router.correction_bias) scores += load_partial(moe.router.correction_bias + first, remaining);
      for (Size i = 0; i < min(LANES, remaining); ++i) insert_top_k(first + i, scores[i], top_k, selected);
    }
  }

  float denominator = 0;
  for (Size i = 0; i < top_k; ++i) {
    selected[i].weight = score(moe.router.scoring, splat(logits[selected[i].expert]))[0];
    denominator += selected[i].weight;
  }
  if (moe.router.renormalize) {
    for (Size i = 0; i < top_k; ++i) selected[i].weight /= denominator + 1e-20f;
  }
  return valid;
}

// Writes a token's `top_k` experts, numbered as the weights hold them, and then any shared expert, which is numbered
// after those. One logit more than the layer has routed experts is the shared expert's gate. Returns false if the hash
// table lookup was out of bounds, and even then the experts are valid.
inline bool select_experts(const float* logits, Size num_logits, Size token_id, const MoEWeights& moe,
                           SelectedExpert* selected) {
  const Size num_experts = moe.router.num_experts;
  if (moe.shared_gate_up.data) {
    const float weight = num_logits > num_experts ? sigmoid(splat(logits[num_experts]))[0] : 1;
    selected[moe.router.top_k] = {std::int32_t(moe.gate_up.num_experts), weight};
  }

  bool valid = true;
  if (moe.router.scoring == Scoring::SOFTMAX) {
    topk_softmax(logits, moe, selected);
  } else {
    valid = topk_elementwise(logits, token_id, moe, selected);
  }
  if (moe.router.expert_scales) {
    for (Size i = 0; i < moe.router.top_k; ++i) selected[i].weight *= moe.router.expert_scales[selected[i].expert];
  }

  for (Size i = 0; i < moe.router.top_k; ++i) {
    const Size index = selected[i].expert - moe.router.first_expert;
    const bool is_held = index >= 0 && index < moe.gate_up.num_experts;
    selected[i].expert = is_held ? std::int32_t(index) : ~selected[i].expert;
  }
  return valid;
}

// Sorts the tokens by expert into `sorted_tokens`, with a counting sort, and cuts those into `batches`.
// `expert_offsets` is scratch for `num_experts` numbers. Returns the number of sorted tokens.
inline Size sort_by_expert(const SelectedExpert* selected, Size num_tokens, Size experts_per_token, Size num_experts,
                           Size* expert_offsets, RoutedToken* sorted_tokens, ExpertBatches& batches) {
  __builtin_memset(expert_offsets, 0, num_experts * sizeof(Size));
  for (Size i = 0; i < num_tokens * experts_per_token; ++i) {
    if (selected[i].is_held()) ++expert_offsets[selected[i].expert];
  }

  batches.count = 0;
  Size first_row = 0;
  for (Size expert = 0; expert < num_experts; ++expert) {
    Size remaining = expert_offsets[expert];
    expert_offsets[expert] = first_row;
    while (remaining > 0) {
      // The last two batches are about equal, so that neither has only a few rows.
      const Size num_rows = remaining <= BLOCK_M ? remaining : min(BLOCK_M, round_up(remaining / 2, 8));
      batches.data[batches.count++] = {expert, first_row, num_rows};
      first_row += num_rows;
      remaining -= num_rows;
    }
  }

  for (Size token = 0; token < num_tokens; ++token) {
    for (Size i = token * experts_per_token; i < (token + 1) * experts_per_token; ++i) {
      if (!selected[i].is_held()) continue;
      const Size row = expert_offsets[selected[i].expert]++;
      sorted_tokens[row] = {std::int32_t(token), selected[i].weight};
    }
  }
  return first_row;
}

}  // namespace longstride::ISA
