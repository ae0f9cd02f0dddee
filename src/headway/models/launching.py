"""Giving work to a CUDA device, which runs it later than it is launched."""

from collections import deque

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor

from headway.models.runner import BatchSteps, Launched, Steps, T

STEPS_AHEAD = 2  # enough that the device never waits for a launch


def upload(values: ArrayLike, device: torch.device, dtype: DTypeLike = np.int32) -> Tensor:
    """From pinned memory, since any other copy waits for all that was launched before it."""
    tensor = torch.from_numpy(np.ascontiguousarray(values, dtype))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def paced(steps: Steps[T], device: torch.device) -> Steps[T]:
    """Keeps launches just ahead of the device, or a pause would come after all of the work."""
    if device.type != "cuda":
        return (yield from steps)
    result = yield from _paced(steps)
    torch.cuda.current_stream().synchronize()  # or the next batch would be charged for the rest
    return result


def fetched(steps: Steps[list[Tensor]], device: torch.device) -> BatchSteps[list[Tensor]]:
    """Paced, and copied to the host, which may begin another batch before they have arrived."""
    if device.type != "cuda":
        return (yield from steps)
    began = timed_event()
    copies = [each.to("cpu", non_blocking=True) for each in (yield from _paced(steps))]
    ended = timed_event()
    yield Launched(lambda: began.elapsed_time(ended))
    ended.synchronize()
    return copies


def timed_event() -> torch.cuda.Event:
    event = torch.cuda.Event(enable_timing=True)  # type: ignore[no-untyped-call]
    torch.cuda.current_stream().record_event(event)
    return event


def _paced(steps: Steps[T]) -> Steps[T]:
    stream = torch.cuda.current_stream()
    launched: deque[torch.cuda.Event] = deque()
    while True:
        try:
            next(steps)
        except StopIteration as end:
            result: T = end.value
            return result
        launched.append(stream.record_event())
        if len(launched) > STEPS_AHEAD:
            launched.popleft().synchronize()
        yield
