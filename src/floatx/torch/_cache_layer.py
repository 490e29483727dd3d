"""One layer of a packed cache: a KVCache under transformers' names and masks."""

from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from transformers.cache_utils import CacheLayerMixin

from floatx._ops.attention.cache import SINKS, KVCache
from floatx._ops.attention.verb import attention

from ._threads import threads_for

_ENCODING_COST = 64  # of a value, in multiplications
_MISUSE = (
    "the model reads its cache's keys and values as tensors, and a packed cache has none. Either "
    "Cache was made for another model, or the model changes them before its attention"
)


@dataclass
class NewTokens:
    layer: "Layer"
    keys: torch.Tensor
    values: torch.Tensor

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(_MISUSE)

    def __getitem__(self, index: Any) -> NoReturn:
        raise TypeError(_MISUSE)

    @classmethod
    def __torch_function__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(_MISUSE)


class Layer(CacheLayerMixin):
    is_croppable = True
    supports_early_init = False

    def __init__(self, options: dict[str, Any]) -> None:
        self.options, self.is_sliding = options, options["window"] is not None
        self.reset()

    # ---- What transformers asks of a layer ----

    @property
    def is_initialized(self) -> bool:
        return self.tokens is not None

    @property
    def keys(self) -> None:
        """None would tell a model that the layer is empty, and it might then skip the layer."""
        if self.is_initialized:
            raise TypeError(_MISUSE)

    values = keys

    def reset(self) -> None:
        self.tokens: KVCache | None = None
        self.columns: torch.Tensor | None = None
        """After a padded prompt, the column of the mask for each of the first tokens held."""

    def lazy_initialization(self, keys: torch.Tensor, values: torch.Tensor) -> None:
        """It waits for the prompt."""

    def update(self, keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        new = NewTokens(self, keys, values)
        return new, new

    def get_seq_length(self) -> int:
        return 0 if self.tokens is None else len(self.tokens)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def get_max_length(self) -> int:
        return -1

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError(f"crop takes minus the tokens to remove, not {tokens_to_remove}")
        n = self.get_seq_length() + int(tokens_to_remove)
        if n <= 0 or self.tokens is None:
            self.reset()
        elif self.columns is not None and n < self.columns.shape[-1]:
            raise ValueError(f"a padded prompt cannot be cropped to {n} tokens; reset the cache")
        else:
            self.tokens.crop(n)

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        if self.tokens is not None:
            chosen = torch.arange(self.tokens.shape[0], device=self.device)[
                torch.as_tensor(indices, device=self.device)
            ]
            self.tokens.select(chosen)
            self.columns = None if self.columns is None else self.columns[chosen]

    reorder_cache = batch_select_indices

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.tokens is not None:
            self.batch_select_indices(torch.arange(self.tokens.shape[0]).repeat_interleave(repeats))

    # ---- What attention asks ----

    def take_prompt(self, keys: torch.Tensor, values: torch.Tensor, mask: Any) -> None:
        tokens = KVCache(keys.shape[:-2], keys.shape[-1], like=keys, **self.options)
        columns, n_sinks = None, self.options.get("sinks", SINKS)
        if mask is not None and not self.is_sliding:
            sources, columns = _without_padding(mask.expand(len(keys), -1, -1, -1), n_sinks)
            if columns is not None:
                keys, values = (
                    x.take_along_dim(sources[:, None, :, None], 2) for x in (keys, values)
                )
        tokens.append(keys, values, threads=threads_for(_ENCODING_COST * keys.numel()))
        self.tokens, self.columns, self.device = tokens, columns, keys.device

    def attend(
        self,
        query: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        mask: torch.Tensor | None,
        options: dict[str, Any],
    ) -> torch.Tensor:
        """Appends the new tokens, which see one another exactly. Gives `[batch, n, heads, d]`."""
        tokens, sinks = self.tokens, options.get("s_aux")
        assert tokens is not None
        if options.get("dropout") or options.get("position_bias") is not None:
            raise ValueError("a packed cache has no attention with dropout or a position_bias")
        if mask is not None and self.columns is not None:
            mask, columns = mask.expand(len(query), -1, -1, -1), self.columns[:, None, None]
            mask = torch.cat([mask.take_along_dim(columns, 3), mask[..., columns.shape[3] :]], 3)
        n_past = len(tokens)
        how: dict[str, Any] = {
            "scale": options.get("scaling"),
            "softcap": options.get("softcap"),
            "threads": threads_for(
                2 * query.numel() * min(n_past, self.options["window"] or n_past)
            ),
        }
        if keys.shape[2] == 1 and sinks is None:
            tokens.append(keys, values, threads=1)
            result = tokens.attend(query, mask=mask, dtype=query.dtype, **how)
        else:
            past, new = (None, None) if mask is None else (mask[..., :n_past], mask[..., n_past:])
            parts = [
                tokens.attend(query, mask=past, return_lse=True, **how),
                attention(query, keys, values, mask=new, return_lse=True, **how),
            ]
            tokens.append(keys, values, threads=threads_for(_ENCODING_COST * keys.numel()))
            result = _joined(parts, sinks).to(query.dtype)
        if torch.is_grad_enabled():
            result = _WithoutGradient.apply(result, query, keys, values)
        return result.transpose(1, 2).contiguous()


def _without_padding(mask: torch.Tensor, n_sinks: int) -> tuple[Any, torch.Tensor | None]:
    """For each token to hold, the prompt's token to take, and for the first ones a mask's column.

    A sequence's first tokens are outliers that must stay exact, so they move before its padding.
    The padding stays hidden, and takes copies of later tokens, which do not skew a tile's mean.
    """
    n = mask.shape[-1]
    is_seen = mask if mask.dtype == torch.bool else mask > torch.finfo(mask.dtype).min
    n_padding = is_seen.any(dim=(1, 2)).byte().argmax(1, keepdim=True).clamp(max=n - n_sinks - 1)
    if n_padding.max() <= 0:
        return None, None
    place, first_kept = torch.arange(n, device=mask.device), n_padding + n_sinks
    is_hidden = (place >= n_sinks) & (place < first_kept)
    moved = torch.where(place < n_sinks, place + n_padding, place)
    sources = torch.where(is_hidden, first_kept + place % (n - first_kept), moved)
    return sources, moved.masked_fill(is_hidden, 0)[:, : first_kept.max()]


def _joined(parts: list[tuple[torch.Tensor, torch.Tensor]], sinks: Any) -> torch.Tensor:
    """Attention on all the parts' tokens. `sinks` are a score for each head, with no value."""
    (first, first_lse), (second, second_lse) = parts
    total = torch.logaddexp(first_lse, second_lse)
    if sinks is not None:
        total = torch.logaddexp(total, sinks.detach()[:, None])
    total = total.masked_fill(total.isneginf(), 0)
    shares = [(lse - total).exp()[..., None] for lse in (first_lse, second_lse)]
    return first * shares[0] + second * shares[1]


class _WithoutGradient(torch.autograd.Function):
    """Makes `backward` fail, where it would otherwise pass over attention."""

    @staticmethod
    def forward(context: Any, result: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        return result.clone()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> None:
        raise RuntimeError("attention on a packed cache has no gradient; train without the cache")
