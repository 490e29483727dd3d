"""How far GPT-2's predictions move when its linear layers are encoded by floatx and by ggml.

    python -m benchmarks.model_quality [TYPE ...]

The measure is the KL divergence from the float32 model, in nats a token, on text that the model
itself wrote. Both encoders get the same importance, taken on other text. Which way each weight
happens to round is luck, so each draw shuffles the columns before encoding, and shuffles them back
after. The noise is the standard error of the ratio over the draws. The first draw is unshuffled.
"""

import argparse
from collections.abc import Callable

import numpy as np
import torch
from transformers import GPT2LMHeadModel
from transformers.pytorch_utils import Conv1D

import floatx as fx

from . import ggml

TYPES = ("q4_k", "q2_k", "iq3_xxs", "iq2_xxs")
TEXTS, TOKENS = 16, 128  # for the importance, and as many again for the measure

Encoder = Callable[[np.ndarray, str, np.ndarray], np.ndarray]


def floatx_encoder(x: np.ndarray, format: str, importance: np.ndarray) -> np.ndarray:
    return fx.quantize(x, format, importance=importance).data


class Experiment:
    def __init__(self) -> None:
        torch.set_grad_enabled(False)
        torch.manual_seed(0)
        self.model = GPT2LMHeadModel.from_pretrained("openai-community/gpt2").eval()
        self.layers = [m for m in self.model.modules() if isinstance(m, Conv1D)]
        self.weights = [layer.weight.numpy().T.copy() for layer in self.layers]
        calibration, self.texts = self.write(2 * TEXTS).split(TEXTS)
        self.importance = self.mean_square_inputs(calibration)
        self.expected = self.predict()

    def write(self, n: int) -> torch.Tensor:
        end = self.model.config.eos_token_id
        start = torch.full((n, 1), end)
        return self.model.generate(
            start,
            attention_mask=torch.ones_like(start),
            do_sample=True,
            min_length=TOKENS,
            max_length=TOKENS,
            pad_token_id=end,
        )

    def mean_square_inputs(self, texts: torch.Tensor) -> list[np.ndarray]:
        found = {}

        def record(layer: Conv1D, inputs: tuple[torch.Tensor]) -> None:
            found[layer] = inputs[0].square().mean((0, 1)).numpy()

        hooks = [layer.register_forward_pre_hook(record) for layer in self.layers]
        self.model.transformer(texts)
        for hook in hooks:
            hook.remove()
        return [found[layer] for layer in self.layers]

    def predict(self) -> torch.Tensor:
        return self.model(self.texts, use_cache=False).logits.log_softmax(-1)

    def measure(self, encode: Encoder, format: str, draw: int) -> tuple[float, float]:
        """The KL divergence, and the layers' mean weighted relative RMS error."""
        rng, errors = np.random.default_rng(draw), []
        for layer, x, w in zip(self.layers, self.weights, self.importance, strict=True):
            order = rng.permutation(len(w)) if draw else np.arange(len(w))
            data = encode(x.take(order, 1), format, w[order])
            y = fx.dequantize(data, format).take(order.argsort(), 1)
            layer.weight.data = torch.from_numpy(y).T
            errors.append(np.sqrt(np.square(x - y).sum(0) @ w / (np.square(x).sum(0) @ w)))
        pairs = zip(self.expected, self.predict(), strict=True)
        divergences = [(p.exp() * (p - q)).sum(-1).mean() for p, q in pairs]
        return float(np.mean(divergences)), float(np.mean(errors))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("types", nargs="*", default=TYPES, metavar="TYPE")
    parser.add_argument("--draws", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.draws < 2:
        parser.error("the noise needs two draws or more")

    experiment = Experiment()
    for format in arguments.types:
        ours, theirs = (
            np.array([experiment.measure(encode, format, draw) for draw in range(arguments.draws)])
            for encode in (floatx_encoder, ggml.quantize)
        )
        kl, error = (ours / theirs).T
        print(
            f"{format:<8} KL {ours[:, 0].mean():.4f}, ggml {theirs[:, 0].mean():.4f}, "
            f"ratio {kl.mean():.3f} +- {kl.std(ddof=1) / len(kl) ** 0.5:.3f} "
            f"(unshuffled {kl[0]:.3f}); weighted error {error.mean():.3f} of ggml's",
            flush=True,
        )


if __name__ == "__main__":
    main()
