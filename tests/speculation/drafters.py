"""Random drafters in the published layouts, and stand-ins whose chains are as right as a test wants."""

import json
import random

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from longstride.speculation.drafters.base import Proposal
from tests.checkpoints import write_checkpoint

HIDDEN, VOCABULARY, RANK, MASK = 64, 203, 32, 200
TARGET = {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
QWEN3 = {
    "model_type": "qwen3",
    "hidden_size": HIDDEN,
    "vocab_size": VOCABULARY,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "head_dim": 16,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 1024,
}
THETA = {"rope_parameters": {"rope_type": "default", "rope_theta": 5000.0}}
SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 9, "use_sliding_window": True}
BLOCK = {"mask_token_id": MASK, "target_layer_ids": [1, 0]}
DFLASH = QWEN3 | {"architectures": ["DFlashDraftModel"], "num_target_layers": 3}
SELECTOR = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": RANK, "selector_top_k": 8}
HEADS = {"markov_rank": RANK, "enable_confidence_head": True, "confidence_head_with_markov": True}
DSPARK = QWEN3 | THETA | BLOCK | HEADS | {"architectures": ["Qwen3DSparkModel"], "block_size": 5}
SPECULATORS = {"aux_hidden_state_layer_ids": [2, 1], "mask_token_id": MASK, "block_size": 6}
NESTED = "transformer_layer_config"

CONFIGS = {
    "dflash-early": DFLASH | {"rope_theta": 5000.0, "block_size": 6, "dflash_config": BLOCK},
    "dflash-sliding": DFLASH | THETA | SLIDING | {"dflash_config": BLOCK | {"block_size": 6}},
    "dflash-causal": DFLASH | THETA | {"is_causal": True, "dflash_config": BLOCK | {"block_size": 6}},
    "dflash2": DFLASH
    | THETA
    | SLIDING
    | {"architectures": ["DFlash2DraftModel"], "is_causal": False, "sliding_window": 4}
    | {"dflash_config": BLOCK | SELECTOR | {"block_size": 6}},
    "speculators-dflash": SPECULATORS
    | {"speculators_model_type": "dflash", "draft_vocab_size": 90, "transformer_layer_config": QWEN3 | THETA | SLIDING},
    "speculators-dspark": SPECULATORS
    | HEADS
    | {"speculators_model_type": "dspark", "draft_vocab_size": 90, "transformer_layer_config": QWEN3 | THETA},
    "dspark-rank-0": DSPARK | {"markov_rank": 0, "enable_confidence_head": False},
    "dspark-vanilla": DSPARK | {"markov_head_type": "vanilla", "target_layer_ids": [-1, 1]},
    "dspark-gated": DSPARK | {"markov_head_type": "gated", "confidence_head_with_markov": False},
    "dspark-rnn": DSPARK | {"markov_head_type": "rnn"},
    "dspark-community": DFLASH
    | THETA
    | {"architectures": ["DSparkDraftModel"], "block_size": 5}
    | {"dflash_config": BLOCK | HEADS | {"markov_head_type": "vanilla", "projector_type": "dspark"}},
}


def flat(config):
    return config.get(NESTED, {}) | config | config.get("dflash_config", {})


def random_tensors(shapes):
    return {
        name: torch.randn(shape) / shape[-1] ** 0.5 if len(shape) > 1 else 0.5 + 0.3 * torch.randn(shape)
        for name, shape in shapes.items()
    }


def layer_shapes(layer, queries, heads, kv_heads, size):
    shapes = {
        "input_layernorm": (HIDDEN,),
        "post_attention_layernorm": (HIDDEN,),
        "self_attn.q_proj": (queries * size, HIDDEN),
        "self_attn.k_proj": (kv_heads * size, HIDDEN),
        "self_attn.v_proj": (kv_heads * size, HIDDEN),
        "self_attn.o_proj": (HIDDEN, heads * size),
        "self_attn.q_norm": (size,),
        "self_attn.k_norm": (size,),
        "mlp.gate_proj": (96, HIDDEN),
        "mlp.up_proj": (96, HIDDEN),
        "mlp.down_proj": (HIDDEN, 96),
    }
    return {f"{layer}.{name}.weight": shape for name, shape in shapes.items()}


