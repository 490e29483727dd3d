"""Plans the conversion of a diffusers pipeline, as one of each component that has weights."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from floatx._base.dtypes import OUTPUTS
from floatx.checkpoint.contents import Contents
from floatx.checkpoint.files import config, side_files
from floatx.checkpoint.files.source import PIPELINE, subfolders_of_pipeline

from .output_files import OutputFile
from .plan import Plan, make_plan, side_file
from .targets.request import Request, is_matrix


def plan_pipeline(
    folder: Path,
    components: Mapping[str, Contents],
    destination: Path,
    to: Any,
    overrides: Mapping[str, Any] | None,
    **request: Any,
) -> Plan:
    shares = _shared_out(overrides or {}, components)
    for name, component in components.items():
        asked = Request(component.entries, to, shares[name])
        if formats := asked.formats - {*OUTPUTS}:
            raise ValueError(
                f"{folder} is a diffusers pipeline, which converts to {', '.join(OUTPUTS)}, "
                f"not to {asked.name if asked.mix else min(formats)}"
            )
    plans = {
        f"{name}/": make_plan(one, destination / name, to=to, overrides=shares[name], **request)
        for name, one in components.items()
    }
    copied, left_out = side_files.find(folder, set(components))
    copied.sort(key=lambda name: name == PIPELINE)

    def moved(prefix: str, files: list[OutputFile]) -> list[OutputFile]:
        return [file._replace(name=prefix + file.name) for file in files]

    return Plan(
        destination,
        is_folder=True,
        sources=[folder, *(path for plan in plans.values() for path in plan.sources)],
        models={prefix: plan.models[""] for prefix, plan in plans.items()},
        shards=[file for prefix, plan in plans.items() for file in moved(prefix, plan.shards)],
        rest=[file for prefix, plan in plans.items() for file in moved(prefix, plan.rest)]
        + [side_file(folder, name) for name in copied],
        inputs={p + name: file for p, plan in plans.items() for name, file in plan.inputs.items()},
        digests={p + name: one for p, plan in plans.items() for name, one in plan.digests.items()},
        left_out=[p + name for p, plan in plans.items() for name in plan.left_out] + left_out,
        notes=[f"{p}: {note}" for p, plan in plans.items() for note in plan.notes]
        + [
            f"{name}/ has no safetensors, so the result has no weights for it"
            for name in subfolders_of_pipeline(folder)
            if name not in components and (folder / name / config.CONFIG).exists()
        ],
    )


def _shared_out(
    overrides: Mapping[str, Any], components: Mapping[str, Contents]
) -> dict[str, dict[str, Any]]:
    """Each component's overrides. A pattern that starts as `vae/` does is for that one alone."""
    if not isinstance(overrides, Mapping) or not all(isinstance(p, str) for p in overrides):
        raise TypeError(f"overrides must map patterns to formats, not be {overrides!r}")
    shares: dict[str, dict[str, Any]] = {name: {} for name in components}
    for given, format in overrides.items():
        where, _, pattern = given.rpartition("/")
        matched = [
            name
            for name, component in components.items()
            if fnmatchcase(name, where or "*")
            and any(
                fnmatchcase(e.name, pattern) for e in component.entries.values() if is_matrix(e)
            )
        ]
        if not matched:
            raise ValueError(f"the pattern {given!r} matches no matrix's whole name")
        for name in matched:
            shares[name].setdefault(pattern, format)
    return shares
