"""Helpers for a CUDA stream, which runs work some time after it is launched."""

import numpy as np
import torch
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor

from headway.models.runner import Stream


class CudaStream:
    """The calling thread's current stream."""

    def record(self) -> torch.cuda.Event:
        return timed_event()


def stream_of(device: torch.device) -> Stream | None:
    return CudaStream() if device.type == "cuda" else None


def upload(values: ArrayLike, device: torch.device, dtype: DTypeLike = np.int32) -> Tensor:
    """Copies from pinned memory, since any other copy waits for all earlier launches."""
    tensor = torch.from_numpy(np.ascontiguousarray(values, dtype))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def timed_event() -> torch.cuda.Event:
    """A thread that waits for it sleeps, where by default it would spin."""
    event = torch.cuda.Event(enable_timing=True, blocking=True)  # type: ignore[no-untyped-call]
    torch.cuda.current_stream().record_event(event)
    return event
