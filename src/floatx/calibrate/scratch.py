"""What calibration keeps on the disk, so that another run can carry on."""

from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from floatx.checkpoint.load import load
from floatx.checkpoint.save import save

Tensors = Mapping[str, Tensor]


class Scratch:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def path(self, name: str) -> Path:
        return self._folder / f"{name}.safetensors"

    def write(self, name: str, tensors: Tensors) -> None:
        """Whole or not at all."""
        save(self.path(name), {key: tensor.cpu() for key, tensor in tensors.items()})

    def read(self, name: str) -> Tensors:
        """Nothing, if it has not been written."""
        stored = load(self.path(name)) if self.path(name).exists() else {}
        return {key: torch.from_numpy(np.array(array)) for key, array in stored.items()}

    def kept(self, name: str, compute: Callable[[], Tensors]) -> Tensors:
        if not self.path(name).exists():
            self.write(name, compute())
        return self.read(name)
