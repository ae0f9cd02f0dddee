"""Finds and checks the tensors that together hold one quantized weight."""

import torch

from headway.errors import SetupError
from headway.models.stored import Entries, StoredTensor


def owners(entries: Entries, suffix: str) -> list[str]:
    return [name.removesuffix(suffix) for name in entries if name.endswith(suffix)]


def take(
    entries: Entries, name: str, *shape: int | None, dtype: torch.dtype | None = None
) -> StoredTensor:
    """Removes a tensor, which must have this `shape` if one is given. None is any size."""
    if name not in entries:
        raise SetupError(f"the quantized weights lack {name}")
    entry = entries.pop(name)
    fits = len(shape) == len(entry.shape) and all(
        found > 0 and size in (None, found) for size, found in zip(shape, entry.shape, strict=True)
    )
    if (shape and not fits) or dtype not in (None, entry.dtype):
        raise misfit(name, entry)
    return entry


def misfit(name: str, entry: StoredTensor) -> SetupError:
    return SetupError(
        f"{name} is {entry.get_dtype()} of shape {entry.get_shape()}, which does not fit the "
        "layer's other tensors and the quantization_config in config.json"
    )
