import errno
import os
import sys

import numpy as np
import pytest

from floatx.checkpoint.files import stream as _stream


@pytest.mark.parametrize("seed", range(8))
def test_any_mix_of_writing_syncing_and_resuming(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(_stream, "BUFFER_BYTES", 2 * _stream.PAGE)
    rng, path, wanted, reports = np.random.default_rng(seed), tmp_path / "file", b"", []
    for _ in range(3):
        with _stream.Stream(path, len(wanted), reports.append) as stream:
            for size in rng.choice([0, 1, 1000, _stream.PAGE, 5 * _stream.PAGE + 7], 20):
                wanted += (data := rng.bytes(size))
                if rng.random() < 0.5:
                    stream.write(data)
                else:
                    stream.reserve(len(data))[:] = np.frombuffer(data, np.uint8)
                if rng.random() < 0.1:
                    stream.sync()
            stream.sync()
        assert path.read_bytes() == wanted and reports[-1] == len(wanted)


@pytest.mark.skipif(sys.platform != "linux", reason="direct writes are for Linux")
def test_a_file_system_without_direct_writes(tmp_path, rng, monkeypatch):
    def refusing(file, command, flags=0):
        if flags & os.O_DIRECT:
            raise OSError(errno.EINVAL, "Invalid argument")
        return 0

    monkeypatch.setattr("fcntl.fcntl", refusing)
    with _stream.Stream(tmp_path / "file", 0, lambda n_bytes: None) as stream:
        stream.write(data := rng.bytes(100_000))
        stream.sync()
    assert (tmp_path / "file").read_bytes() == data
