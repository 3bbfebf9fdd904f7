"""Counts how often an int4 copy of a real model's LM head picks the token that the head itself picks, by language.

    python -m benchmarks.speculation.draft_head_languages [--model ibm-granite/granite-3.1-1b-a400m-instruct]

That is the most that a draft model with the target's exact hidden states could achieve. A real one loses far less,
since the heads differ on near ties, where it is often wrong anyway. The texts are the model's own outputs for
model-written prompts. Beside it is the limit for a head that keeps only the first sixth of the vocabulary.
"""

import torch
import transformers

from benchmarks.common.arguments import new_parser
from benchmarks.common.tables import print_header, print_row
from longstride import LLM, SamplingParams
from longstride.kernels.weights import dequantize, quantize
from longstride.speculation.drafters.draft_head import FORMAT

MULTILINGUAL_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
REDUCED_FRACTION = 1 / 6
PROMPTS = {
    "English": ["Explain how a lighthouse works.", "Write a story about a night train."],
    "German": ["Erkläre, wie ein Leuchtturm funktioniert.", "Schreibe eine Geschichte über einen Nachtzug."],
    "Spanish": ["Explica cómo funciona un faro.", "Escribe un cuento sobre un tren nocturno."],
    "Chinese": ["请解释灯塔是如何工作的。", "请写一个关于夜班火车的故事。"],
    "Japanese": ["灯台の仕組みを説明してください。", "夜行列車についての物語を書いてください。"],
    "Code": ["Write a Python class for an LRU cache.", "Write a C function that parses a CSV line."],
}


def generate(model_name: str, max_tokens: int) -> list[tuple[list[int], list[int]]]:
    """Returns the prompt and the output for each of `PROMPTS`, in order."""
    chats = [[{"role": "user", "content": text}] for texts in PROMPTS.values() for text in texts]
    llm = LLM(model_name, device="cpu", speculative_algorithm="NONE", context_length=1024)
    results = llm.chat(chats, SamplingParams(temperature=0.7, seed=0, max_tokens=max_tokens))
    return [(result.prompt_token_ids, result.outputs[0].token_ids) for result in results]


@torch.no_grad()
def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--model", default=MULTILINGUAL_MODEL)
    parser.add_argument("--tokens", type=int, default=192, help="the most in an output")
    args = parser.parse_args()

    completions = iter(generate(args.model, args.tokens))
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16)
    head = model.get_output_embeddings().weight.float()
    draft_head = dequantize(*quantize(head, FORMAT))

    print_header("Text", "Tokens", "The int4 head picks the same", "A reduced head has the token")
    for language, texts in PROMPTS.items():
        by_text = []
        for _ in texts:
            prompt, output = next(completions)
            hidden_states = model.base_model(torch.tensor([[*prompt, *output]])).last_hidden_state
            by_text.append(hidden_states[0, len(prompt) - 1 : -1].float())
        hidden_states = torch.cat(by_text)

        best_ids = (hidden_states @ head.T).argmax(1)
        is_same = (hidden_states @ draft_head.T).argmax(1) == best_ids
        is_kept = best_ids < REDUCED_FRACTION * len(head)
        print_row(language, len(best_ids), f"{is_same.float().mean():.1%}", f"{is_kept.float().mean():.1%}")


if __name__ == "__main__":
    main()
