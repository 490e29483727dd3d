"""A conversion loses nothing, leaves nothing that only looks finished, and resumes."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest

import floatx as fx
from files import BF16, FP8, contents, copy_of, write
from floatx.checkpoint.convert import tensors as _tensors
from floatx.checkpoint.convert import write as _write
from floatx.checkpoint.files import stream as _stream

pytestmark = pytest.mark.filterwarnings("ignore:transformers .* loads experts")

SHARDED = "fp8-block-ragged-sharded"
posix = pytest.mark.skipif(os.name != "posix", reason="needs signals and resource limits")


@pytest.fixture
def source(tmp_path):
    (folder := copy_of(SHARDED, tmp_path)).joinpath("tokenizer.json").write_text("{}")
    before = contents(folder)
    yield folder
    assert contents(folder) == before


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def reference(source, **options):
    fx.convert(source, path := source.with_name("reference"), **options)
    return contents(path)


def interrupt(source, out, at=0.6, **options):
    def progress(done, total):
        if done >= at * total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fx.convert(source, out, progress=progress, **options)


def assert_unfinished(out, wanted):
    visible = {name: data for name, data in contents(out).items() if not name.startswith(".")}
    assert visible.items() < wanted.items() and "config.json" not in visible


def run(*arguments, before=""):
    code = f"import os, sys, floatx._cli\n{before}\nsys.exit(floatx._cli.main())"
    command = [sys.executable, "-B", "-c", code, "convert", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=100)


def test_the_source_is_never_the_destination(source, tmp_path):
    (tmp_path / "link").symlink_to(source)
    for out in (source, source / "dense", tmp_path / "link", source / "new.safetensors"):
        with pytest.raises(ValueError, match="the source, which floatx never writes to"):
            fx.convert(source, out)
    file = write(tmp_path / "m.safetensors", {"a": np.ones(1, FP8)})
    with pytest.raises(ValueError, match="is the source"):
        fx.convert(file, file)


@pytest.mark.parametrize("name", ["notes.txt", "config.json", ".hidden"])
def test_a_destination_with_other_files(name, source, out):
    out.mkdir()
    (out / name).write_text("mine")
    with pytest.raises(FileExistsError, match=f"already holds '{name}'"):
        fx.convert(source, out)
    assert contents(out) == {name: b"mine"}


@pytest.mark.parametrize("name", ["out", "out.safetensors"])
def test_a_file_in_the_way(name, source, tmp_path):
    (tmp_path / name).write_text("mine")
    with pytest.raises(FileExistsError, match="already exists"):
        fx.convert(source, tmp_path / name)
    assert (tmp_path / name).read_text() == "mine"


def test_a_file_that_appears_meanwhile(source, tmp_path):
    out = tmp_path / "out.safetensors"
    with pytest.raises(FileExistsError, match="has appeared meanwhile"):
        fx.convert(source, out, progress=lambda *_: out.write_text("mine"))
    assert out.read_text() == "mine"


def test_discarding_spares_a_file_that_appeared_meanwhile(tmp_path):
    source = write(tmp_path / "m.safetensors", {"w": np.array([1e6], BF16)})
    out = tmp_path / "out.safetensors"
    with pytest.raises(ValueError, match="overflows"):
        fx.convert(source, out, to="float16", progress=lambda *_: out.write_text("mine"))
    assert out.read_text() == "mine"


def test_an_error_in_the_callback_loses_no_progress(source, out):
    def progress(done, total):
        if done > 0.95 * total:
            raise ValueError("I/O operation on closed file")

    with pytest.raises(ValueError, match="closed file"):
        fx.convert(source, out, progress=progress)
    assert (out / "model-00001-of-00003.safetensors").exists()
    fx.convert(source, out)
    assert contents(out) == reference(source)


def test_a_dry_run_finds_that_it_could_not_write(source, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(NotADirectoryError, match="file is a file"):
        fx.convert(source, tmp_path / "file" / "out", dry_run=True)
    monkeypatch.setattr(os, "access", lambda *_: False)  # as root may write anywhere
    with pytest.raises(PermissionError, match="cannot be written to"):
        fx.convert(source, tmp_path / "new" / "out", dry_run=True)


def test_a_dry_run_tells_the_size_and_writes_nothing(source, out):
    summary = fx.convert(source, out, dry_run=True)
    assert not out.exists()
    assert summary.files == {name: len(data) for name, data in reference(source).items()}


@pytest.mark.parametrize("dry_run", [False, True])
def test_too_little_space(dry_run, source, out, monkeypatch):
    needed = fx.convert(source, out, dry_run=True).nbytes
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=needed - 1))
    with pytest.raises(OSError, match=f"needs {needed:,} more bytes") as raised:
        fx.convert(source, out, dry_run=dry_run)
    assert raised.value.errno == errno.ENOSPC and not out.exists()


@pytest.mark.parametrize("to", ["bfloat16", "nvfp4"])
def test_stopping_at_every_rename(to, source, out, monkeypatch):
    """With a note after each tensor, so that shards resume from their middles too."""
    whole = fx.convert(source, source.with_name("reference"), to=to)
    wanted, replace, renamed = contents(source.with_name("reference")), os.replace, []

    def every_other(partial, final):
        renamed.append(None if renamed and renamed[-1] else final.name)
        if not renamed[-1]:
            raise KeyboardInterrupt
        replace(partial, final)

    monkeypatch.setattr(os, "replace", every_other)
    monkeypatch.setattr(_write, "SYNC_BYTES", 20_000)
    for _ in range(100):
        try:
            summary = fx.convert(source, out, to=to)
            break
        except KeyboardInterrupt:
            assert_unfinished(out, wanted)
    assert contents(out) == wanted and summary == whole
    published = [name for name in renamed if name in wanted]
    assert sorted(published) == sorted(wanted)
    assert published[-2:] == ["model.safetensors.index.json", "config.json"]


@pytest.mark.parametrize("limit", ["SYNC_BYTES", "SYNC_SECONDS"])
def test_a_single_file_resumes_from_its_middle(limit, source, tmp_path, monkeypatch):
    fx.convert(source, wanted := tmp_path / "reference.safetensors")
    monkeypatch.setattr(_write, limit, 0)
    interrupt(source, out := tmp_path / "out.safetensors")
    assert not out.exists()
    reports = []
    fx.convert(source, out, progress=lambda done, total: reports.append(done / total))
    assert out.read_bytes() == wanted.read_bytes()
    assert reports[0] >= 0.4 and reports[-1] == 1
    assert set(tmp_path.iterdir()) == {source, wanted, out}


@posix
@pytest.mark.parametrize("number", [signal.SIGINT, getattr(signal, "SIGKILL", None)])
def test_a_signal(number, source, out):
    before = f"""
