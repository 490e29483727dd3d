"""Which of a model's parameters each of a checkpoint's quantised tensors stands for."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from floatx._base.arrays import Shape
from floatx._base.errors import FormatError
from floatx._ops.decode import dequantize
from floatx._qarray.qarray import QArray

from ._experts import FUSED, HALVES, Matrices, Projection
from ._products import DTYPES
from ._sites import Site, sites
from ._source import Source

_EXPERT = re.compile(
    r"(?P<parent>.+)\.(?:experts|switch_mlp)(?:\.(?P<number>\d+))?"
    r"\.(?P<role>gate_up_proj|(?:gate|up|down)_proj|w[123])(?P<suffix>\.weight)?"
)
_ROLES = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}


class Claim(NamedTuple):
    """The weights of one parameter."""

    pieces: dict[str, Matrices]
    """One, or experts' gate and up by those names. Their rows follow each other."""
    is_turned: bool = False
    """Whether they are the parameter's transpose."""

    @property
    def shape(self) -> Shape:
        """The parameter's."""
        shapes = [_shape(matrices) for matrices in self.pieces.values()]
        if len(shapes) == 1 and not self.is_turned:
            return shapes[0]
        *stack, rows, cols = shapes[0]
        rows *= len(shapes)
        return (*stack, cols, rows) if self.is_turned else (*stack, rows, cols)

    def decoded(self, dtype: torch.dtype) -> Tensor:
        def dense(matrices: Matrices) -> Tensor:
            if isinstance(matrices, QArray):
                return dequantize(matrices, dtype=DTYPES.get(dtype)).to(dtype)
            return torch.stack([dense(q) for q in matrices])

        first, *others = map(dense, self.pieces.values())
        whole = torch.cat([first, *others], -2) if others else first
        return whole.mT.contiguous() if self.is_turned else whole

    def pack(self, model: nn.Module, site: Site, activations: str) -> str | None:
        """Puts a packed layer in the site's place, or says why it cannot."""
        transposed, first = self.is_turned != site.is_transposed, next(iter(self.pieces.values()))
        if obstacle := site.obstacle:
            return obstacle
        if not site.is_experts:
            if transposed or not isinstance(first, QArray):
                return "it is quantised the other way round"
            site.pack(model, first, activations)
            return None
        if transposed and isinstance(first, QArray) and first.format == "mxfp4_transposed":
            pieces: Mapping[str, Matrices] = dict.fromkeys(self.pieces, _upright_mxfp4(first))
            transposed = False
        else:
            pieces = self.pieces
        dtype = site.parameter.dtype
        site.pack_experts(
            {role: Projection(m, transposed, activations, dtype) for role, m in pieces.items()}
        )
        return None


def sort_out(source: Source, skeleton: nn.Module) -> tuple[dict[str, Claim], dict[str, Tensor]]:
    """The claims and the dense tensors, under names that transformers takes."""
    found, rest = sites(skeleton), dict(source.tensors)
    claims: dict[str, Claim] = {}
    if module := next((site.uses[0].module for site in found if site.is_experts), None):
        claims |= _experts(rest, module, source.place)
    quantised = {name: q for name, q in rest.items() if isinstance(q, QArray)}
    turned = _turned(quantised, [s for s in found if s.is_transposed and not s.is_experts], source)
    claims |= {name: Claim({"weight": q}, name in turned) for name, q in quantised.items()}
    return claims, {name: tensor for name, tensor in rest.items() if name not in quantised}


def _experts(
    tensors: dict[str, Tensor | QArray], module: nn.Module, place: str
) -> Iterator[tuple[str, Claim]]:
    """Takes their weights out of `tensors`, however they are named and stacked. Dense ones go
    back, as transformers has them."""
    groups: dict[str, dict[str, list[re.Match[str]]]] = defaultdict(lambda: defaultdict(list))
    for match in filter(None, map(_EXPERT.fullmatch, tensors)):
        role = _ROLES.get(match["role"], match["role"])
        whole = FUSED if module.has_gate and role in HALVES else role
        groups[f"{match['parent']}.experts.{whole}"][role].append(match)
    for name, roles in groups.items():
        matches = [match for group in roles.values() for match in group]
        is_dense = not any(isinstance(tensors[match.string], QArray) for match in matches)
        if is_dense and all(match["number"] or match.string == name for match in matches):
            continue
        is_turned = module.is_transposed and any(m["suffix"] or m["number"] for m in matches)
        pieces = {role: _matrices(roles[role], tensors, place) for role in sorted(roles)}
        if tuple(pieces) != (name.rpartition(".")[2],):
            is_pair = tuple(pieces) == HALVES and len(set(map(_shape, pieces.values()))) == 1
            if not (is_pair and module.is_concatenated and is_turned == module.is_transposed):
                raise FormatError(f"{place}: {' and '.join(pieces)} do not make up {name!r}")
        claim = Claim(pieces, is_turned)
        if is_dense:
            tensors[name] = claim.decoded(torch.float32)
        else:
            yield name, claim


def _matrices(
    matches: list[re.Match[str]], tensors: dict[str, Tensor | QArray], place: str
) -> Matrices:
    """A dense one among them becomes a QArray too."""
    taken = {match["number"]: tensors.pop(match.string) for match in matches}
    found = {
        n: t if isinstance(t, QArray) else QArray(t, DTYPES.get(t.dtype)) for n, t in taken.items()
    }
    if len(matches) == 1 and None in found and found[None].ndim == 3:
        return found[None]
    numbers, shapes = [str(n) for n in range(len(matches))], {q.shape for q in found.values()}
    if found.keys() != set(numbers) or len(shapes) > 1 or len(shapes.pop()) != 2:
        raise FormatError(
            f"{place}: {matches[0].string!r} and its like are not one matrix for each expert"
        )
    return [found[number] for number in numbers]


def _turned(quantised: Mapping[str, QArray], conv1ds: list[Site], source: Source) -> set[str]:
    """Libraries that quantise a Conv1D turn it upright. A square one follows the others."""
    shapes = {
        name: site.parameter.shape
        for site in conv1ds
        for name in (site.name, site.name.partition(".")[2])
        if name in quantised
    }
    squares = {name for name, (rows, cols) in shapes.items() if rows == cols}
    turned = {name for name, shape in shapes.items() if quantised[name].shape == shape[::-1]}
    verdicts = {name in turned for name in shapes.keys() - squares}
    if source.is_upright and not verdicts:
        return turned
    if squares and len(verdicts) != 1:
        raise FormatError(
            f"{source.place}: {min(squares)!r} is square, and may be transposed or not"
        )
    return turned if True in verdicts else set()


def _shape(matrices: Matrices) -> Shape:
    return matrices.shape if isinstance(matrices, QArray) else (len(matrices), *matrices[0].shape)


def _upright_mxfp4(q: QArray) -> QArray:
    """gpt-oss stores its experts' transposes, which are plain MXFP4."""
    return QArray(q.data, "mxfp4", scale=q.scale)
