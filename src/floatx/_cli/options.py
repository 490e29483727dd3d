"""Arguments that the commands share."""

import argparse

CHECKPOINT = "a Hugging Face folder or model id, or a safetensors or GGUF file"


def add_allow_unscaled(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--allow-unscaled", action="store_true", help="take 1 for a missing FP8 scale"
    )
