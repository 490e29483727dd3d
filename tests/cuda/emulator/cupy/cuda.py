"""Two devices, their streams and their memory.

All work is done at once, but a non-blocking stream counts as busy until it has been waited for.
`state.log` lists the launches, the synchronisations and each stream's waits for another.
"""

from contextlib import contextmanager
from types import SimpleNamespace

from . import _cublas as cublas

__all__ = ["cublas"]

state = SimpleNamespace(
    devices=[0], busy=set(), is_capturing=False, arch=900, allocator=None, log=[]
)


def synchronising(what):
    if state.is_capturing:
        raise RuntimeError(f"{what} is not permitted while a stream is capturing")
    state.log.append(("synchronisation", what))


def enqueue():
    state.log.append(("launch", state.stream.ptr))
    if state.stream._non_blocking:
        state.busy.add(state.stream.ptr)


def get_cublas_handle():
    return 1


class Device:
    compute_capability = property(lambda self: str(state.arch // 10))

    def __init__(self, device=None):
        self.id = state.devices[-1] if device is None else device

    def __enter__(self):
        state.devices.append(self.id)
        return self

    def __exit__(self, *error):
        state.devices.pop()

    def synchronize(self):
        synchronising("synchronize")
        state.busy.clear()


class Stream:
    def __init__(self, null=False, non_blocking=False):
        self.ptr = 0 if null else id(self)
        self._non_blocking = non_blocking

    @classmethod
    def from_external(cls, obj):
        stream = cls(non_blocking=True)
        _, stream.ptr = obj.__cuda_stream__()
        return stream

    def __enter__(self):
        state.entered.append(self)
        return self.use()

    def __exit__(self, *error):
        state.entered.pop()
        state.entered[-1].use()

    def use(self):
        state.stream = self
        return self

    def synchronize(self):
        synchronising("synchronize")
        state.busy.discard(self.ptr)

    def record(self):
        return self.ptr

    def wait_event(self, event):
        state.log.append(("wait", self.ptr, event))

    def is_capturing(self):
        return state.is_capturing

    def begin_capture(self):
        state.is_capturing = True

    def end_capture(self):
        state.is_capturing = False
        return SimpleNamespace(launch=lambda stream=None: None)


state.entered = [Stream(null=True).use()]


def get_current_stream(device_id=-1):
    return state.stream


@contextmanager
def using_allocator(allocator=None):
    previous, state.allocator = state.allocator, allocator
    try:
        yield
    finally:
        state.allocator = previous


class BaseMemory:
    def __init__(self, ptr, size, owner, device_id):
        self.ptr, self.size, self._owner, self.device_id = ptr, size, owner, device_id


class UnownedMemory(BaseMemory):
    pass


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr, self.device_id = mem, mem.ptr + offset, mem.device_id


runtime = SimpleNamespace(getDeviceCount=lambda: 2)
