"""Split files, and carrying on with them: after an interruption, or on a cluster."""

import numpy as np
import pytest

import floatx as fx
from files import assert_same_tensors, contents, read
from floatx._cli import main
from floatx.checkpoint.convert import write as _write
from floatx.checkpoint.convert.sizes import in_bytes
from oracles import llama_cpp

LIMIT = 100_000


@pytest.fixture
def out(tmp_path):
    return tmp_path / "parts" / "m.gguf"


@pytest.fixture
def whole(tiny, tmp_path):
    fx.convert(tiny("mixtral"), path := tmp_path / "whole.gguf")
    return path


def test_parts_keep_to_the_size_and_join_up(tiny, whole, out, tmp_path):
    summary = fx.convert(tiny("mixtral"), out, split_max_size="100KB")
    parts, count = sorted(out.parent.iterdir()), len(summary.files)
    assert [p.name for p in parts] == [f"m-{i + 1:05}-of-{count:05}.gguf" for i in range(count)]
    assert {p.name: p.stat().st_size for p in parts} == summary.files
    assert max(summary.files.values()) <= LIMIT and 5 < count < 2 * whole.stat().st_size / LIMIT
    fx.convert(parts[2], joined := tmp_path / "joined.gguf")
    assert joined.read_bytes() == whole.read_bytes()
    fx.convert(whole, again := tmp_path / "again" / "m.gguf", split_max_size=LIMIT)
    assert contents(again.parent) == contents(out.parent)


@pytest.mark.parametrize("limit", [90_000, 1])
def test_llama_cpp_runs_the_parts(limit, tiny, whole, out):
    summary = fx.convert(tiny("mixtral"), out, split_max_size=limit)
    assert ("neither a tensor nor the metadata" in "".join(summary.notes)) == (limit == 1)
    found = llama_cpp.logits(min(out.parent.iterdir()), "a b")[1]
    np.testing.assert_array_equal(found, llama_cpp.logits(whole, "a b")[1])


def test_a_model_that_fits_keeps_its_name(tiny, whole, out):
    fx.convert(tiny("mixtral"), out, split_max_size=whole.stat().st_size)
    assert contents(out.parent) == {"m.gguf": whole.read_bytes()}


def test_a_part_that_is_there_already_is_left_alone(tiny, out):
    names = list(fx.convert(tiny("mixtral"), out, split_max_size=LIMIT, dry_run=True).files)
    out.parent.mkdir(), out.with_name(names[1]).write_bytes(b"mine")
    with pytest.raises(FileExistsError, match=f"{names[1]} already exists"):
        fx.convert(tiny("mixtral"), out, split_max_size=LIMIT)
    assert contents(out.parent) == {names[1]: b"mine"}


def test_shards_of_the_way_back(whole, tmp_path):
    fx.convert(whole, one := tmp_path / "one")
    summary = fx.convert(whole, many := tmp_path / "many", split_max_size=LIMIT)
    assert list(summary.files)[-2:] == ["model.safetensors.index.json", "config.json"]
    shards = list(many.glob("model-*-of-*.safetensors"))
    assert len(shards) > 5 and max(path.stat().st_size for path in shards) <= LIMIT
    assert_same_tensors(read(many), read(one))
    assert fx.load(many).keys() == fx.load(one).keys()


@pytest.mark.parametrize("limit", [None, LIMIT])
@pytest.mark.parametrize("way", ["there", "back"])
def test_resuming(way, limit, tiny, whole, tmp_path, monkeypatch):
    def stop(done, total):
        if done > total // 2:
            raise KeyboardInterrupt

    monkeypatch.setattr(_write, "SYNC_BYTES", 1)
    source, name = (tiny("mixtral"), "m.gguf") if way == "there" else (whole, "m")
    options = {"to": "q5_0" if way == "there" else None, "split_max_size": limit}
    wanted = fx.convert(source, tmp_path / "a" / name, **options)
    with pytest.raises(KeyboardInterrupt):
        fx.convert(source, out := tmp_path / "b" / name, **options, progress=stop)
    with pytest.raises(FileExistsError, match="had the options"):
        fx.convert(source, out, **options | {"split_max_size": 77_000})
    seen = []
    assert fx.convert(source, out, **options, progress=lambda n, _: seen.append(n)) == wanted
    assert contents(tmp_path / "b") == contents(tmp_path / "a")
    assert seen == sorted(seen) and (limit or seen[0] > wanted.nbytes // 4)


def test_workers_share_the_parts(tiny, tmp_path):
    distributed = pytest.importorskip("distributed")
    local = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path / "dask"}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster,
        distributed.Client(cluster) as client,
    ):
        for kind in ("mixtral", "phi3"):  # with stacks, and with tensors made from the config
            results = []
            for name, runner in {"here": None, "there": client}.items():
                folder, options = (
                    tmp_path / kind / name,
                    {"client": runner, "split_max_size": 40_000},
                )
                summary = fx.convert(tiny(kind), folder / "m.gguf", to="q4_0", **options)
                fx.convert(folder / min(summary.files), folder / "back", **options)
                results.append((summary, contents(folder)))
            assert results[0] == results[1] and len(summary.files) > 1


def test_the_command_names_the_parts(tiny, out, capsys):
    assert main(["convert", str(tiny("mixtral")), str(out), "--split-max-size", "0.3M"]) == 0
    report = capsys.readouterr().out
    assert "m-00001-of-00002.gguf" in report and "to 2 parts" in report


def test_sizes(tiny, tmp_path):
    given = ("4GB", "4g", " 1.5 GiB", "500M", "12", 12, np.int64(12))
    wanted = [4 * 10**9, 4 * 10**9, 3 << 29, 5 * 10**8, 12, 12, 12]
    assert [in_bytes(size, "size") for size in given] == wanted
    for size in ("", "GB", "-1G", "4 gigs", "0.1", 0, "1e9"):
        with pytest.raises(ValueError, match="positive size"):
            in_bytes(size, "size")
    for size in (True, 1.5):
        with pytest.raises(TypeError, match="must be an integer"):
            in_bytes(size, "size")
    with pytest.raises(ValueError, match="is split by size"):
        fx.convert(tiny("gpt2"), tmp_path / "out", split_max_size=LIMIT)


def test_keeping_every_matrix_splits_and_joins_a_file_as_it_is(tiny, out, tmp_path):
    fx.convert(tiny("llama3"), out, mix="Q4_K_M")
    keep = {"*": "keep"}
    parts = fx.convert(out, tmp_path / "part.gguf", overrides=keep, split_max_size="50kB").files
    assert len(parts) > 1
    fx.convert(tmp_path / max(parts), whole := tmp_path / "whole.gguf", overrides=keep)
    assert whole.read_bytes() == out.read_bytes()
