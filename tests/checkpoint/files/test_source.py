"""Which files make up a model, in a folder or on the Hub, and which go with it."""

import json
import shutil
import sys
from fnmatch import fnmatchcase
from types import SimpleNamespace

import numpy as np
import pytest

import floatx as fx
from files import BF16, assert_same_tensors, contents, copy_of, expected, read, write

SHARDED, INDEX = "fp8-block-ragged-sharded", "model.safetensors.index.json"
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"


def add(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("{}")


@pytest.fixture
def source(tmp_path):
    return copy_of(SHARDED, tmp_path)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def hub(source, tmp_path, monkeypatch):
    """It has one model, whose files are those of `source`."""

    def list_repo_files(model, revision):
        assert (model, revision) == ("owner/model", hub.revision)
        if not hub.is_online:
            raise ConnectionError("offline mode is enabled")
        return [p.relative_to(source).as_posix() for p in source.rglob("*") if p.is_file()]

    def snapshot_download(model, revision, ignore_patterns):
        for name in list_repo_files(model, revision) if hub.is_online else ():
            if not any(fnmatchcase(name, pattern) for pattern in ignore_patterns):
                (hub.cache / name).parent.mkdir(exist_ok=True)
                shutil.copy2(source / name, hub.cache / name)
        return str(hub.cache)

    hub = SimpleNamespace(revision=None, is_online=True, cache=tmp_path / "cache")
    hub.list_repo_files, hub.snapshot_download = list_repo_files, snapshot_download
    hub.cache.mkdir()
    monkeypatch.setitem(sys.modules, "huggingface_hub", hub)
    monkeypatch.chdir(tmp_path)
    return hub


def test_a_hub_id(hub, monkeypatch):
    hub.revision = "v2"
    assert fx.load("owner/model@v2").keys() == expected(SHARDED).keys()
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(FileNotFoundError, match=r"install floatx\[hub\]"):
        fx.load("owner/model")
    with pytest.raises(FileNotFoundError, match="No such file"):
        fx.load("folder/model.gguf")


@pytest.mark.parametrize("out", ["owner/model-bf16", "owner/model"])
def test_resuming_into_a_folder_named_as_the_owner(out, hub, tmp_path):
    def stop(done, total):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fx.convert("owner/model", out, progress=stop)
    fx.convert("owner/model", out)
    assert_same_tensors(read(tmp_path / out), expected(SHARDED))


def test_offline_with_only_the_config_cached(hub):
    hub.is_online = False
    add(hub.cache, "config.json")
    with pytest.raises(OSError, match="cache has no weights of owner/model.*offline mode"):
        fx.load("owner/model")


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["pytorch_model.bin"], "only PyTorch's .'pytorch_model.bin'.*save_pretrained"),
        (["adapter_model.bin", CONFIG], "is an adapter that has no safetensors"),
        (["q4.gguf"], "'q4.gguf'.* the file"),
        ([], "holds no safetensors or GGUF file"),
    ],
)
def test_a_model_without_safetensors(names, message, hub, source):
    for path in source.glob("model*"):
        path.unlink()
    add(source, *names)
    for path in (source, "owner/model"):
        with pytest.raises(fx.FormatError, match=message):
            fx.load(path)


def test_other_loaders_weights_are_neither_copied_nor_downloaded(hub, source, out):
    names = ["64.tflite", "a.mlpackage/Manifest.json", "rust_model.ot"]
    add(source, *names)
    assert fx.convert(source, out).left_out == tuple(names)
    fx.load("owner/model")
    assert contents(hub.cache).keys() == contents(out).keys()


@pytest.mark.parametrize("within", ["", "lora/", "checkpoint-5/"])
@pytest.mark.parametrize("weights", [WEIGHTS, "adapter_model.bin"])
def test_an_adapter_beside_a_model_goes_whole_or_not_at_all(weights, within, source, out):
    (source / INDEX).unlink()
    add(source, *(names := {within + CONFIG, within + weights}))
    summary, goes = fx.convert(source, out), weights == WEIGHTS and "checkpoint" not in within
    assert names <= set(summary.files if goes else summary.left_out)


def test_an_adapter_alone(tmp_path, out):
    add(source := tmp_path / "lora", CONFIG)
    write(source / WEIGHTS, {"q_proj.lora_A.weight": np.ones((2, 16), BF16)})
    summary = fx.convert(source, out)
    assert list(summary.files) == [WEIGHTS, CONFIG] and "is an adapter" in summary.notes[0]


def test_the_index_of_the_model_that_this_one_was_made_from(source, out):
    stale = dict.fromkeys(expected(SHARDED), "model-00001-of-00009.safetensors")
    (source / INDEX).write_text(json.dumps({"weight_map": stale}))
    assert fx.load(source).keys() == stale.keys()
    fx.convert(source, out)
    assert_same_tensors(read(out), expected(SHARDED))
    homes = json.loads((out / INDEX).read_text())["weight_map"]
    assert set(homes.values()) == {path.name for path in out.glob("*.safetensors")}

    min(source.glob("*.safetensors")).unlink()
    with pytest.raises(fx.FormatError, match="only 2 of 3 shards"):
        fx.load(source)


def test_an_index_is_believed_while_any_of_its_shards_is_there(source):
    write(source / "a.safetensors", {"a": BF16(1)})
    (source / INDEX).write_text(json.dumps({"weight_map": {"a": "a.safetensors"}}))
    assert list(fx.load(source)) == ["a"]


def test_other_weights_do_not_stand_in_for_missing_shards(source):
    for path in source.glob("*.safetensors"):
        path.unlink()
    write(source / "consolidated.safetensors", {"a": BF16(1)})
    with pytest.raises(fx.FormatError, match="which is missing"):
        fx.load(source)
