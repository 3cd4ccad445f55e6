"""One device, whose streams run everything at once."""

import types


class Device:
    mem_info = (79 * 10**9, 80 * 10**9)
    # A small card, so that small inputs fill it. Its shared memory is that of capability 7.5.
    attributes = types.MappingProxyType(
        {"MaxSharedMemoryPerBlockOptin": 64 * 1024, "MultiProcessorCount": 2}
    )

    def __init__(self, device=None):
        self.id = int(getattr(device, "id", device) or 0)

    def __eq__(self, other):
        return isinstance(other, Device) and self.id == other.id

    def __repr__(self):
        return f"<Stand-in device {self.id}>"

    def __enter__(self):
        if self.id:
            raise RuntimeError("invalid device ordinal")
        return self

    def __exit__(self, *_):
        pass


class StreamOrEvent:
    def __init__(self, non_blocking=False, disable_timing=False):
        pass

    def record(self, stream=None):
        return self

    def wait_event(self, event):
        pass

    def synchronize(self):
        pass


class MemoryPool:
    def free_bytes(self):
        return 0

    def free_all_blocks(self):
        pass


class OutOfMemoryError(MemoryError):
    pass


MEMBERS = {
    "Device": Device,
    "Stream": StreamOrEvent,
    "Event": StreamOrEvent,
    "get_current_stream": StreamOrEvent,
    "memory": types.SimpleNamespace(OutOfMemoryError=OutOfMemoryError),
}
