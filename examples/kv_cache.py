"""Runs SmolLM2-135M-Instruct with its keys and values held by floatx.

The model first answers a prompt with an ordinary cache. For each format, it then predicts that
answer from quantised keys and values, and writes the start of its own. It needs torch and
transformers 5.27 or later.
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedConfig
from transformers.cache_utils import Cache, CacheLayerMixin

import floatx as fx

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "Explain in detail how a lighthouse works and why ships needed them."


class QuantizedLayer(CacheLayerMixin):
    """One layer's keys and values, for one sequence. A row is a token, its heads side by side."""

    def __init__(self, config: PreTrainedConfig, capacity: int, format: str) -> None:
        super().__init__()
        self.heads = (config.num_key_value_heads, config.head_dim)
        self.width = config.num_key_value_heads * config.head_dim
        self.padding = -self.width % fx.formats()[format].block
        self.rows = fx.zeros((2, capacity, self.width + self.padding), format, like=torch.empty(0))
        self.length = 0

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, *args: object, **kwargs: object
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Takes the new tokens and returns all so far, as [1, heads, tokens, head size]."""
        new = torch.cat([keys, values]).transpose(1, 2).flatten(2)
        positions = range(self.length, self.length + new.shape[1])
        fx.set_rows(self.rows, positions, torch.nn.functional.pad(new, (0, self.padding)))
        self.length = positions.stop
        past = fx.dequantize(self.rows[:, : self.length])[..., : self.width]
        return past.unflatten(2, self.heads).transpose(1, 2).split(1)

    def lazy_initialization(self, keys: torch.Tensor, values: torch.Tensor) -> None:
        pass

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.length + query_length, 0

    def get_seq_length(self) -> int:
        return self.length

    def get_max_length(self) -> int:
        return self.rows.shape[1]


def quantized_cache(config: PreTrainedConfig, capacity: int, format: str) -> Cache:
    n_layers = config.num_hidden_layers
    return Cache(layers=[QuantizedLayer(config, capacity, format) for _ in range(n_layers)])


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=["mxfp8", "mxfp4", "tcq3", "tcq2"])
    parser.add_argument("--prompt", default=PROMPT)
    parser.add_argument("--tokens", type=int, default=256, help="the longest answer")
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    config = model.config
    chat = [{"role": "user", "content": arguments.prompt}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    n_prompt, n_shown = prompt.input_ids.shape[1], min(arguments.tokens, 12)
    text = model.generate(**prompt, max_new_tokens=arguments.tokens, do_sample=False)
    capacity = max(text.shape[1], n_prompt + n_shown)

    def predictions(cache: Cache | None) -> torch.Tensor:
        return model(text, cache=cache).logits[0, n_prompt - 1 : -1].log_softmax(-1)

    def opening(tokens: torch.Tensor) -> str:
        return repr(tokenizer.decode(tokens[0, n_prompt : n_prompt + n_shown]))

    exact = predictions(None)
    float16_bytes = 4 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    print(f"{len(exact)} tokens of {opening(text)}...")
    print(f"A float16 cache takes {float16_bytes} bytes a token.\n")
    print(f"{'format':<10} bytes/token  saved      KL  same top  its own answer")
    for format in arguments.formats:
        cache = quantized_cache(config, capacity, format)
        ours = predictions(cache)
        divergence = (exact.exp() * (exact - ours)).sum(-1).mean()
        agreement = (exact.argmax(-1) == ours.argmax(-1)).float().mean()
        n_bytes = sum(layer.rows.nbytes for layer in cache.layers) // capacity
        cache = quantized_cache(config, capacity, format)
        own = model.generate(**prompt, cache=cache, max_new_tokens=n_shown, do_sample=False)
        print(
            f"{format:<10} {n_bytes:11} {1 - n_bytes / float16_bytes:6.0%} {divergence:7.4f} "
            f"{agreement:9.0%}  {opening(own)}"
        )


if __name__ == "__main__":
    main()
