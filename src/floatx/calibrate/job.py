"""Calibration's part in a conversion: text, survey, types, and then the matrices themselves."""

import hashlib
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from torch import Tensor

from floatx._base.errors import FormatError
from floatx.checkpoint import models
from floatx.checkpoint.convert.budget import Sizing
from floatx.checkpoint.convert.destination import require_free
from floatx.checkpoint.convert.encoded import Encoded
from floatx.checkpoint.convert.plan import Plan
from floatx.checkpoint.convert.run import Progress
from floatx.checkpoint.convert.write import require_unchanged
from floatx.checkpoint.files import imatrix

from . import passages
from .costs import costs
from .fitting import fit
from .network import Network
from .scratch import Scratch, Tensors
from .settings import running
from .stage import Stage, homes
from .survey import Survey, survey
from .text import tokenizer_of
from .wish import Wish

_SHARES = {"text": 2500, "survey": 3000, "types": 2500, "matrices": 5500, "writing": 200}
"""Of the work, in order."""
_OWN_TEXT = "the model's own text"
_ADVICE = "calibrate on fewer tokens"


class Job:
    """Making one checks the model and the text, and runs nothing."""

    def __init__(
        self,
        wish: Wish,
        plan: Plan,
        source: Path,
        amendments: models.Amendments,
        threads: int | None,
        progress: Progress,
    ) -> None:
        if not any(isinstance(o, Encoded) for o in plan.choices.outputs) and not wish.budget:
            raise ValueError("calibration is for quantising, and no tensor would be encoded")
        self._wish, self._threads, self._progress = wish, threads, progress
        try:
            outline = models.outline(plan.models[""].checkpoint, amendments)
        except FormatError as error:
            raise FormatError(
                f"a model that does not convert to GGUF and back cannot be calibrated: {error}"
            ) from None
        with running(threads, _ADVICE):
            self._network, self._tokenizer = Network(outline, str(source)), tokenizer_of(source)
        homes(plan, self._network)
        self._shape = passages.shape_for(outline.model, wish.n_tokens)
        self._given, text = None, _OWN_TEXT
        if wish.text:
            self._given = passages.from_file(wish.text, self._tokenizer, outline.model, self._shape)
            text = hashlib.sha256(self._given.numpy()).hexdigest()[:16]
            self._shape = self._given.shape[0], self._shape[1]
        n_tokens = self._shape[0] * self._shape[1]
        for note in _shortages(n_tokens, wish.n_tokens, passages.widest_input(outline.model)):
            plan.choices.warn(note)
            plan.notes.append(note)

        self._sizing = Sizing(plan, wish.budget) if wish.budget else None
        n_bytes = self._sizing.n_bytes if self._sizing else plan.nbytes
        plan = self._sizing.smallest if self._sizing else plan
        options = {"calibrate": text, "tokens": n_tokens, "size": n_bytes}
        self.first_plan = plan._replace(
            options=plan.options | options,
            scratch_bytes=2 * n_bytes - plan.nbytes + 16 * n_tokens * outline.model.width,
        )
        """What `prepare` will revise. With a size, its types are not yet those to be written."""
        idle = {"text": wish.text, "types": not wish.budget}
        self._shares = {step: share for step, share in _SHARES.items() if not idle.get(step)}

    def rehearse(self) -> Plan:
        """The plan for a dry run."""
        if not self._sizing:
            return self.first_plan
        del self._shares["matrices"], self._shares["writing"]
        with tempfile.TemporaryDirectory() as folder, self._running(Path(folder)):
            return self._typed()

    def prepare(self, folder: Path) -> Plan:
        with self._running(folder):
            self._save_imatrix(folder / "imatrix-begun")
            stage = Stage(self._typed(), self._network, self._scratch)
            report = self._reporter("matrices")
            fit(self._network, self._passages, self._survey, stage, self._scratch, report)
        require_unchanged(set(self.first_plan.inputs.values()))
        return stage.plan()

    def report_writing(self, done: int, total: int) -> None:
        self._reporter("writing")(done / total)

    def _save_imatrix(self, mark: Path) -> None:
        """`mark` tells a later run that the file is this job's."""
        if path := self._wish.imatrix:
            found = self._survey
            if not mark.exists():
                require_free(path)
                mark.touch()
            sums = {n: (s.numpy(), found.counts[n].numpy()) for n, s in found.squares.items()}
            path.parent.mkdir(parents=True, exist_ok=True)
            imatrix.write(path, sums, str(self._wish.text or _OWN_TEXT), self._shape)

    @contextmanager
    def _running(self, folder: Path) -> Iterator[None]:
        self._scratch = Scratch(folder)
        with running(self._threads, _ADVICE):
            self._network.weights.require_finite()
            yield

    def _reporter(self, step: str) -> Callable[[float], object]:
        shares = [*self._shares.values()]
        before = sum(shares[: [*self._shares].index(step)])
        return lambda part: self._progress(before + int(part * self._shares[step]), sum(shares))

    @cached_property
    def _passages(self) -> Tensor:
        def write() -> Tensors:
            report = self._reporter("text")
            return {"tokens": passages.written(self._network, self._tokenizer, self._shape, report)}

        return self._scratch.kept("text", write)["tokens"] if self._given is None else self._given

    @cached_property
    def _survey(self) -> Survey:
        def measure() -> Tensors:
            found = survey(self._network, self._passages, self._reporter("survey"))._asdict()
            return {f"{part}/{n}": t for part, named in found.items() for n, t in named.items()}

        found = Survey({}, {}, {}, {}, {})
        for key, tensor in self._scratch.kept("survey", measure).items():
            part, name = key.split("/")
            getattr(found, part)[name] = tensor
        return found

    def _typed(self) -> Plan:
        if not (sizing := self._sizing):
            return self.first_plan

        def measure() -> Tensors:
            report = self._reporter("types")
            return costs(self._network, self._passages, self._survey, sizing.candidates, report)

        return sizing.best({n: c.numpy() for n, c in self._scratch.kept("costs", measure).items()})


def _shortages(n_tokens: int, n_asked: int | None, widest: int) -> Iterator[str]:
    if n_asked and n_tokens < n_asked:
        yield f"the text gives only {n_tokens:,} of the {n_asked:,} tokens"
    if n_tokens < widest:
        yield (
            f"{n_tokens:,} tokens are few for matrices of {widest:,} columns; "
            f"{2 * widest:,} would give a better model"
        )