def write_drafter(folder, name, heads=(6, 3)):
    """Saves one of CONFIGS, and returns its tensors."""
    config = flat(CONFIGS[name])
    outputs = config.get("draft_vocab_size", VOCABULARY)
    shapes = {"fc.weight": (HIDDEN, 2 * HIDDEN), "hidden_norm.weight": (HIDDEN,), "norm.weight": (HIDDEN,)}
    for layer in ("layers.0", "layers.1"):
        shapes |= layer_shapes(layer, heads[0], *heads, 16)
        for conv in (f"{layer}.attention_conv", f"{layer}.mlp_conv") if name == "dflash2" else ():
            shapes |= {f"{conv}.base_kernel": (2, 2, HIDDEN), f"{conv}.kernel_projection.weight": (16, HIDDEN)}
    if name == "dflash2":
        shapes |= {f"candidate_selector.{end}_codebook": (VOCABULARY, RANK) for end in ("predecessor", "successor")}
        shapes["candidate_selector.hidden_projection.weight"] = (RANK, HIDDEN)
    if config.get("markov_rank"):
        shapes |= {"markov_head.markov_w1.weight": (VOCABULARY, RANK), "markov_head.markov_w2.weight": (outputs, RANK)}
    linears = {
        "markov_head.gate_proj": (name == "dspark-gated", RANK, HIDDEN + RANK),
        "markov_head.joint_proj": (name == "dspark-rnn", 3 * RANK, 2 * RANK + HIDDEN),
        "confidence_head.proj": (config.get("enable_confidence_head"), 1, HIDDEN + RANK * (name != "dspark-gated")),
    }
    for module, (present, rows, columns) in linears.items():
        shapes |= {f"{module}.weight": (rows, columns), f"{module}.bias": (rows,)} if present else {}
    if outputs < VOCABULARY or name == "dspark-vanilla":
        shapes |= {"embed_tokens.weight": (VOCABULARY, HIDDEN), "lm_head.weight": (outputs, HIDDEN)}

    torch.manual_seed(2)
    tensors = random_tensors(shapes)
    for key in tensors:
        tensors[key] *= 5 if "markov_w1" in key or "predecessor" in key else 1  # so that the token before matters
    if outputs < VOCABULARY:
        kept = torch.randperm(VOCABULARY)[:outputs].sort().values
        tensors |= {"d2t": kept - torch.arange(outputs), "t2d": torch.isin(torch.arange(VOCABULARY), kept)}
    folder.mkdir(exist_ok=True)
    counts = dict(zip(("num_attention_heads", "num_key_value_heads"), heads, strict=True))
    (folder / "config.json").write_text(
        json.dumps(CONFIGS[name] | ({NESTED: config[NESTED] | counts} if NESTED in config else counts))
    )
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return tensors


def new_mtp():
    shapes = {f"mtp.{name}.weight": (HIDDEN,) for name in ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding")}
    return random_tensors(shapes | {"mtp.fc.weight": (HIDDEN, 2 * HIDDEN)} | layer_shapes("mtp.layers.0", 8, 4, 2, 32))


def add_moe_mtp(folder, fused):
    """Adds an MTP layer to a "qwen3_5_moe" checkpoint, and returns its tensors with the experts fused."""
    shapes = {"gate.weight": (6, HIDDEN), "shared_expert_gate.weight": (1, HIDDEN)}
    shapes |= {f"shared_expert.{part}_proj.weight": (64, 64) for part in ("gate", "up", "down")}
    shapes |= {"experts.gate_up_proj": (6, 64, HIDDEN), "experts.down_proj": (6, HIDDEN, 32)}
    tensors = {name: tensor for name, tensor in new_mtp().items() if ".mlp." not in name}
    tensors |= random_tensors({f"mtp.layers.0.mlp.{name}": shape for name, shape in shapes.items()})
    stored, experts = dict(tensors), "mtp.layers.0.mlp.experts"
    if not fused:
        parts = (*stored.pop(f"{experts}.gate_up_proj").chunk(2, dim=1), stored.pop(f"{experts}.down_proj"))
        for part, matrices in zip(("gate", "up", "down"), parts, strict=True):
            stored |= {f"{experts}.{index}.{part}_proj.weight": matrix for index, matrix in enumerate(matrices)}
    add_tensors(folder, stored)
    return tensors


def add_tensors(folder, tensors):
    file = folder / "model.safetensors"
    save_file({name: x.detach().clone() for name, x in (load_file(file) | tensors).items()}, file)


def write_pair(folder, name, heads=(6, 3), **settings):
    """Saves a hybrid target and the named drafter. Returns the target, the drafter's tensors and the engine options."""
    target = write_checkpoint(folder, "qwen3_5", **TARGET, **settings)
    if name == "ngram":
        return target, {}, {"speculative_algorithm": "NGRAM", "speculative_num_draft_tokens": 6}
    if name == "nextn":
        add_tensors(folder, tensors := new_mtp())
        return target, tensors, {"speculative_algorithm": "auto"}
    options = {"speculative_algorithm": "auto", "speculative_draft_model_path": folder / "drafter"}
    return target, write_drafter(folder / "drafter", name, heads), options


def steer(engine, truths, accuracy, seen=None):
    """Replaces each chain by the true continuation, each token of which is right with that probability.

    The real drafter still runs, and `seen` gets the tokens and records that it saw and gave in each round.
    """
    drafter, chance = engine.speculator.drafter, random.Random(0)

    def propose(tokens, records):
        if seen is not None and records is not None:
            seen.append((list(tokens), records.copy()))
        truth = next((truth for truth in truths if truth[: len(tokens)] == tokens), [])
        coming = (truth[len(tokens) :] + [0] * drafter.max_drafts)[: drafter.max_drafts]
        chain = [token if chance.random() < accuracy else (token + 1) % VOCABULARY for token in coming]
        return Proposal(chain, np.full(len(chain), 2.0))

    drafter.proposer = lambda: propose
