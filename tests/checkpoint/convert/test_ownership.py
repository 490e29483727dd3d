"""Who owns a destination, what a run may remove or publish, and what a kill leaves."""

import builtins
import errno
import os
import shutil
import stat
import subprocess
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest

import floatx as fx
from files import contents, copy_of

FIRST = "model-00001-of-00003.safetensors"
posix = pytest.mark.skipif(os.name != "posix", reason="removes or replaces files that are open")


@pytest.fixture
def source(tmp_path):
    folder = copy_of("fp8-block-ragged-sharded", tmp_path)
    (folder / "code").mkdir()
    for name in ("code/model.py", "merges.txt", "tokenizer.json"):
        (folder / name).write_text("{}")
    return folder


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def reference(source, suffix="", **options):
    fx.convert(source, path := source.with_name("reference" + suffix), **options)
    return contents(path)


def once(action, when=lambda done, total: done > 0):
    """A callback for progress."""
    waiting = [action]
    return lambda done, total: waiting and when(done, total) and waiting.pop()()


def interrupt(source, out, when=lambda done, total: done > 0, **options):
    def stop():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fx.convert(source, out, progress=once(stop, when), **options)


def python(code, *arguments):
    command = [sys.executable, "-B", "-c", f"import os, sys, floatx as fx\n{code}"]
    return subprocess.run([*command, *arguments], capture_output=True, text=True, timeout=100)


def touch(path):
    os.utime(path, ns=(0, path.stat().st_mtime_ns + 10**9))


def identity(path):
    return path.stat().st_ino, path.stat().st_mtime_ns


def failing(number):
    def fail(*arguments):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.mark.parametrize("suffix", ["", ".safetensors"])
@pytest.mark.parametrize("options", [{}, {"to": "float16"}, {"dry_run": True}], ids=str)
def test_a_second_run_is_refused(options, suffix, source, out):
    out, refusals = out.with_suffix(suffix), []

    def second():
        with pytest.raises(FileExistsError, match="another conversion is writing") as raised:
            fx.convert(source, out, **options)
        refusals.append(raised)

    fx.convert(source, out, progress=once(second))
    assert refusals and contents(out) == reference(source, suffix)


@posix
@pytest.mark.parametrize("suffix", ["", ".safetensors"])
@pytest.mark.parametrize("to", ["bfloat16", "float16"])
@pytest.mark.parametrize("second_ends", [False, True])
def test_a_run_whose_work_was_removed_leaves_the_next_alone(second_ends, to, suffix, source, out):
    out = out.with_suffix(suffix)

    def start_afresh():
        shutil.rmtree(f"{out}.floatx-partial" if suffix else out)
        (fx.convert if second_ends else interrupt)(source, out, to=to)

    with pytest.raises(OSError, match="was removed while the conversion ran"):
        fx.convert(source, out, progress=once(start_afresh))
    if not second_ends:
        fx.convert(source, out, to=to)
    assert contents(out) == reference(source, suffix, to=to)


def test_another_file_of_the_same_size_is_not_taken_for_ours(source, out):
    out, theirs = out.with_suffix(".safetensors"), reference(source, ".safetensors")["."][::-1]
    with pytest.raises(FileExistsError, match="has appeared meanwhile"):
        fx.convert(source, out, progress=once(lambda: out.write_bytes(theirs)))
    with pytest.raises(FileExistsError, match="already exists"):
        fx.convert(source, out)
    assert out.read_bytes() == theirs


def test_a_finished_shard_that_is_removed_meanwhile(source, out):
    remove = once((out / FIRST).unlink, lambda *_: (out / FIRST).exists())
    with pytest.raises(OSError, match=f"{FIRST} has been removed"):
        fx.convert(source, out, progress=remove)
    assert not (out / "config.json").exists()
    fx.convert(source, out)
    assert contents(out) == reference(source)


def test_a_side_file_that_changes_meanwhile_costs_no_shard(source, out):
    with pytest.raises(fx.FormatError, match="tokenizer.json has changed") as raised:
        fx.convert(source, out, progress=once(lambda: touch(source / "tokenizer.json")))
    assert raised.value.__notes__ == ["the same command resumes"]
    shards = {path: identity(path) for path in out.glob("*.safetensors")}
    fx.convert(source, out)
    assert len(shards) == 3 and shards == {path: identity(path) for path in shards}
    assert contents(out) == reference(source)


def test_side_files_that_change_between_runs(source, out):
    interrupt(source, out, lambda *_: (out / "tokenizer.json").exists())
    first = identity(out / FIRST)
    shutil.rmtree(source / "code")
    (source / "merges.txt").write_text("[]")
    (source / "README.md").touch()
    touch(source / "merges.txt"), touch(source / "config.json")
    fx.convert(source, out)
    assert contents(out) == reference(source)
    assert identity(out / FIRST) == first and not (out / "code").exists()


