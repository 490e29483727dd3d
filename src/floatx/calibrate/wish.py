"""What the user asks of calibration. It is checked before PyTorch is loaded or a model fetched."""

import importlib.util
import os
import re
from numbers import Integral
from pathlib import Path
from typing import Any, NamedTuple

from floatx.checkpoint.convert.budget import START, Budget
from floatx.checkpoint.convert.destination import is_unfinished, require_free

FEWEST_TOKENS, _MOST_TOKENS = 2048, 1 << 22


class Wish(NamedTuple):
    text: Path | None
    """None for the model's own."""
    n_tokens: int | None
    budget: Budget | None
    imatrix: Path | None
    """To write."""

    @classmethod
    def of(
        cls, calibrate: Any, n_tokens: Any, budget: Budget | None, imatrix: Any
    ) -> "Wish | None":
        """From `convert`'s arguments. None if they ask for no calibration."""
        if not isinstance(calibrate, bool | str | os.PathLike | None):
            raise TypeError(f"calibrate must be True or a text file's path, not {calibrate!r}")
        if calibrate is False or (calibrate is None and not budget):
            if budget or n_tokens is not None or imatrix is not None:
                raise ValueError(
                    "a size, calibration tokens and a saved importance matrix all need calibration"
                )
            return None
        if not isinstance(imatrix, str | os.PathLike | None):
            raise TypeError(f"save_imatrix must be a path, not {imatrix!r}")
        if not isinstance(n_tokens, Integral | None):
            raise TypeError(f"calibration_tokens must be an integer, not {n_tokens!r}")
        if n_tokens is not None and not FEWEST_TOKENS <= int(n_tokens) <= _MOST_TOKENS:
            raise ValueError(
                f"calibration takes {FEWEST_TOKENS:,} to {_MOST_TOKENS:,} tokens, not {n_tokens:,}"
            )
        text = None if calibrate is None or calibrate is True else Path(calibrate)
        return cls(
            text,
            None if n_tokens is None else int(n_tokens),
            budget,
            None if imatrix is None else Path(imatrix),
        )

    def check(self, to: Any, imatrix: Any, destination: Path, is_split: bool) -> Any:
        """That it goes with the other arguments. Returns the format or mix to plan with."""
        if imatrix is not None:
            raise ValueError("calibration, which a size implies, takes no importance matrix")
        if self.budget and to is not None:
            raise ValueError("a size chooses the types, so it takes no format or mix")
        if self.budget and destination.suffix.lower() != ".gguf":
            raise ValueError("only a new .gguf file can be given a size")
        if to is None and not self.budget:
            raise ValueError("calibration is for quantising; give a format, a mix or a size")
        if self.text and self.text.is_dir():
            raise IsADirectoryError(f"{self.text} is a folder, where a text file is expected")
        if self.text:
            self.text.stat()
        self._check_outputs(destination, is_split)
        if not all(map(importlib.util.find_spec, ("torch", "transformers"))):
            raise ImportError("calibration needs PyTorch and transformers; install floatx[torch]")
        return START if self.budget else to

    def _check_outputs(self, destination: Path, is_split: bool) -> None:
        """The names of a file's parts are not known until its types are."""
        home = destination.resolve()
        part = re.compile(rf"{re.escape(home.stem)}-\d{{5}}-of-\d{{5}}{re.escape(home.suffix)}")
        path = self.imatrix and self.imatrix.resolve()
        if path and (path.is_relative_to(home) or part.fullmatch(path.name)):
            raise ValueError(f"the importance matrix must lie apart from the model, not at {path}")
        if is_unfinished(destination):
            return
        if path:
            require_free(path)
        if self.budget and is_split:
            require_free(destination)
            for found in home.parent.glob("*-of-*"):
                if part.fullmatch(found.name):
                    require_free(found)
