"""Looks tokens up in an embedding table, which a tied model keeps only as its head."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from headway.kernels.operands import Quantized

Lookup = Callable[[Tensor], Tensor]


def embedding_of(source: Tensor | Quantized | Callable[..., object]) -> Lookup:
    """`source` is a table, or a head from `KernelBackend.linear`. Rows may come in float32."""
    if isinstance(source, Tensor | Quantized):
        return partial(rows_of, source)
    layer = getattr(source, "__self__", source)  # the C kernel's is a method of its layer
    lookup: Lookup = layer.weight_rows  # type: ignore[union-attr]
    return lookup


def rows_of(weight: Tensor | Quantized, ids: Tensor) -> Tensor:
    if isinstance(weight, Tensor):
        return weight[ids]
    flat, depth = ids.flatten(), weight.shape[1]
    rows = Quantized(weight.values[flat], weight.scales[flat], (len(flat), depth))
    return rows.widened(torch.float32).reshape(*ids.shape, depth)