def test_a_worker_with_another_copy_of_the_source_costs_no_shard(source, out):
    distributed = pytest.importorskip("distributed")

    def see_other_times():
        def unpickle(file, state):
            vars(file).update(state, stamp=(state["size"], 0))

        sys.modules["floatx.checkpoint.files.stored"].File.__setstate__ = unpickle

    interrupt(source, out, lambda *_: (out / FIRST).exists())
    first = identity(out / FIRST)
    local = {"host": "127.0.0.1", "dashboard_address": None, "preload": ["floatx.checkpoint.load"]}
    with (
        distributed.LocalCluster(n_workers=1, threads_per_worker=1, **local) as cluster,
        distributed.Client(cluster) as client,
    ):
        client.run(see_other_times)
        with pytest.raises(OSError, match="a worker sees another size or modification time"):
            fx.convert(source, out, client=client)
    fx.convert(source, out)
    assert identity(out / FIRST) == first and contents(out) == reference(source)


def test_an_unfinished_conversion_is_no_source(source, out):
    interrupt(source, out, lambda *_: (out / "model.safetensors.index.json").exists())
    with pytest.raises(fx.FormatError, match="is an unfinished conversion"):
        fx.load(out)


@pytest.mark.parametrize("name", ["lost+found/1", ".DS_Store", "System Volume Information/id"])
def test_what_the_system_puts_in_folders(name, source, out):
    wanted = reference(source)
    for folder in (source, out):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(folder.name)
    fx.convert(source, out)
    assert contents(out) == wanted | {os.path.normpath(name): b"out"}


@posix
def test_a_file_system_with_few_features(source, out, monkeypatch):
    wanted, fsync, refuse = reference(source), os.fsync, failing(errno.EINVAL)
    monkeypatch.setattr(
        os, "fsync", lambda fd: (refuse if stat.S_ISDIR(os.fstat(fd).st_mode) else fsync)(fd)
    )
    monkeypatch.setattr("fcntl.flock", failing(errno.ENOSYS))
    monkeypatch.setattr(os, "chmod", failing(errno.ENOTSUP))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(total=0, free=0))
    fx.convert(source, out)
    assert contents(out) == wanted
    fx.save(out / FIRST, {"a": np.ones(1)})
    assert list(fx.load(out / FIRST)) == ["a"] and contents(out).keys() == wanted.keys()


def test_a_failing_disk_is_no_missing_feature(out, monkeypatch):
    monkeypatch.setattr(os, "open", failing(errno.EIO))
    with pytest.raises(OSError, match=os.strerror(errno.EIO)):
        fx.save(out, {"a": np.ones(1)})


@pytest.mark.parametrize("dry_run", [False, True])
def test_what_would_fail_later_is_refused_before_writing(dry_run, source, out, monkeypatch):
    with pytest.raises(TypeError, match=r"pass Client\('tcp://127.0.0.1:1'\)"):
        fx.convert(source, out, client="tcp://127.0.0.1:1", dry_run=dry_run)
    closed = SimpleNamespace(submit=None, cancel=None, status="closed")
    with pytest.raises(ValueError, match="client is closed"):
        fx.convert(source, out, client=closed, dry_run=dry_run)
    with pytest.raises(TypeError, match="progress must be a function"):
        fx.convert(source, out, progress=True, dry_run=dry_run)

    def guarded(path, *arguments, open=open, **options):  # as root may read anything
        if str(path).endswith("merges.txt"):
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return open(path, *arguments, **options)

    monkeypatch.setattr(builtins, "open", guarded)
    with pytest.raises(PermissionError, match="merges.txt"):
        fx.convert(source, out, dry_run=dry_run)
    assert not out.exists()


def test_a_thread_that_outlives_the_main_one(source, out):
    code = """
import threading
def late():
    threading.main_thread().join()
    fx.convert(*sys.argv[1:])
threading.Thread(target=late).start()"""
    assert python(code, source, out).stderr == ""
    assert contents(out) == reference(source)


def test_a_python_that_starts_no_more_threads(source, out, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    wanted = reference(source)
    monkeypatch.setattr(threading.Thread, "start", refuse)
    fx.convert(source, out)
    assert contents(out) == wanted


def test_the_next_save_removes_what_killed_ones_left(tmp_path):
    """Three are under way at once, as when every rank of a job saves."""
    code = """
steps = iter([lambda: fx.save(sys.argv[1], {})] * 2 + [lambda: os._exit(1)])
os.fsync = lambda fd: next(steps)()
fx.save(sys.argv[1], {})"""
    python(code, path := tmp_path / "m.safetensors")
    assert len(list(tmp_path.glob(".*.partial"))) == 3 and not path.exists()
    fx.save(path, {"a": np.ones(1)})
    assert list(tmp_path.iterdir()) == [path]


def test_a_save_spares_another_that_is_under_way(tmp_path, monkeypatch):
    path, seen = tmp_path / "m.safetensors", []

    def meanwhile(descriptor):
        monkeypatch.undo()
        fx.save(path, {"second": np.ones(1)})
        seen.extend(fx.load(path))

    monkeypatch.setattr(os, "fsync", meanwhile)
    fx.save(path, {"first": np.ones(1)})
    assert [*seen, *fx.load(path)] == ["second", "first"] and list(tmp_path.iterdir()) == [path]
