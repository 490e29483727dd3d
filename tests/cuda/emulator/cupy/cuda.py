"""Two devices, their streams and their memory. All work is done at once."""

from types import SimpleNamespace

state = SimpleNamespace(devices=[0], streams=[], is_capturing=False, arch=900)


def synchronising(what):
    if state.is_capturing:
        raise RuntimeError(f"{what} is not permitted while a stream is capturing")


class Device:
    def __init__(self, device=None):
        self.id = state.devices[-1] if device is None else device

    def __enter__(self):
        state.devices.append(self.id)
        return self

    def __exit__(self, *error):
        state.devices.pop()


class Stream:
    def __init__(self, null=False, non_blocking=False):
        self.ptr = 0 if null else id(self)

    def __enter__(self):
        state.streams.append(self)
        return self

    def __exit__(self, *error):
        state.streams.pop()

    def synchronize(self):
        synchronising("synchronize")

    def begin_capture(self):
        state.is_capturing = True

    def end_capture(self):
        state.is_capturing = False
        return SimpleNamespace(launch=lambda stream=None: None)


def get_current_stream(device_id=-1):
    return state.streams[-1] if state.streams else Stream(null=True)


class UnownedMemory:
    def __init__(self, ptr, size, owner, device_id):
        self.ptr, self.size, self._owner, self.device_id = ptr, size, owner, device_id


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr, self.device_id = mem, mem.ptr + offset, mem.device_id


runtime = SimpleNamespace(getDeviceCount=lambda: 2)
