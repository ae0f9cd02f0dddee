"""Helpers for a CUDA stream, which runs work some time after it is launched."""

from collections import deque

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor

from headway.models.runner import BatchSteps, Launched, Steps, T, pause_points

STEPS_AHEAD = 2  # enough that the device never waits for a launch


def upload(values: ArrayLike, device: torch.device, dtype: DTypeLike = np.int32) -> Tensor:
    """Copies from pinned memory, since any other copy waits for all earlier launches."""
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
    """As `paced`, then copies to the host. The next batch may start before the copies arrive."""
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
    def pace() -> None:
        launched.append(stream.record_event())
        if len(launched) > STEPS_AHEAD:
            launched.popleft().synchronize()

    stream, launched = torch.cuda.current_stream(), deque[torch.cuda.Event]()
    return pause_points(steps, pace)
