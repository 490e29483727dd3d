"""What a tensor's name tells of its place in a model."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import Protocol, TypeVar

_NUMBER = re.compile(r"(?<![^.])[0-9]{1,9}(?![^.])")


class _HasName(Protocol):
    @property
    def name(self) -> str: ...


Named = TypeVar("Named", bound=_HasName)


def kind_of(name: str) -> str:
    """With * for the number of a layer or an expert: `blk.*.attn_q.weight`."""
    return _NUMBER.sub("*", name)


def layer_of(name: str) -> int | None:
    number = _NUMBER.search(name)
    return int(number[0]) if number else None


def folded(
    items: Iterable[Named], trait: Callable[[Named], Hashable] = lambda _: None
) -> list[list[Named]]:
    """Groups of one kind and one `trait`. Those of a kind follow each other."""
    kinds: dict[str, dict[Hashable, list[Named]]] = defaultdict(lambda: defaultdict(list))
    for item in items:
        kinds[kind_of(item.name)][trait(item)].append(item)
    return [group for groups in kinds.values() for group in groups.values()]
