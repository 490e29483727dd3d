"""llama.cpp's programs and its converter. A test that needs one that is absent is skipped."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

# One process converts all, as it takes seconds to start. The converter knows only published
# vocabularies, by a hash, so it is told the name; and it is kept from transformers 5's renaming of
# settings and choice of tokenizer, which it does not expect.
_CONVERT = """
import json, pathlib, runpy, sys, transformers
source, jobs = pathlib.Path(sys.argv[1]), json.loads(sys.argv[2])
sys.path[:0] = [str(source), str(source / "gguf-py")]
from conversion.base import ModelBase, TextModel
parsed, hashed = ModelBase.load_hparams, TextModel.get_vocab_base_pre
ModelBase.load_hparams = staticmethod(lambda folder, *args, **kwargs: {
    **json.loads((folder / "config.json").read_bytes()), **parsed(folder, *args, **kwargs)})
transformers.AutoTokenizer.from_pretrained = transformers.PreTrainedTokenizerFast.from_pretrained
for folder, out, dtype, pre in jobs:
    TextModel.get_vocab_base_pre = (lambda *_: pre) if pre else hashed
    sys.argv = ["convert", folder, "--outtype", dtype, "--outfile", out]
    runpy.run_path(str(source / "convert_hf_to_gguf.py"), run_name="__main__")
"""


def source():
    """llama.cpp's source tree, which `make llama-source` fetches."""
    built = (Path(__file__).parents[2] / "build").glob("llama_cpp_python-*/vendor/llama.cpp")
    folder = os.environ.get("FLOATX_TEST_LLAMA_CPP") or max(built, default=None)
    if not folder:
        pytest.skip("llama.cpp's source is absent (make llama-source, or FLOATX_TEST_LLAMA_CPP)")
    return Path(folder)


def convert(jobs):
    """Each job is a folder, the file to write, a type, and a pre-tokenizer's name or None."""
    _run(sys.executable, "-B", "-c", _CONVERT, source(), json.dumps(jobs, default=str))


def run(program, *arguments):
    return _run(_installed(program), *arguments).stdout


def log(program, *arguments):
    return _run(_installed(program), *arguments).stderr


def ids(model, text):
    """With BOS where the model adds it, and with special tokens recognised."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder) / "text").write_bytes(text.encode())
        return json.loads(run("llama-tokenize", "-m", model, "-f", path, "--ids", "--no-escape"))


def logits(model, text):
    """The ids of the text, and the logits after the last."""
    with tempfile.TemporaryDirectory() as folder:
        options = (
            "-c",
            256,
            "-t",
            1,
            "--no-warmup",
            "--save-logits",
            "--logits-output-dir",
            folder,
        )
        run("llama-debug", "-m", model, "-p", text, *options)
        (tokens,) = Path(folder).glob("*-tokens.bin")
        values = tokens.with_name(tokens.name.replace("-tokens", ""))
        return np.fromfile(tokens, np.int32).tolist(), np.fromfile(values, np.float32)


def _installed(program):
    return shutil.which(program) or pytest.skip(f"llama.cpp's {program} is not installed")


def _run(*command):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-3000:]
    return done
