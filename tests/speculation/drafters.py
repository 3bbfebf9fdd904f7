"""Random drafters in the published layouts, and stand-ins whose proposals are as accurate as a test wants."""

import json
import random
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

from longstride.kernels.sampling import SAMPLING_RECORD
from longstride.speculation.draft_source import lookahead_length
from longstride.speculation.drafters.base import Proposal
from tests.checkpoints import write_checkpoint
from tests.engines import generate

HIDDEN_SIZE = 64
VOCAB_SIZE = 203
HEAD_RANK = 32  # of the Markov head and of the selector
MASK_TOKEN_ID = 200
TARGET_SETTINGS = {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
QWEN3 = {
    "model_type": "qwen3",
    "hidden_size": HIDDEN_SIZE,
    "vocab_size": VOCAB_SIZE,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "head_dim": 16,
    "rms_norm_eps": 1e-5,
    "max_position_embeddings": 1024,
}
ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 5000.0}}
SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 9, "use_sliding_window": True}
BLOCK = {"mask_token_id": MASK_TOKEN_ID, "target_layer_ids": [1, 0]}
DFLASH = QWEN3 | {"architectures": ["DFlashDraftModel"], "num_target_layers": 3}
SELECTOR = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_rank": HEAD_RANK, "selector_top_k": 8}
HEADS = {"markov_rank": HEAD_RANK, "enable_confidence_head": True, "confidence_head_with_markov": True}
DSPARK = QWEN3 | ROPE | BLOCK | HEADS | {"architectures": ["Qwen3DSparkModel"], "block_size": 5}
SPECULATORS = {"aux_hidden_state_layer_ids": [2, 1], "mask_token_id": MASK_TOKEN_ID, "block_size": 6}
NESTED_KEY = "transformer_layer_config"

CONFIGS = {
    "dflash-early": DFLASH | {"rope_theta": 5000.0, "block_size": 6, "dflash_config": BLOCK},
    "dflash-sliding": DFLASH | ROPE | SLIDING | {"dflash_config": BLOCK | {"block_size": 6}},
    "dflash-causal": DFLASH | ROPE | {"is_causal": True, "dflash_config": BLOCK | {"block_size": 6}},
    "dflash2": DFLASH
    | ROPE
    | SLIDING
    | {"architectures": ["DFlash2DraftModel"], "is_causal": False, "sliding_window": 4}
    | {"dflash_config": BLOCK | SELECTOR | {"block_size": 6}},
    "speculators-dflash": SPECULATORS
    | {"speculators_model_type": "dflash", "draft_vocab_size": 90, "transformer_layer_config": QWEN3 | ROPE | SLIDING},
    "speculators-dspark": SPECULATORS
    | HEADS
    | {"speculators_model_type": "dspark", "draft_vocab_size": 90, "transformer_layer_config": QWEN3 | ROPE},
    "dspark-rank-0": DSPARK | {"markov_rank": 0, "enable_confidence_head": False},
    "dspark-vanilla": DSPARK | {"markov_head_type": "vanilla", "target_layer_ids": [-1, 1]},
    "dspark-gated": DSPARK | {"markov_head_type": "gated", "confidence_head_with_markov": False},
    "dspark-rnn": DSPARK | {"markov_head_type": "rnn"},
    "dspark-community": DFLASH
    | ROPE
    | {"architectures": ["DSparkDraftModel"], "block_size": 5}
    | {"dflash_config": BLOCK | HEADS | {"markov_head_type": "vanilla", "projector_type": "dspark"}},
}


class WrittenPair(NamedTuple):
    target: torch.nn.Module  # the transformers model
    drafter_tensors: dict
    engine_options: dict


def random_tensors(shapes):
    tensors = {}
    for name, shape in shapes.items():
        is_matrix = len(shape) > 1
        tensors[name] = torch.randn(shape) / shape[-1] ** 0.5 if is_matrix else 0.5 + 0.3 * torch.randn(shape)
    return tensors


def layer_shapes(layer, num_heads, num_kv_heads, head_dim, gated=False):
    q_size = num_heads * head_dim
    shapes = {
        "input_layernorm": (HIDDEN_SIZE,),
        "post_attention_layernorm": (HIDDEN_SIZE,),
        "self_attn.q_proj": (2 * q_size if gated else q_size, HIDDEN_SIZE),
        "self_attn.k_proj": (num_kv_heads * head_dim, HIDDEN_SIZE),
        "self_attn.v_proj": (num_kv_heads * head_dim, HIDDEN_SIZE),
        "self_attn.o_proj": (HIDDEN_SIZE, q_size),
        "self_attn.q_norm": (head_dim,),
        "self_attn.k_norm": (head_dim,),
        "mlp.gate_proj": (96, HIDDEN_SIZE),
        "mlp.up_proj": (96, HIDDEN_SIZE),
        "mlp.down_proj": (HIDDEN_SIZE, 96),
    }
    return {f"{layer}.{name}.weight": shape for name, shape in shapes.items()}


