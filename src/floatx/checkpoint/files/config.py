"""What a checkpoint's JSON files say about its quantisation, and its config without that."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from floatx._base.errors import FormatError

from .stored import brief, read_json

CONFIG = "config.json"
_MODELOPT, _GPTQ, _AWQ = "hf_quant_config.json", "quantize_config.json", "quant_config.json"
_AUTO_ROUND = "quantization_config.json"
QUANTISATION_FILES = (_MODELOPT, _GPTQ, _AWQ, _AUTO_ROUND)
MISTRAL = "params.json"
SAVED_SECTION = {"open_with": "floatx.torch.load_model"}
"""The `quantization_config` of a folder whose tensors describe themselves."""
_SECTIONS = ("quantization_config", "compression_config")
_MLX = "quantization"
_REARRANGING = re.compile(
    r"(?<![a-z])(rotat|convrot|quarot|hadamard|transforms?(?![a-z])|swizzl|tiled|layout|nibble"
    r"|permut|shuffl|interleav|transpos|spars)"
)
_DEEPEST = 4
"""How far within one another the configs of a model's parts may lie."""


class Settings:
    """A JSON object in which null means absent, and neither case nor spaces matter in a word."""

    def __init__(self, values: dict[str, Any], place: object) -> None:
        self.values = {key: value for key, value in values.items() if value is not None}
        self.place = place
        self._asked: set[str] = set()

    def __bool__(self) -> bool:
        return bool(self.values)

    def word(self, key: str) -> str:
        return self._typed(key, str, "a string", "").strip().lower()

    def flag(self, key: str, default: bool = False) -> bool:
        return bool(self._typed(key, int, "true or false", default))

    def words(self, key: str) -> list[str]:
        words = self._typed(key, list, "a list of strings", [])
        if not all(isinstance(word, str) for word in words):
            raise self.error(key, "where a list of strings is expected")
        return words

    def section(self, key: str) -> "Settings":
        return Settings(self._typed(key, dict, "an object", {}), self.place)

    def sections(self) -> list["Settings"]:
        return [self.section(key) for key in self.values]

    def integers(self, key: str, count: int) -> tuple[int, ...] | None:
        """A list of `count` integers. One alone needs no list."""
        self._asked.add(key)
        if key not in self.values:
            return None
        value = self.values[key]
        numbers = value if isinstance(value, list) else [value]
        if len(numbers) != count or any(type(n) not in (int, float) or n % 1 for n in numbers):
            raise self.error(
                key, f"where {count} integer{'s are' if count > 1 else ' is'} expected"
            )
        return tuple(map(int, numbers))

    def integer(self, key: str) -> int | None:
        numbers = self.integers(key, 1)
        return numbers[0] if numbers else None

    def allow(self, key: str, *known: str) -> None:
        """Refuses any other word under `key`."""
        if self.word(key) not in ("", *known):
            raise self.error(key, f"which floatx does not read; it knows {', '.join(known)}")

    def require_understood(self) -> None:
        """Libraries add keys all the time, mostly about calibration. This refuses one that nobody
        has asked for and whose name says that it rearranges the weights."""
        for key, value in self.values.items():
            is_off = not value or str(value).lower() in ("false", "none")
            if key not in self._asked and not is_off and _REARRANGING.search(key.lower()):
                raise self.error(key, "which may rearrange the weights in a way unknown to floatx")

    def error(self, key: str, fault: str) -> FormatError:
        return FormatError(f"{self.place}: {key} is {brief(self.values.get(key))}, {fault}")

    def _typed(self, key: str, kind: type, noun: str, default: Any) -> Any:
        self._asked.add(key)
        value = self.values.get(key, default)
        if not isinstance(value, kind):
            raise self.error(key, f"where {noun} is expected")
        return value


def read_config(folder: Path) -> dict[str, Any] | None:
    return _read_if_there(folder / CONFIG)


def is_from_packed_model(config: dict[str, Any]) -> bool:
    return config.get("quantization_config") == SAVED_SECTION


def quantisation(folder: Path, config: dict[str, Any] | None) -> Settings:
    """The config's section on quantisation, with its gaps filled from the side files."""
    top = Settings(config or {}, folder / CONFIG)
    if is_from_packed_model(top.values):  # any side files are an earlier model's
        return Settings({}, top.place)
    found = [level.section(key) for key in _SECTIONS for level in (top, top.section("text_config"))]
    # MLX may leave the section of the model that it started from.
    found = [part.section(_MLX) for part in _levels(top) if _is_mlx(part.values)] + found
    others = (part.section(key) for part in _levels(top) for key in _SECTIONS)
    found += [section for section in others if "quant_method" in section.values]
    settings = next(filter(None, found), found[0])
    for name in QUANTISATION_FILES:
        side = Settings(_read_if_there(folder / name) or {}, folder / name)
        if name == _MODELOPT and side:
            values = {"quant_method": "modelopt", **side.section("quantization").values}
            side = Settings(values, side.place)
        _require_one_format(settings, side)
        place = settings.place if settings or not side else side.place
        settings = Settings(side.values | settings.values, place)
    return settings


def converted(config: dict[str, Any], dtype: str | None, depth: int = _DEEPEST) -> dict[str, Any]:
    """Without the quantisation of the source, and with the model's `dtype` if that changes."""
    parts = {key: converted(config[key], dtype, depth - 1) for key in _parts(config) if depth}
    stale = (*_SECTIONS, "expert_dtype", _MLX if _is_mlx(config) else None)
    result = {k: v for k, v in config.items() if k not in stale} | parts
    return result | {key: dtype for key in ("dtype", "torch_dtype") if dtype and key in config}


def converted_mistral(path: Path) -> dict[str, Any] | None:
    """Mistral's own config without its quantisation, or None if the file says nothing of that."""
    try:
        params = read_json(path)
    except FormatError:  # some other program's file of that name
        return None
    result = {k: v for k, v in params.items() if k not in (*_SECTIONS, "quantization")}
    return result if len(result) < len(params) else None


def json_file(value: dict[str, Any]) -> bytes:
    return json.dumps(value, indent=2).encode() + b"\n"


def _require_one_format(*sources: Settings) -> None:
    """Nothing in the tensors would show that the wrong one of two had been believed."""
    for keys in (("checkpoint_format", "format"), ("packing_format",)):
        if len(words := {source.word(key) for source in sources for key in keys} - {""}) > 1:
            places = " and ".join(str(source.place) for source in sources if source)
            raise FormatError(f"{places}: the format is given as each of {brief(sorted(words))}")


def _is_mlx(config: dict[str, Any]) -> bool:
    """Some models have a key of that name for their own ends."""
    section = config.get(_MLX)
    return isinstance(section, dict) and not section.keys().isdisjoint(("bits", "group_size"))


def _parts(config: dict[str, Any]) -> list[str]:
    """The keys of the configs of a model's parts, such as `llm_config`."""
    sections = (key for key, value in config.items() if isinstance(value, dict))
    return [key for key in sections if key.endswith("_config") and key not in _SECTIONS]


def _levels(config: Settings, depth: int = _DEEPEST) -> Iterator[Settings]:
    yield config
    for key in _parts(config.values) if depth else ():
        yield from _levels(config.section(key), depth - 1)


def _read_if_there(path: Path) -> dict[str, Any] | None:
    """A link to nothing is an error, not an absence."""
    return read_json(path) if path.exists() or path.is_symlink() else None
