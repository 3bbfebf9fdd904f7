"""Writes embedding models and rerankers in sentence-transformers' layout, with transformers as their oracle."""

import json

import torch
from tokenizers import processors
from transformers import AutoTokenizer

from tests.checkpoints import edit_json, write_checkpoint
from tests.frontend.vocabularies import VOCAB_SIZE, byte_level, save

QUERY_PROMPT = "query: "
TRUE_TOKEN_ID = 70
FALSE_TOKEN_ID = 90
PAIR_TEMPLATE = "{% for message in messages %}<|turn|>{{ message.role }}: {{ message.content }}{% endfor %}<|turn|>"


def write_modules(folder, **configs):
    """Each keyword names a module that follows the Transformer, and gives its config."""
    modules = [{"idx": 0, "name": "0", "path": "", "type": "sentence_transformers.models.Transformer"}]
    for index, (name, config) in enumerate(configs.items(), start=1):
        path = f"{index}_{name}"
        package = "cross_encoder.modules.logit_score" if name == "LogitScore" else "models"
        modules.append(
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.{package}.{name}"}
        )
        if config:
            (folder / path).mkdir(exist_ok=True)
            (folder / path / "config.json").write_text(json.dumps(config))
    (folder / "modules.json").write_text(json.dumps(modules))


def write_embedding_model(folder, family="qwen3"):
    """Returns transformers' model, which is saved with no LM head and no prefix. Its tokenizer ends a text with EOS."""
    model = write_checkpoint(folder, family, vocab_size=VOCAB_SIZE, tie_word_embeddings=False).model
    model.save_pretrained(folder)

    tokenizer = byte_level()
    save(tokenizer, folder, pad_token="</s>")
    tokenizer.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))

    pooling = {"pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True}
    write_modules(folder, Pooling=pooling | {"word_embedding_dimension": model.config.hidden_size}, Normalize=None)
    edit_json(folder / "config_sentence_transformers.json", prompts={"query": QUERY_PROMPT, "document": ""})
    return model


def write_reranker(folder):
    model = write_checkpoint(folder, "qwen3", vocab_size=VOCAB_SIZE)
    edit_json(folder / "generation_config.json", do_sample=True, temperature=0.6, top_k=1, repetition_penalty=1.5)
    save(byte_level(), folder, chat_template=PAIR_TEMPLATE, pad_token="</s>")

    write_modules(folder, LogitScore={"true_token_id": TRUE_TOKEN_ID, "false_token_id": FALSE_TOKEN_ID})
    logits = {"method": "forward", "method_output_name": "logits"}
    edit_json(
        folder / "sentence_bert_config.json",
        transformer_task="text-generation",
        modality_config={"text": logits, "message": logits | {"format": "flat"}},
        module_output_name="causal_logits",
    )
    edit_json(
        folder / "config_sentence_transformers.json",
        model_type="CrossEncoder",
        prompts={"query": "find the dog"},
        default_prompt_name="query",
    )
    return model


@torch.no_grad()
def last_hidden_state(model, token_ids):
    return model(torch.tensor([token_ids])).last_hidden_state[0, -1]


def expected_embedding(model, folder, text, dimensions=None):
    token_ids = AutoTokenizer.from_pretrained(folder).encode(text)
    return torch.nn.functional.normalize(last_hidden_state(model, token_ids)[:dimensions], dim=0).tolist()


@torch.no_grad()
def expected_score(model, folder, query, document, instruction="find the dog"):
    contents = {"system": instruction, "query": query, "document": document}
    messages = [{"role": role, "content": content} for role, content in contents.items()]
    input_ids = AutoTokenizer.from_pretrained(folder).apply_chat_template(messages, return_tensors="pt")["input_ids"]
    logits = model(input_ids).logits[0, -1]
    return (logits[TRUE_TOKEN_ID] - logits[FALSE_TOKEN_ID]).sigmoid().item()
