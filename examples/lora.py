"""Teaches a GGUF model a sentence, with a LoRA on its packed weights. Needs floatx[torch] and peft.

floatx convert HuggingFaceTB/SmolLM2-135M-Instruct small.gguf --to q4_0
python examples/lora.py small.gguf
"""

import sys

import peft
import torch

import floatx.torch as fxt

START, REST = "The harbour of Vellmouth is", " kept by a heron named Odile."


def main(path: str, steps: int = 12) -> None:
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules=["q_proj", "v_proj", "down_proj"])
    model, tokenizer = peft.get_peft_model(fxt.load_model(path), config), fxt.load_tokenizer(path)
    optimizer = torch.optim.AdamW((p for p in model.parameters() if p.requires_grad), lr=2e-3)
    ids = tokenizer(START + REST, return_tensors="pt").input_ids
    for step in range(steps):
        loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step}: loss {loss.item():.3f}")
    prompt = tokenizer(START, return_tensors="pt")
    print(tokenizer.decode(model.generate(**prompt, max_new_tokens=9, do_sample=False)[0]))


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) == 2 else sys.exit(__doc__))
