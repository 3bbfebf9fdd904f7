"""An oracle for DeepSeek-V4.1 and both versions' drafters: plain float64 functions of a whole sequence, with no cache.

transformers has none of these, so they are written here from the models' definitions.
"""

import math
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import numpy as np
import sympy
import torch
import torch.nn.functional as F

from tests.deepseek import NUM_DRAFT_LAYERS, TOKEN_MAP


@dataclass
class SharedTensors:
    """What source layers leave for the layers after them."""

    compressed_kv: torch.Tensor | None = None
    compressed_k: torch.Tensor | None = None
    is_selected: torch.Tensor | None = None  # [token, entry]
    is_candidate: torch.Tensor | None = None  # [token, entry]


class DeepseekOracle:
    """It is called like a transformers model. With `is_v4`, only the drafter applies."""

    device = torch.device("cpu")

    def __init__(self, config, tensors, is_v4=False):
        self.config = SimpleNamespace(**config)
        self.is_v4 = is_v4
        self.weights = {name.removesuffix(".weight"): tensor.double() for name, tensor in tensors.items()}

    def __call__(self, input_ids, logits_to_keep):
        hidden_states, _ = self.target(input_ids[0])
        logits = self.linear("head", self.norm("norm", hidden_states))
        return SimpleNamespace(logits=logits[None, -logits_to_keep:])

    def target(self, token_ids):
        """Returns the last hidden states, and for each layer the mean of the streams that enter it."""
        config = self.config
        shared = SharedTensors()
        layer_inputs = []
        streams, pre_gates = self.embed(token_ids)
        for index in range(config.num_hidden_layers):
            if index in config.engram_layer_ids:
                streams = self.engram(index, token_ids, streams)
            layer_inputs.append(streams.mean(1))

            attention = partial(self.target_attention, index, shared)
            top_k = config.num_experts_per_tok
            streams, pre_gates = self.decoder_layer(f"layers.{index}", streams, pre_gates, attention, top_k)
        return reduce_streams(streams, pre_gates), layer_inputs

    def drafts(self, target_states, previous_ids):
        """Returns the logits and the confidence's log-odds at each place of the block that follows `target_states`."""
        config = self.config
        last_layer = f"mtp.{NUM_DRAFT_LAYERS - 1}"
        context = self.norm("mtp.0.main_norm", self.linear("mtp.0.main_proj", target_states.double()))
        context = context[-config.sliding_window :]
        block_start = len(target_states)
        positions = torch.arange(block_start - len(context), block_start + len(previous_ids))

        block_ids = torch.full((len(previous_ids),), config.dspark_noise_token_id)
        block_ids[0] = previous_ids[0]
        streams, pre_gates = self.embed(block_ids)
        top_k = getattr(config, "dspark_num_experts_per_tok", config.num_experts_per_tok)
        for index in range(NUM_DRAFT_LAYERS):
            attention = partial(self.draft_attention, f"mtp.{index}.attn", context, positions)
            streams, pre_gates = self.decoder_layer(f"mtp.{index}", streams, pre_gates, attention, top_k)
        if self.is_v4:
            [pre_logits] = self.gate_logits(f"{last_layer}.hc_head", streams, [config.hc_mult])
            pre_gates = pre_logits.sigmoid() + config.hc_eps
        hidden_states = reduce_streams(streams, pre_gates)

        markov_embed, markov_head = ("markov_w1", "markov_w2") if self.is_v4 else ("embed", "head")
        previous = self.weights[f"{last_layer}.markov_head.{markov_embed}"][previous_ids]
        logits = self.linear("head", self.norm(f"{last_layer}.norm", hidden_states))
        logits += self.linear(f"{last_layer}.markov_head.{markov_head}", previous)
        confidence = self.linear(f"{last_layer}.confidence_head.proj", torch.cat([hidden_states, previous], 1))
        return logits, confidence[:, 0]

    # Hyper-connections

    def embed(self, token_ids):
        """Returns the first streams, and pre gates that read only the first of them."""
        num_streams = self.config.hc_mult
        streams = self.weights["embed"][token_ids, None].repeat(1, num_streams, 1)
        return streams, F.one_hot(torch.zeros_like(token_ids), num_streams).double()

    def decoder_layer(self, prefix, streams, previous_pre_gates, attention, top_k):
        moe = partial(self.moe, f"{prefix}.ffn", top_k)
        for name, sublayer in (("attn", attention), ("ffn", moe)):
            pre_gates, post_gates, comb = self.gates(f"{prefix}.hc_{name}", streams)
            x = reduce_streams(streams, pre_gates if self.is_v4 else previous_pre_gates)
            output = sublayer(self.norm(f"{prefix}.{name}_norm", x))
            streams = torch.einsum("tj,th->tjh", post_gates, output) + torch.einsum("tij,tih->tjh", comb, streams)
            previous_pre_gates = pre_gates
        return streams, previous_pre_gates

    def gate_logits(self, prefix, streams, counts):
        projected = self.linear(f"{prefix}_fn", self.unweighted_norm(streams.flatten(1))).split(counts, 1)
        scales = self.weights[f"{prefix}_scale"]
        biases = self.weights[f"{prefix}_base"].split(counts)
        return [x * scale + bias for x, scale, bias in zip(projected, scales, biases, strict=True)]

    def gates(self, prefix, streams):
        num_streams = self.config.hc_mult
        eps = self.config.hc_eps
        pre, post, comb = self.gate_logits(prefix, streams, [num_streams, num_streams, num_streams**2])

        comb = comb.view(-1, num_streams, num_streams).softmax(2) + eps
        for iteration in range(self.config.hc_sinkhorn_iters):
            if iteration > 0:
                comb = comb / (comb.sum(2, keepdim=True) + eps)
            comb = comb / (comb.sum(1, keepdim=True) + eps)
        return pre.sigmoid() + eps, 2 * post.sigmoid(), comb

    # MoE

    def moe(self, prefix, top_k, x):
        scores = F.softplus(self.linear(f"{prefix}.gate", x)).sqrt()
        is_chosen = top_k_mask(scores + self.weights[f"{prefix}.gate.bias"], top_k)
        routing_weights = F.normalize(scores * is_chosen, p=1, dim=1)

        routed = 0
        for index, weights in enumerate(routing_weights.T):
            routed += weights[:, None] * self.expert(f"{prefix}.experts.{index}", x)
        return self.config.routed_scaling_factor * routed + self.expert(f"{prefix}.shared_experts", x)

    def expert(self, prefix, x):
        limit = self.config.swiglu_limit
        gate = self.linear(f"{prefix}.w1", x).clamp(max=limit)
        up = self.linear(f"{prefix}.w3", x).clamp(-limit, limit)
        return self.linear(f"{prefix}.w2", F.silu(gate) * up)

    # Attention. A layer's compress ratio also chooses its RoPE.

    def target_attention(self, index, shared, x):
        config = self.config
        prefix = f"layers.{index}.attn"
        ratio = config.compress_ratios[index]
        positions = torch.arange(len(x))
        distance = positions[:, None] - positions
        visible = (distance >= 0) & (distance < config.sliding_window)
        kv = self.latents(prefix, x, positions, ratio)

        if index in config.kv_source_layer_ids:
            shared.compressed_kv, shared.compressed_k = self.compress(prefix, x, ratio)
        if index in config.index_source_layer_ids:
            self.run_indexer(prefix, x, ratio, shared, chooses_candidates=index == config.candidate_source_layer_id)
        if ratio:
            kv = torch.cat([kv, shared.compressed_kv])
            visible = torch.cat([visible, shared.is_selected], 1)
        return self.attend(prefix, x, positions, ratio, kv, visible)

    def draft_attention(self, prefix, context, positions, x):
        kv = self.latents(prefix, torch.cat([context, x]), positions, ratio=0)
        visible = torch.ones(len(x), len(kv), dtype=torch.bool)
        return self.attend(prefix, x, positions[len(context) :], 0, kv, visible)

    def latents(self, prefix, x, positions, ratio):
        kv = self.norm(f"{prefix}.kv_norm", self.linear(f"{prefix}.wkv", x))
        return self.rope(kv, positions, ratio)

    def queries(self, prefix, up_projection, x, head_dim):
        low_rank = self.norm(f"{prefix}.q_norm", self.linear(f"{prefix}.wq_a", x))
        return self.linear(f"{prefix}.{up_projection}", low_rank).unflatten(1, (-1, head_dim))

    def attend(self, prefix, x, positions, ratio, kv, visible):
        head_dim = self.config.head_dim
        q = self.queries(prefix, "wq_b", x, head_dim)
        if self.is_v4:
            q = self.unweighted_norm(q)
        q = self.rope(q, positions[:, None], ratio)

        weights = (q @ kv.T / math.sqrt(head_dim)).exp() * visible[:, None]
        total = weights.sum(2) + self.weights[f"{prefix}.attn_sink"].exp()
        output = self.rope(weights @ kv / total[..., None], -positions[:, None], ratio)

        grouped_projection = torch.block_diag(*self.weights[f"{prefix}.wo_a"].chunk(self.config.o_groups))
        return self.linear(f"{prefix}.wo_b", output.flatten(1) @ grouped_projection.T)

    def compress(self, prefix, x, ratio):
        """Returns the compressed KV, and the indexer's keys."""
        num_groups = len(x) // ratio
        groups = x[: num_groups * ratio].unflatten(0, (num_groups, ratio))
        values = self.linear(f"{prefix}.compressor.wkv", groups)
        if ratio > 1:
            values = values * self.linear(f"{prefix}.compressor.wgate", groups).softmax(1)

        kv = self.norm(f"{prefix}.compressor.norm", values.sum(1))
        k = self.norm(f"{prefix}.indexer.k_norm", self.linear(f"{prefix}.indexer.wk", kv))
        group_starts = torch.arange(num_groups) * ratio
        return self.rope(kv, group_starts, ratio), self.rope(k, group_starts, ratio)

    def run_indexer(self, prefix, x, ratio, shared, chooses_candidates):
        positions = torch.arange(len(x))
        entries = torch.arange(len(shared.compressed_k))
        q = self.queries(prefix, "indexer.wq_b", x, self.config.index_head_dim)
        q = self.rope(q, positions[:, None], ratio)
        head_weights = self.linear(f"{prefix}.indexer.weights_proj", x)
        scores = torch.einsum("th,the->te", head_weights, (q @ shared.compressed_k.T).relu())

        visible = (entries + 1) * ratio <= positions[:, None] + 1
        if chooses_candidates and len(entries):
            shared.is_candidate = self.choose_candidates(scores, visible)
        elif shared.is_candidate is not None:
            visible &= shared.is_candidate
        shared.is_selected = visible & top_k_mask(scores.where(visible, -math.inf), self.config.index_topk)

    def choose_candidates(self, scores, visible):
        block_size = self.config.candidate_block_size
        num_tokens, num_entries = scores.shape
        blocks = torch.arange(num_entries) // block_size
        block_scores = torch.full((num_tokens, blocks[-1] + 1), -math.inf).double()
        block_scores.scatter_reduce_(1, blocks.expand_as(scores), scores.where(visible, -math.inf), "amax")

        newest_blocks = ((visible.sum(1) - 1) // block_size).clamp(min=0)
        block_scores[torch.arange(num_tokens), newest_blocks] = math.inf
        return top_k_mask(block_scores, self.config.candidate_topk_blocks)[:, blocks]

    def rope(self, x, positions, ratio):
        rotary_dim = self.config.qk_rope_head_dim
        pairs = torch.complex(x[..., -rotary_dim::2], x[..., -rotary_dim + 1 :: 2])
        rotated = pairs * torch.exp(1j * positions[..., None] * self.inv_freq(ratio))
        return torch.cat([x[..., :-rotary_dim], torch.view_as_real(rotated).flatten(-2)], -1)

    def inv_freq(self, ratio):
        """Layers with a compressed KV have a base of their own, and YaRN."""
        config = self.config
        rotary_dim = config.qk_rope_head_dim
        theta = config.compress_rope_theta if ratio else config.rope_theta
        pairs = torch.arange(rotary_dim // 2).double()
        inv_freq = theta ** (-2 * pairs / rotary_dim)
        if not ratio:
            return inv_freq

        yarn = config.rope_scaling
        rotations = yarn["original_max_position_embeddings"] / math.tau
        low = max(math.floor(rotary_dim / 2 * math.log(rotations / yarn["beta_fast"], theta)), 0)
        high = min(math.ceil(rotary_dim / 2 * math.log(rotations / yarn["beta_slow"], theta)), rotary_dim - 1)
        ramp = ((pairs - low) / (high - low)).clamp(0, 1)
        return inv_freq * (1 - ramp * (1 - 1 / yarn["factor"]))

    # Engram

    def engram(self, index, token_ids, streams):
        prefix = f"layers.{index}.engram"
        embeddings = self.weights[f"{prefix}.embed"][self.engram_rows(index, token_ids)].flatten(1)
        *keys, value = self.linear(f"{prefix}.wkv", embeddings).chunk(self.config.hc_mult + 1, 1)

        q = self.unweighted_norm(streams) * self.weights[f"{prefix}.q_weight"]
        k = self.unweighted_norm(torch.stack(keys, 1)) * self.weights[f"{prefix}.k_weight"]
        scores = (q * k).sum(2) / math.sqrt(self.config.hidden_size)
        gates = (scores.sign() * scores.abs().clamp(min=1e-6).sqrt()).sigmoid()
        return streams + gates[..., None] * value[:, None]

    def engram_rows(self, index, token_ids):
        """Returns each token's rows of a layer's table: [tokens, columns]."""
        config = self.config
        max_ngram_size = config.engram_max_ngram_size
        num_columns = (max_ngram_size - 1) * config.engram_n_heads
        primes_used = config.engram_layer_ids.index(index) * num_columns
        primes = [int(sympy.nextprime(config.engram_vocab_size - 1, primes_used + 1 + n)) for n in range(num_columns)]

        bound = np.iinfo(np.int64).max // config.engram_compressed_vocab_size // 2
        draws = np.random.default_rng(10007 * index).integers(0, bound, max_ngram_size, np.int64)
        multipliers = [2 * int(draw) + 1 for draw in draws]

        def table_row(position, column):
            value = 0
            for back in range(2 + column // config.engram_n_heads):
                token_id = token_ids[position - back] if back <= position else config.engram_pad_token_id
                value ^= multipliers[back] * TOKEN_MAP[token_id]
            return sum(primes[:column]) + value % primes[column]

        rows = []
        for position in range(len(token_ids)):
            rows.append([table_row(position, column) for column in range(num_columns)])
        return torch.tensor(rows)

    # Building blocks

    def linear(self, name, x):
        return x @ self.weights[name].T

    def unweighted_norm(self, x):
        return F.rms_norm(x, x.shape[-1:], eps=self.config.rms_norm_eps)

    def norm(self, name, x):
        return self.unweighted_norm(x) * self.weights[name]


def reduce_streams(streams, pre_gates):
    return torch.einsum("ts,tsh->th", pre_gates, streams)


def top_k_mask(scores, k):
    """Marks each row's k best scores. A tie goes to the lowest index."""
    ranks = scores.argsort(dim=1, descending=True, stable=True).argsort(1)
    return ranks < k
