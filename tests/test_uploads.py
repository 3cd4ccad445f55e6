"""The CuPy upload ring, against a stand-in whose streams run as late as CUDA's rules allow."""

import importlib.util
import sys
import types

import numpy as np
import pytest

from gramfit._devices import layout


class Stream:
    def __init__(self, non_blocking=False):
        self.queue, self.n_run = [], 0

    def run_until(self, count):
        while self.n_run < count:
            self.n_run += 1
            self.queue[self.n_run - 1]()

    def record(self):
        event = Event()
        event.record(self)
        return event

    def wait_event(self, event):
        stream, count = event.mark
        self.queue.append(lambda: stream.run_until(count))


class Event:
    def __init__(self, disable_timing=False):
        self.mark = None

    def record(self, stream):
        self.mark = (stream, len(stream.queue))

    def synchronize(self):
        stream, count = self.mark
        stream.run_until(count)


@pytest.fixture
def ring(monkeypatch):
    working = Stream()

    class DeviceArray(np.ndarray):
        def set(self, host, stream):
            stream.queue.append(lambda: np.copyto(self, host))

        def __setitem__(self, key, value):
            working.queue.append(lambda: np.copyto(self[key], value))

    cuda = types.SimpleNamespace(
        Stream=Stream,
        Event=Event,
        get_current_stream=lambda: working,
        memory=types.SimpleNamespace(OutOfMemoryError=MemoryError),
    )
    cupy = types.SimpleNamespace(
        cuda=cuda, empty=lambda *a, **k: np.zeros(*a, **k).view(DeviceArray)
    )
    spec = importlib.util.find_spec("gramfit._devices.cupy_backend")
    module = importlib.util.module_from_spec(spec)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "cupy", cupy)
        patch.setitem(sys.modules, "cupyx", types.SimpleNamespace(empty_pinned=np.zeros))
        algebra = types.SimpleNamespace(NAMESPACE=None)
        patch.setitem(sys.modules, "gramfit._devices.cupy_namespace", algebra)
        spec.loader.exec_module(module)
    module.PINNED_BYTES = 800
    monkeypatch.setattr(layout, "PINNED_BYTES", 800)
    return module._Uploader(), working


def test_every_layout_arrives_whole_however_late_the_device_runs(ring):
    uploader, working = ring
    base = np.random.default_rng(0).normal(size=(3, 150, 4))
    hosts = [
        base,
        base.T,
        base[:, ::2, 1:],
        base[0].astype(np.float32),
        base > 0,
        base[::-1],
        base.ravel(),
    ]
    arrived = [uploader.upload(host) for host in hosts]
    working.run_until(len(working.queue))
    for host, array in zip(hosts, arrived, strict=True):
        np.testing.assert_array_equal(np.asarray(array), host, strict=True)


def test_the_host_does_not_wait_for_the_latest_blocks(ring):
    uploader, working = ring
    for _ in range(10):
        uploader.upload(np.ones(100))
        working.queue.append(lambda: None)
    # Each block queued a wait, a copy and its own work. The last four are still in flight.
    assert len(working.queue) - working.n_run >= 4 * 3
