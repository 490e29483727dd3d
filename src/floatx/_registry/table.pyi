from typing import Any

FORMATS: list[dict[str, Any]]
VARIANTS: list[tuple[str, str, str, str]]
SCALE_RULES: dict[str, str]
MAX_AXES: int
