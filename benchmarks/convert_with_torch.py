"""The peer of `floatx convert`: block FP8 to bfloat16 as scripts usually do it, shard by shard."""

import os
import sys
from pathlib import Path

from safetensors.torch import load_file, save_file

BLOCK = 128


def main(source: Path, destination: Path) -> None:
    destination.mkdir()
    for shard in source.glob("*.safetensors"):
        tensors = load_file(shard)
        for name in [name for name in tensors if name.endswith("_scale_inv")]:
            scale, weight = tensors.pop(name), name.removesuffix("_scale_inv")
            blocks = tensors[weight].float().view(len(scale), BLOCK, -1, BLOCK)
            blocks *= scale[:, None, :, None]
            tensors[weight] = blocks.bfloat16().view(tensors[weight].shape)
        save_file(tensors, destination / shard.name)
        with open(destination / shard.name, "rb+") as file:
            os.fsync(file.fileno())


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
