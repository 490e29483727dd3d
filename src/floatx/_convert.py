"""The verb that converts a checkpoint."""

import os
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from floatx._interop.runtime import thread_count
from floatx.calibrate.wish import Wish
from floatx.checkpoint import models
from floatx.checkpoint.contents import read_contents
from floatx.checkpoint.convert.budget import Budget
from floatx.checkpoint.convert.cluster import check_client
from floatx.checkpoint.convert.destination import Destination, require_free
from floatx.checkpoint.convert.pipeline import plan_pipeline
from floatx.checkpoint.convert.plan import FILE_SUFFIXES, make_plan
from floatx.checkpoint.convert.run import carry_out
from floatx.checkpoint.convert.sizes import in_bytes
from floatx.checkpoint.convert.summary import Summary
from floatx.checkpoint.convert.targets import check_formats
from floatx.checkpoint.convert.targets.request import formats_named, target
from floatx.checkpoint.files import hub
from floatx.checkpoint.files.imatrix import read as read_imatrix
from floatx.checkpoint.files.source import components, fetch


def convert(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    to: Any = None,
    mix: str | None = None,
    overrides: Mapping[str, Any] | None = None,
    imatrix: str | os.PathLike[str] | None = None,
    calibrate: bool | str | os.PathLike[str] | None = None,
    calibration_tokens: int | None = None,
    size: int | str | None = None,
    bits: float | None = None,
    save_imatrix: str | os.PathLike[str] | None = None,
    split_max_size: int | str | None = None,
    config: Mapping[str, Any] | None = None,
    pre_tokenizer: str | None = None,
    dry_run: bool = False,
    allow_unscaled: bool = False,
    threads: int | None = None,
    client: Any = None,
    progress: Callable[[int, int], object] | None = None,
) -> Summary:
    """Writes a checkpoint in another format. If it is interrupted, the same call resumes it.

    Args:
        source: Anything that `load` takes, or for a folder a whole diffusers pipeline.
        destination: A new or empty folder, or a new `.safetensors` or `.gguf` file. While one
            conversion writes to it, another is refused. A Hugging Face model becomes a `.gguf`
            file that llama.cpp runs, and a GGUF model a folder that transformers loads.
        to: bfloat16, float16 or float32, where tensors stored as float32 stay so; for a folder
            fp8, fp8_dynamic, nvfp4, mxfp4, w4a16, or mlx2 to mlx8 (there is no 7); or for a GGUF
            file any GGUF type that floatx encodes. By default bfloat16, or to and from GGUF
            float16 where that loses less.
        mix: In place of `to`, one of llama-quantize's mixes of types for a GGUF file, such as
            "Q4_K_M". `to` also takes those names that are not types.
        overrides: From shell-style patterns to the format, or "keep", of the matrices whose names
            they match. The first match decides.
        imatrix: A file of llama.cpp's importance for each column, to encode GGUF types with.
        calibrate: A text file, or True for text that the model writes itself. The model is run on
            it, and each matrix is encoded so as to change its predictions least. It needs PyTorch.
        calibration_tokens: How many of them to use; by default 16,384 to 32,768, by the model's
            width.
        size: In place of `to` and `mix`, the most bytes, or such as "4GB", for a GGUF file. Each
            tensor gets the type that serves the model best. It implies `calibrate`.
        bits: The same, as bits of the file for each of the model's values.
        save_imatrix: A new file, for the importance matrix that calibration finds.
        split_max_size: The most bytes, or such as "4GB", in each part of a GGUF file or each shard
            of a folder that is made from one.
        config: Settings that take the place of config.json's, on the way to GGUF or back.
        pre_tokenizer: llama.cpp's name for the rules that split a text, if floatx cannot tell it.
        dry_run: Make every check that precedes writing, and write nothing. With `size` or `bits`
            it runs the model, to choose the types.
        allow_unscaled: As in `load`.
        threads: The most threads that compute; by default `cpu_info().threads`.
        client: A Dask client, whose workers see both paths and share the shards among them.
        progress: Called now and then with the bytes done and the bytes in all. With calibration,
            the two count work in no particular unit.
    """
    thread_count(threads)
    if client is not None:
        check_client(client)
    if not (progress is None or callable(progress)):
        raise TypeError(f"progress must be a function, not {type(progress).__name__}")
    to, budget = target(to, mix), Budget.of(size, bits)
    out, amendments = Path(destination), models.Amendments.checked(config, pre_tokenizer)
    wish = Wish.of(calibrate, calibration_tokens, budget, save_imatrix)
    split = None if split_max_size is None else in_bytes(split_max_size, "split_max_size")
    if wish:
        to = wish.check(to, imatrix, out, split is not None)
    if out.suffix.lower() == ".gguf" and not os.path.exists(source):
        _refuse_early(source, out, to, overrides, imatrix, amendments, split)
    path = fetch(source, out)
    read = partial(read_contents, allow_unscaled=allow_unscaled, as_model=True)
    request: dict[str, Any] = {"to": to, "overrides": overrides, "imatrix": imatrix}
    request |= {"amendments": amendments, "split": split, "calibrates": wish is not None}
    if out.suffix.lower() not in FILE_SUFFIXES and (names := components(path)):
        plan = plan_pipeline(path, {name: read(path / name) for name in names}, out, **request)
    else:
        plan = make_plan(read(path), out, **request)
    report, job = progress or (lambda *_: None), None
    if wish:
        from floatx.calibrate.job import Job

        job = Job(wish, plan, path, amendments, threads, report)
        plan, report = job.first_plan, job.report_writing
    place = Destination(plan)
    for warning in (w for model in plan.models.values() for w in model.choices.warnings):
        warnings.warn(warning, stacklevel=2)
    if dry_run:
        return (job.rehearse() if job else plan).summary({})
    return carry_out(plan, place, threads, client, report, job.prepare if job else None)


def _refuse_early(
    source: str | os.PathLike[str],
    out: Path,
    to: Any,
    overrides: Mapping[str, Any] | None,
    imatrix: str | os.PathLike[str] | None,
    amendments: models.Amendments,
    split: int | None,
) -> None:
    """What can be refused of a model on the Hub is, before its weights are downloaded."""
    check_formats(formats_named(to, overrides or {}), ".gguf", True, imatrix is not None)
    if imatrix is not None:
        read_imatrix(imatrix)
    if not split:
        require_free(out)
    models.describe(hub.download(source, only=[*models.FILES]), amendments)
