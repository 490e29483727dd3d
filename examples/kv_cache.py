"""Asks SmolLM2-135M-Instruct about a long text, with its keys and values packed.

It prints each cache's size and its answer. It needs the `torch` extra.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import floatx.torch as fxt


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=["q4_0", "tcq3", "tcq2"])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, default=Path(__file__).parents[1] / "LICENSE")
    parser.add_argument("--question", default="What is the name and version of this licence?")
    parser.add_argument("--tokens", type=int, default=24, help="the longest answer")
    given = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(given.model)
    model = AutoModelForCausalLM.from_pretrained(given.model, dtype=torch.float32)
    chat = [{"role": "user", "content": f"{given.text.read_text('utf-8')}\n\n{given.question}"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")

    def answer(cache: DynamicCache | fxt.Cache) -> str:
        text = model.generate(**prompt, cache=cache, max_new_tokens=given.tokens, do_sample=False)
        return tokenizer.decode(text[0, prompt.input_ids.shape[1] :], skip_special_tokens=True)

    reply = answer(usual := DynamicCache())
    n_bytes = sum(layer.keys.nbytes + layer.values.nbytes for layer in usual.layers)
    print(f"{'float32':<8} {n_bytes / 1e6:7.2f} MB  {reply!r}")
    for format in given.formats:
        reply = answer(cache := fxt.Cache(model, format))
        print(f"{format:<8} {cache.nbytes / 1e6:7.2f} MB  {reply!r}")


if __name__ == "__main__":
    main()
