"""Sizes of files, as people write them."""

import operator
import re
from decimal import Decimal
from typing import Any

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE | re.ASCII)


def in_bytes(size: Any, name: str) -> int:
    """A bare number is bytes. "4G" and "4GB" are decimal, as in llama.cpp, and "4GiB" binary."""
    if not isinstance(size, str):
        if isinstance(size, bool) or not hasattr(size, "__index__"):
            raise TypeError(f'{name} must be an integer or such as "4GB", not {size!r}')
        count = operator.index(size)
    elif found := _SIZE.fullmatch(size):
        power = " kmgt".index((found[2] or " ").lower())
        count = int(Decimal(found[1]) * (1024 if found[3] else 1000) ** power)
    else:
        count = 0
    if count <= 0:
        raise ValueError(f"{name} must be a positive size, such as 500MB or 4GB, not {size!r}")
    return count