import itertools, signal, floatx.checkpoint.convert.tensors as outputs
signal.signal(signal.SIGINT, signal.default_int_handler)
calls, decode = itertools.count(), outputs.decode
def signalling(*args, **options):
    if next(calls) == 9:
        signal.raise_signal({int(number)})
    decode(*args, **options)
outputs.decode = signalling"""
    result, wanted = run(source, out, before=before), reference(source)
    if number == signal.SIGINT:
        assert result.stderr == "floatx: interrupted; the same command resumes\n"
    assert result.returncode == (130 if number == signal.SIGINT else -number)
    assert_unfinished(out, wanted)
    fx.convert(source, out)
    assert contents(out) == wanted


@posix
def test_a_disk_that_fills_up(source, out):
    wanted = reference(source)
    limit = max(map(len, wanted.values())) - 1
    before = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({limit}, {limit}))"
    result = run(source, out, before=before)
    assert result.returncode == 1 and result.stderr.count("\n") == 1
    assert str(out) in result.stderr and "the same command resumes" in result.stderr
    assert_unfinished(out, wanted)
    fx.convert(source, out)
    assert contents(out) == wanted


@posix
def test_many_shards_with_few_descriptors_and_metadata_of_their_own(tmp_path, out):
    (source := tmp_path / "source").mkdir()
    names = [f"model-{i:05}-of-00040.safetensors" for i in range(1, 41)]
    for name in names:
        write(source / name, {name: np.ones(1, FP8)}, {name: "its own"})
    before = "import resource; resource.setrlimit(resource.RLIMIT_NOFILE, (24, 100))"
    assert run(source, out, before=before).stderr == ""
    for name in names:
        assert fx.load(out / name).metadata == {"format": "pt", name: "its own"}


def test_no_resuming_with_other_options(source, out):
    interrupt(source, out)
    before = contents(out)
    for options in ({"to": "float16"}, {"overrides": {"lm_head.weight": "float16"}}):
        with pytest.raises(FileExistsError, match="had the options.*remove"):
            fx.convert(source, out, **options)
    (out / "notes.txt").write_text("mine")
    with pytest.raises(FileExistsError, match="notes.txt"):
        fx.convert(source, out)
    assert contents(out) == before | {"notes.txt": b"mine"}


@pytest.mark.parametrize("name", ["out/config.json", "out.safetensors"])
def test_resuming_spares_a_file_put_in_the_place_of_ours(name, source, tmp_path):
    out = tmp_path / name.partition("/")[0]
    interrupt(source, out)
    (tmp_path / name).write_text("mine")
    with pytest.raises(FileExistsError, match="already"):
        fx.convert(source, out)
    assert (tmp_path / name).read_text() == "mine"


def change(path):
    """One byte, and so not the size; a second later, for the sake of coarse clocks."""
    status = path.stat()
    with open(path, "r+b") as file:
        file.seek(-1, os.SEEK_END)
        file.write(b" ")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns + 10**9))


@pytest.mark.parametrize("name", ["model-00001-of-00003.safetensors", "config.json"])
def test_no_resuming_over_a_changed_source(name, tmp_path, out):
    source = copy_of(SHARDED, tmp_path)
    (source / "config.json").write_text((source / "config.json").read_text() + "\n")
    interrupt(source, out)
    change(source / name)
    with pytest.raises(FileExistsError, match=f"has changed since: '{name}'"):
        fx.convert(source, out)


def test_a_source_that_changes_meanwhile(tmp_path, out):
    source = copy_of(SHARDED, tmp_path)
    with pytest.raises(fx.FormatError, match="has changed since it was opened"):
        fx.convert(source, out, progress=lambda *_: change(min(source.glob("*.safetensors"))))
    assert not out.exists()


@pytest.mark.parametrize("shape", [(4100, 3000), (2, 5, 1100, 1100), (12_000_001,)], ids=str)
def test_a_tensor_larger_than_the_buffers(shape, tmp_path, rng, monkeypatch):
    monkeypatch.setattr(_stream, "BUFFERS", 2)
    codes = rng.integers(0, 127, shape, np.uint8)
    q = fx.QArray(codes, "float8_e4m3fn", scale=rng.random(-(-shape[0] // 96)), axis=0, block=96)
    fx.save(tmp_path / "m.safetensors", {"w": q})
    tracemalloc.start()
    fx.convert(tmp_path / "m.safetensors", tmp_path / "out.safetensors", to="float32")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30e6 < 4 * codes.size
    assert np.array_equal(fx.load(tmp_path / "out.safetensors")["w"], q)


def test_a_scheduler_that_goes_away(source, out):
    distributed = pytest.importorskip("distributed")
    local = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": None}
    with (
        distributed.LocalCluster(n_workers=0, **local) as cluster,
        distributed.Client(cluster.scheduler_address, timeout=1) as client,
        pytest.raises(ConnectionError, match="scheduler has gone"),
    ):
        fx.convert(source, out, client=client, progress=lambda *_: cluster.close())
    fx.convert(source, out)
    assert contents(out) == reference(source)


def test_a_cluster_with_a_worker_killed_midway(source, out, tmp_path):
    distributed = pytest.importorskip("distributed")
    marker, wanted = tmp_path / "killed", reference(source)

    def sabotage():
        """The first worker to decode its third tensor dies with a shard half written."""
        from floatx.checkpoint.convert import write as _write

        calls, decode = [], _tensors.decode

        def dying(*arguments, **options):
            calls.append(None)
            if len(calls) == 3 and not marker.exists():
                marker.touch()
                os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))
            decode(*arguments, **options)

        _tensors.decode, _write.SYNC_BYTES = dying, 1

    local = {"host": "127.0.0.1", "dashboard_address": None, "local_directory": tmp_path / "dask"}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **local) as cluster,
        distributed.Client(cluster) as client,
    ):
        client.run(sabotage)
        result = run(source, out, "--scheduler", cluster.scheduler_address)
        assert result.returncode == 0, result.stderr
        assert marker.exists() and contents(out) == wanted

        here = fx.convert(source, tmp_path / "here", to="nvfp4")
        assert fx.convert(source, tmp_path / "there", to="nvfp4", client=client) == here
        assert contents(tmp_path / "there") == contents(tmp_path / "here")
