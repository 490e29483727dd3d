"""Takes SmolLM2-135M-Instruct to block FP8 and back, and has transformers generate text from it.

Its 576 columns end in a short block. Needs floatx[hub], transformers and torch; downloads 270 MB.
"""

import tempfile
from pathlib import Path

from transformers import AutoModelForCausalLM, AutoTokenizer

import floatx as fx

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"


def answer(folder: Path) -> str:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder)
    chat = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=12, do_sample=False)
    return tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        fp8, dense = Path(scratch, "fp8"), Path(scratch, "bfloat16")
        encoded = fx.convert(MODEL, fp8, to="fp8")
        print(
            f"Block FP8: {encoded.nbytes / 1e6:.0f} MB, with a relative error of "
            f"{encoded.relative_error:.2%} in {len(encoded.errors)} matrices"
        )
        print(f"bfloat16 again: {fx.convert(fp8, dense).nbytes / 1e6:.0f} MB")
        print(QUESTION, answer(dense))


if __name__ == "__main__":
    main()
