"""The verbs for files. What they need is imported on first use, to keep `import floatx` quick."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._checkpoint import Checkpoint
    from ._plan import Summary

__all__ = ["convert", "load", "save"]


def load(
    path: str | os.PathLike[str], *, raw: bool = False, allow_unscaled: bool = False
) -> Checkpoint:
    """Opens a checkpoint as a read-only mapping from names to tensors, with `.metadata`.

    Only headers are read. A quantised weight comes as one QArray, under the name that it has in
    the dense model, and any other tensor as a NumPy array. Both are views of the mapped file.

    Args:
        path: A safetensors or GGUF file, a Hugging Face folder, or the id of a model on the Hub.
        raw: Give the tensors of a safetensors checkpoint as stored, with scales apart from codes.
        allow_unscaled: Take 1 for the scale of an FP8 weight that ought to have one and has not.
    """
    from ._checkpoint import open_checkpoint

    return open_checkpoint(path, raw=raw, allow_unscaled=allow_unscaled)


def save(
    path: str | os.PathLike[str],
    tensors: Mapping[str, Any],
    *,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Writes QArrays and plain arrays to a safetensors file, which `load` maps back unchanged.

    The file appears whole or not at all, and replaces any other at `path`.
    """
    from ._saved import write

    write(path, tensors, metadata or {})


def convert(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    to: Any = "bfloat16",
    overrides: Mapping[str, Any] | None = None,
    imatrix: str | os.PathLike[str] | None = None,
    dry_run: bool = False,
    allow_unscaled: bool = False,
    threads: int | None = None,
    client: Any = None,
    progress: Callable[[int, int], object] | None = None,
) -> Summary:
    """Writes a checkpoint in another format. If it is interrupted, the same call resumes it.

    Args:
        source: Anything that `load` takes.
        destination: A new or empty folder, or a new `.safetensors` or `.gguf` file.
        to: bfloat16, float16 or float32, where tensors stored as float32 stay so; fp8 or nvfp4 for
            a Hugging Face folder; or for a GGUF file any GGUF type that floatx encodes.
        overrides: From shell-style patterns to the format, or "keep", of the matrices whose names
            they match. The first match decides.
        imatrix: A file of llama.cpp's importance for each column, to encode GGUF types with.
        dry_run: Make every check that precedes writing, and write nothing.
        allow_unscaled: As in `load`.
        threads: The most threads that compute; by default `cpu_info().threads`.
        client: A Dask client, whose workers see both paths and share the shards among them.
        progress: Called now and then with the bytes done and the bytes in all.
    """
    from .._runtime import thread_count
    from ._checkpoint import open_checkpoint
    from ._convert import carry_out
    from ._destination import Destination
    from ._plan import make_plan

    thread_count(threads)
    checkpoint = open_checkpoint(source, raw=False, allow_unscaled=allow_unscaled, as_model=True)
    plan = make_plan(checkpoint, destination, to=to, overrides=overrides, imatrix=imatrix)
    target = Destination(plan)
    if dry_run:
        return plan.summary({})
    return plan.summary(carry_out(plan, target, threads, client, progress or (lambda *_: None)))