def backbone_shapes(name, num_heads, num_kv_heads):
    shapes = {
        "fc.weight": (HIDDEN_SIZE, 2 * HIDDEN_SIZE),
        "hidden_norm.weight": (HIDDEN_SIZE,),
        "norm.weight": (HIDDEN_SIZE,),
    }
    for layer in ("layers.0", "layers.1"):
        shapes |= layer_shapes(layer, num_heads, num_kv_heads, head_dim=16)
        if name == "dflash2":
            for conv in (f"{layer}.attention_conv", f"{layer}.mlp_conv"):
                shapes[f"{conv}.base_kernel"] = (2, 2, HIDDEN_SIZE)
                shapes[f"{conv}.kernel_projection.weight"] = (16, HIDDEN_SIZE)
    return shapes


def head_shapes(name, config, draft_vocab_size):
    shapes = {}

    def add_linear(module, out_features, in_features):
        shapes[f"{module}.weight"] = (out_features, in_features)
        shapes[f"{module}.bias"] = (out_features,)

    if name == "dflash2":
        shapes["candidate_selector.predecessor_codebook"] = (VOCAB_SIZE, HEAD_RANK)
        shapes["candidate_selector.successor_codebook"] = (VOCAB_SIZE, HEAD_RANK)
        shapes["candidate_selector.hidden_projection.weight"] = (HEAD_RANK, HIDDEN_SIZE)
    if config.get("markov_rank"):
        shapes["markov_head.markov_w1.weight"] = (VOCAB_SIZE, HEAD_RANK)
        shapes["markov_head.markov_w2.weight"] = (draft_vocab_size, HEAD_RANK)
    if name == "dspark-gated":
        add_linear("markov_head.gate_proj", HEAD_RANK, HIDDEN_SIZE + HEAD_RANK)
    if name == "dspark-rnn":
        add_linear("markov_head.joint_proj", 3 * HEAD_RANK, 2 * HEAD_RANK + HIDDEN_SIZE)
    if config.get("enable_confidence_head"):
        markov_features = HEAD_RANK if config["confidence_head_with_markov"] else 0
        add_linear("confidence_head.proj", 1, HIDDEN_SIZE + markov_features)
    if draft_vocab_size < VOCAB_SIZE or name == "dspark-vanilla":
        shapes["embed_tokens.weight"] = (VOCAB_SIZE, HIDDEN_SIZE)
        shapes["lm_head.weight"] = (draft_vocab_size, HIDDEN_SIZE)
    return shapes


def write_drafter(folder, name, heads=(6, 3)):
    """Saves one of CONFIGS with `heads` query and KV heads, and returns its tensors."""
    num_heads, num_kv_heads = heads
    config = CONFIGS[name]
    flat_config = config.get(NESTED_KEY, {}) | config | config.get("dflash_config", {})
    draft_vocab_size = flat_config.get("draft_vocab_size", VOCAB_SIZE)

    torch.manual_seed(2)
    shapes = backbone_shapes(name, num_heads, num_kv_heads) | head_shapes(name, flat_config, draft_vocab_size)
    tensors = random_tensors(shapes)
    for key in tensors:
        if "markov_w1" in key or "predecessor" in key:
            tensors[key] *= 5  # so that the previous token matters
    if draft_vocab_size < VOCAB_SIZE:
        target_ids = torch.randperm(VOCAB_SIZE)[:draft_vocab_size].sort().values
        tensors["d2t"] = target_ids - torch.arange(draft_vocab_size)
        tensors["t2d"] = torch.isin(torch.arange(VOCAB_SIZE), target_ids)

    overrides = {"num_attention_heads": num_heads, "num_key_value_heads": num_kv_heads}
    if NESTED_KEY in config:
        overrides = {NESTED_KEY: config[NESTED_KEY] | overrides}
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | overrides))
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return tensors


def new_mtp():
    """Returns the tensors of a random MTP layer."""
    norms = ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding")
    shapes = {f"mtp.{name}.weight": (HIDDEN_SIZE,) for name in norms}
    shapes["mtp.fc.weight"] = (HIDDEN_SIZE, 2 * HIDDEN_SIZE)
    shapes |= layer_shapes("mtp.layers.0", num_heads=4, num_kv_heads=2, head_dim=32, gated=True)
    return random_tensors(shapes)


