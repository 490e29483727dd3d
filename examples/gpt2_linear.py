"""Runs GPT-2 with its linear layers held as GGUF blocks and served by floatx.

Needs torch and transformers, and downloads the model.
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

import floatx as fx

MODEL = "openai-community/gpt2"
PROMPT = "The Eiffel Tower stands in the city of"


class QuantizedLinear(torch.nn.Module):
    def __init__(self, layer: Conv1D, format: str, activations: str) -> None:
        super().__init__()
        self.weights = fx.quantize(layer.weight.T, format)  # Conv1D stores [inputs, outputs]
        self.bias, self.activations = layer.bias, activations

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return fx.linear(x, self.weights, self.bias, activations=self.activations)


def quantize_layers(model: torch.nn.Module, format: str, activations: str) -> list[fx.QArray]:
    """Replaces the layers in place, and returns their weights."""
    for name, layer in list(model.named_modules()):
        if isinstance(layer, Conv1D):
            model.set_submodule(name, QuantizedLinear(layer, format, activations))
    return [layer.weights for layer in model.modules() if isinstance(layer, QuantizedLinear)]


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("format", nargs="?", default="iq4_k")
    parser.add_argument("--activations", choices=["int8", "float32"], default="int8")
    parser.add_argument("--prompt", default=PROMPT)
    parser.add_argument("--tokens", type=int, default=32)
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    prompt = tokenizer(arguments.prompt, return_tensors="pt")
    options = {
        "do_sample": False,
        "no_repeat_ngram_size": 3,
        "pad_token_id": tokenizer.eos_token_id,
    }

    text = model.generate(**prompt, max_new_tokens=arguments.tokens, **options)
    exact = model(text).logits[0].log_softmax(-1)
    print(f"float32: {tokenizer.decode(text[0])!r}")

    weights = quantize_layers(model, arguments.format, arguments.activations)
    own = model.generate(**prompt, max_new_tokens=arguments.tokens, **options)
    print(f"{arguments.format}: {tokenizer.decode(own[0])!r}")

    divergence = (exact.exp() * (exact - model(text).logits[0].log_softmax(-1))).sum(-1).mean()
    n_bytes = sum(q.nbytes for q in weights)
    dense_bytes = sum(4 * q.shape[0] * q.shape[1] for q in weights)
    print(f"{len(weights)} layers take {n_bytes / 1e6:.0f} MB, from {dense_bytes / 1e6:.0f} MB")
    print(f"Mean KL divergence from the float32 model: {divergence:.3f}")


if __name__ == "__main__":
    main()
