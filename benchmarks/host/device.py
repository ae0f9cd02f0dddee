"""A stand-in for `torch.cuda`: one stream, on which work takes time and computes nothing.

Tensors stay in the host's memory. A launch only moves the time at which the stream will be free,
so the host runs ahead of the device, and waits wherever it would wait for a card.
"""

import time
from contextlib import nullcontext
from types import SimpleNamespace

import torch
from torch import Tensor

from benchmarks.host.meter import Meter

MEMORY_BYTES = 80 * 10**9


class StandInDevice(str):
    """torch reads it as the string "cpu", and Headway as a CUDA device."""

    type, index = "cuda", None


DEVICE = StandInDevice("cpu")


class Stream:
    def __init__(self):
        self.meter, self.capture = None, None
        self.free_at = 0.0

    def launch(self, seconds):
        self.free_at = max(self.free_at, time.monotonic()) + seconds
        self.meter.add_work(seconds, self.free_at)

    def launch_part(self, model, part):
        """Launches that fraction of the pass that `model` runs now, or will when it is replayed."""
        if self.capture:
            self.capture.model = model
            self.capture.part += part
        else:
            self.launch(part * model.pass_s)

    def record_event(self, event=None):
        event = event or Event()
        event.record()
        return event

    def synchronize(self):
        _sleep_until(self.free_at)

    def query(self):
        return self.free_at <= time.monotonic()

    def wait_stream(self, stream):
        pass

    def wait_event(self, event):
        pass


STREAM = Stream()


class Event:
    def __init__(self, **_):
        self._at = 0.0

    def record(self, stream=None):
        self._at = max(STREAM.free_at, time.monotonic())

    def query(self):
        return self._at <= time.monotonic()

    def synchronize(self):
        _sleep_until(self._at)

    def elapsed_time(self, end):
        if not (self.query() and end.query()):
            raise RuntimeError("both events must have completed")
        return 1000 * (end._at - self._at)


class Graph:
    def __init__(self):
        self.model, self.part = None, 0.0

    def capture_begin(self, *_, **__):
        STREAM.capture = self

    def capture_end(self):
        STREAM.capture = None

    def replay(self):
        if self.model:
            STREAM.launch_part(self.model, self.part)


def install(meter_file):
    STREAM.meter = Meter(meter_file)
    card = SimpleNamespace(multi_processor_count=132, total_memory=MEMORY_BYTES, major=9, minor=0)
    vars(torch.cuda).update(
        Event=Event,
        CUDAGraph=Graph,
        Stream=lambda *_: STREAM,
        current_stream=lambda *_: STREAM,
        stream=nullcontext,
        synchronize=lambda *_: STREAM.synchronize(),
        graph_pool_handle=lambda: None,
        empty_cache=lambda: None,
        mem_get_info=lambda *_: (MEMORY_BYTES, MEMORY_BYTES),
        get_device_capability=lambda *_: (card.major, card.minor),
        get_device_properties=lambda *_: card,
        get_device_name=lambda *_: "a stand-in device",
    )
    _wait_for_copies()


def _wait_for_copies():
    """As on a card, a copy waits for the stream, unless it is non-blocking and pinned."""

    def to(tensor, *arguments, non_blocking=False, **options):
        target = options.get("device", arguments[0] if arguments else None)
        if not isinstance(target, str | torch.device):
            return plain_to(tensor, *arguments, **options)
        is_upload, was_on_host = target is DEVICE, _is_on_host(tensor)
        if is_upload == was_on_host and not non_blocking:
            STREAM.synchronize()
        moved = plain_to(tensor, *arguments, **options | {"copy": is_upload == was_on_host})
        moved.is_on_host = not is_upload
        return moved

    def read(plain):
        def waiting(tensor):
            if not _is_on_host(tensor):
                STREAM.synchronize()
            return plain(tensor)

        return waiting

    def allocate(plain):
        def allocated(*arguments, pin_memory=False, **options):
            tensor = plain(*arguments, **options)
            return _on_host(tensor) if pin_memory else tensor

        return allocated

    plain_to, from_numpy = Tensor.to, torch.from_numpy
    Tensor.to, Tensor.cpu, Tensor.is_on_host = to, lambda tensor: tensor.to("cpu"), False
    Tensor.tolist, Tensor.item = read(Tensor.tolist), read(Tensor.item)
    Tensor.pin_memory = lambda tensor: _on_host(tensor.clone())
    Tensor.is_cuda = property(lambda tensor: not _is_on_host(tensor))
    Tensor.device = property(lambda tensor: DEVICE if tensor.is_cuda else torch.device("cpu"))
    torch.from_numpy = lambda array: _on_host(from_numpy(array))
    torch.empty, torch.zeros = allocate(torch.empty), allocate(torch.zeros)


def _on_host(tensor):
    tensor.is_on_host = True
    return tensor


def _is_on_host(tensor):
    return tensor.is_on_host or (tensor._base is not None and tensor._base.is_on_host)


def _sleep_until(moment):
    if (seconds := moment - time.monotonic()) > 0:
        time.sleep(seconds)
