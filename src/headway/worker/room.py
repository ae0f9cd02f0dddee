"""Checks that a model's weights fit in the device's memory, before any are read."""

from headway.checkpoints.spec import Spec
from headway.config import ModelConfig
from headway.errors import SetupError
from headway.models.device import Device
from headway.models.registry import runner_module


def check_room(spec: Spec, config: ModelConfig, device: Device, copies: int) -> float:
    """Refuses only what cannot work: activations and caches need memory too.

    Of the memory that is free after one copy is loaded, returns the fraction that the others leave.
    """
    needed, free = runner_module(spec).weight_bytes(spec, config, device), device.free_bytes()
    if copies * needed > free:
        weights = f"{copies} copies of its weights" if copies > 1 else "its weights"
        raise SetupError(
            f"{weights} take {copies * needed / 1e9:,.1f} GB, and {device.torch_device} has "
            f"{free / 1e9:,.1f} GB free; give it fewer replicas or models, or another device"
        )
    return max(free - copies * needed, 1) / max(free - needed, 1)