def add_moe_mtp(folder, fused):
    """Adds an MTP layer to a "qwen3_5_moe" checkpoint, and returns its tensors with the experts fused."""
    moe_shapes = {
        "gate.weight": (6, HIDDEN_SIZE),
        "shared_expert_gate.weight": (1, HIDDEN_SIZE),
        "shared_expert.gate_proj.weight": (64, 64),
        "shared_expert.up_proj.weight": (64, 64),
        "shared_expert.down_proj.weight": (64, 64),
        "experts.gate_up_proj": (6, 64, HIDDEN_SIZE),
        "experts.down_proj": (6, HIDDEN_SIZE, 32),
    }
    tensors = {name: tensor for name, tensor in new_mtp().items() if ".mlp." not in name}
    tensors |= random_tensors({f"mtp.layers.0.mlp.{name}": shape for name, shape in moe_shapes.items()})

    stored = dict(tensors)
    if not fused:
        experts = "mtp.layers.0.mlp.experts"
        gate, up = stored.pop(f"{experts}.gate_up_proj").chunk(2, dim=1)
        down = stored.pop(f"{experts}.down_proj")
        for projection, matrices in {"gate_proj": gate, "up_proj": up, "down_proj": down}.items():
            for index, matrix in enumerate(matrices):
                stored[f"{experts}.{index}.{projection}.weight"] = matrix
    add_tensors(folder, stored)
    return tensors


def add_tensors(folder, tensors):
    """Adds tensors to a checkpoint, or replaces those of the same names."""
    file = folder / "model.safetensors"
    merged = load_file(file) | tensors
    save_file({name: tensor.detach().clone() for name, tensor in merged.items()}, file)


def write_target_and_drafter(folder, name, heads=(6, 3), **settings):
    """Saves a hybrid target, with "ngram", "nextn" or one of CONFIGS as its drafter."""
    target = write_checkpoint(folder, "qwen3_5", **TARGET_SETTINGS, **settings)
    if name == "ngram":
        return WrittenPair(target, {}, {"speculative_algorithm": "NGRAM", "speculative_num_draft_tokens": 6})
    if name == "nextn":
        tensors = new_mtp()
        add_tensors(folder, tensors)
        return WrittenPair(target, tensors, {"speculative_algorithm": "auto"})
    tensors = write_drafter(folder / "drafter", name, heads)
    options = {"speculative_algorithm": "auto", "speculative_draft_model_path": folder / "drafter"}
    return WrittenPair(target, tensors, options)


def true_sequences(engine, jobs):
    """Returns each job's prompt and completion as one list of tokens."""
    return [request.tokens.tolist() for request, _ in generate(engine, jobs)]


def replace_proposals(engine, truths, accuracy, seen=None):
    """Replaces each proposal by the continuation in `truths`, each token of which stays right with that probability.

    The real draft model still runs. In each step, `seen` gets the request's tokens and the draft model's samples.
    """
    drafter = engine.speculator.drafter
    num_drafts = drafter.max_drafts
    length = lookahead_length(num_drafts)
    rng = random.Random(0)

    def propose(token_ids, samples):
        if seen is not None and samples is not None:
            seen.append((list(token_ids), samples.copy()))
        truth = next((truth for truth in truths if truth[: len(token_ids)] == list(token_ids)), [])
        padded = truth[len(token_ids) :] + [0] * length
        next_ids = [token if rng.random() < accuracy else (token + 1) % VOCAB_SIZE for token in padded[:length]]
        return Proposal(next_ids[:num_drafts], [2.0] * num_drafts, lookahead=Proposal(next_ids, [2.0] * length))

    drafter.new_proposer = lambda: propose


def report_draft_top_logprobs(engine, num_logprobs):
    """Makes the draft step list its likeliest tokens, by changing its sampling records on their way to the device."""
    runner = engine.runner
    upload = runner.kernels.upload
    addresses = {record.data_ptr() for record in runner.draft_sampling_records}

    def patched_upload(target, values):
        if target.data_ptr() in addresses:
            values.view(SAMPLING_RECORD)["logprobs"] = num_logprobs
        upload(target, values)

    runner.kernels.upload = patched_upload


def accept_length(engine):
    """Returns the mean number of tokens that the engine's decode rows have yielded."""
    return engine.speculator.num_tokens / engine.speculator.num_rounds
