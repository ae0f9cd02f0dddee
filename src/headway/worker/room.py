"""Whether a model's weights will fit, before any are read."""

from math import prod
from pathlib import Path

from safetensors import SafetensorError, safe_open

from headway.checkpoints.decoder import DecoderSpec
from headway.checkpoints.reading import Spec
from headway.checkpoints.voice import VoiceSpec
from headway.config import ModelConfig
from headway.errors import SetupError
from headway.models.device import Device


def check_room(spec: Spec, config: ModelConfig, device: Device, copies: int) -> None:
    """It refuses only what cannot work: activations and caches need room too."""
    needed, free = _least_bytes(spec, config, device), device.free_bytes()
    if copies * needed > free:
        weights = f"{copies} copies of its weights" if copies > 1 else "its weights"
        raise SetupError(
            f"{weights} take {copies * needed / 1e9:,.1f} GB, and {device.torch_device} has "
            f"{free / 1e9:,.1f} GB free; give it fewer replicas or models, or another device"
        )


def part_left(spec: Spec, config: ModelConfig, device: Device, copies: int) -> float:
    """Of the memory that is free once one copy is loaded: what the others' weights will leave."""
    needed, free = _least_bytes(spec, config, device), device.free_bytes()
    return max(free - copies * needed, 1) / max(free - needed, 1)


def _least_bytes(spec: Spec, config: ModelConfig, device: Device) -> int:
    if isinstance(spec, VoiceSpec):
        return Path(spec.file).stat().st_size
    if isinstance(spec, DecoderSpec):
        size = 1 if config.quantization else 4 if config.dtype == "float32" else 2
    else:
        size = device.dtype(config.dtype).itemsize
    return size * sum(map(_parameters, Path(spec.folder).glob("model*.safetensors")))


def _parameters(file: Path) -> int:
    try:
        with safe_open(file, "pt") as tensors:
            return sum(prod(tensors.get_slice(name).get_shape()) for name in tensors.keys())  # noqa: SIM118
    except (SafetensorError, OSError):
        return 0  # loading it will say what is wrong
