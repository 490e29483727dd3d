"""A packed cache for transformers, and the attention that reads it.

A model hands its new keys and values to the cache, and the cache's answer to its attention. Here
that answer is no tensor but the `NewTokens` themselves, by which attention finds the layer.
"""

import functools
import sys
from typing import Any

import torch
import transformers
from transformers.cache_utils import get_layer_types_and_kwargs

from floatx._ops.attention.cache import KVCache

from ._cache_layer import Layer, NewTokens

_LAYER_TYPES = ("full_attention", "sliding_attention", "chunked_attention")
_USUAL = {"floatx_sdpa": "sdpa", "floatx_eager": "eager"}


class Cache(transformers.Cache):
    """Holds a decoder's keys and values packed, in a `floatx.KVCache` for each layer.

    It switches the model to floatx's attention, which passes any other cache on to the model's own.

    Args:
        model: A transformers model. Each layer's cache lives where its keys come from.
        format: As in `KVCache`.
        options: Its `value_format`, `sinks` and `recent`.
    """

    __module__ = "floatx.torch"

    def __init__(self, model: Any, format: Any = "tcq3", **options: Any) -> None:
        if unknown := options.keys() - {"value_format", "sinks", "recent"}:
            raise TypeError(f"Cache takes no {min(unknown)}=")
        KVCache(1, 32, format, **options)  # checks them
        decoder = _decoder(model)
        kinds, settings = get_layer_types_and_kwargs(decoder.config.get_text_config(decoder=True))
        if others := set(kinds) - set(_LAYER_TYPES):
            which = "with no keys of their own" if "dummy" in others else f"of {min(others)}"
            raise ValueError(f"the model has layers {which}, which Cache cannot hold")
        _switch_attention(decoder)
        windows = (setting.get("sliding_window") for setting in settings)
        super().__init__([Layer({"format": format, "window": w, **options}) for w in windows])

    @property
    def is_initialized(self) -> bool:
        """By this, models such as PaliGemma tell the prompt from later calls."""
        return any(layer.is_initialized for layer in self.layers)

    @property
    def nbytes(self) -> int:
        """The memory of all layers' keys and values."""
        return sum(layer.tokens.nbytes for layer in self.layers if layer.tokens is not None)


def _decoder(model: Any) -> Any:
    """The part that has the cache: not PEFT's wrapper, nor a vision tower."""
    if not hasattr(model, "get_decoder"):
        raise TypeError(f"model must be a transformers model, not {type(model).__name__}")
    if model.config.is_encoder_decoder:
        raise ValueError("Cache is for decoders, and the model has an encoder too")
    decoder = model.get_decoder()
    return decoder if isinstance(decoder, transformers.PreTrainedModel) else model


def _switch_attention(decoder: Any) -> None:
    usual = decoder.config._attn_implementation
    if usual in _USUAL:
        return
    if usual not in _USUAL.values():
        raise ValueError(f"the model's attention is {usual!r}, and Cache needs 'sdpa' or 'eager'")
    if not decoder._can_set_attn_implementation():
        raise ValueError(f"{type(decoder).__name__} does not let its attention be replaced")
    decoder.set_attn_implementation(f"floatx_{usual}")


def _attention(
    usual: str, module: Any, query: torch.Tensor, key: Any, value: Any, *args: Any, **options: Any
) -> Any:
    eager = getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
    own = transformers.AttentionInterface().get_interface(usual, eager)
    if not isinstance(key, NewTokens):
        return own(module, query, key, value, *args, **options)
    layer, keys, values = key.layer, key.keys, key.values
    mask = args[0] if args else options.get("attention_mask")
    if layer.get_seq_length():
        return layer.attend(query, keys, values, mask, options), None
    result = own(module, query, keys, values, *args, **options)
    layer.take_prompt(keys, values, mask)
    return result


for _name, _usual in _USUAL.items():
    transformers.AttentionInterface.register(_name, functools.partial(_attention, _usual))
    _masks = transformers.AttentionMaskInterface
    _masks.register(_name, _masks()[_usual])
