"""FP8, with a scale for each tensor, row or block, and gpt-oss's MXFP4."""

from functools import partial
from math import prod

import torch
from torch import Tensor

from headway.checkpoints.quantization import Settings
from headway.models.quantized.parts import misfit, owners, take
from headway.models.stored import Entries, RowReader, StoredTensor

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


def unpack_fp8(entries: Entries, settings: Settings) -> None:
    for name in [n for n, e in entries.items() if e.dtype in FP8 and len(e.shape) > 1]:
        # Both hold what to multiply by.
        scales_name = f"{name}_scale_inv" if f"{name}_scale_inv" in entries else f"{name}_scale"
        values, scales = entries[name], take(entries, scales_name)
        *experts, rows, depth = values.shape
        blocks = [(rows, depth), (1, depth)]
        if given := settings.get("weight_block_size"):
            blocks.insert(0, (given[0], given[1]))
        grids = {(*experts, -(-rows // h), -(-depth // w)): (h, w) for h, w in reversed(blocks)}
        grid = next((g for g in grids if _squeezed(g) == _squeezed(scales.shape)), None)
        if grid is None or not scales.dtype.is_floating_point:
            raise misfit(scales_name, scales)
        reader = partial(_fp8_reader, values, scales, grid, grids[grid])
        entries[name] = StoredTensor.decoded(values.shape, reader)


def _fp8_reader(
    values: StoredTensor, stored: StoredTensor, grid: tuple[int, ...], block: tuple[int, int]
) -> RowReader:
    scales = stored[...].float().view(grid)
    down, across = (
        torch.arange(n) // size for n, size in zip(values.shape[-2:], block, strict=True)
    )

    def read(rows: slice) -> Tensor:
        by_row = scales[down[rows]] if len(grid) == 2 else scales[rows][..., down, :]
        return values[rows].float().mul_(by_row.index_select(-1, across))

    return read


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def unpack_mxfp4(entries: Entries, settings: Settings) -> None:
    """Stacked experts, which transformers holds as (experts, inputs, outputs)."""
    for name in owners(entries, "_blocks"):
        blocks = take(entries, f"{name}_blocks", None, None, None, 16, dtype=torch.uint8)
        scales = take(entries, f"{name}_scales", *blocks.shape[:3], dtype=torch.uint8)
        shape = (blocks.shape[0], 2 * prod(blocks.shape[2:]), blocks.shape[1])
        entries[name] = StoredTensor.decoded(shape, partial(_mxfp4_reader, blocks, scales))


def _mxfp4_reader(blocks: StoredTensor, scales: StoredTensor) -> RowReader:
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    return lambda rows: convert_moe_packed_tensors(blocks[rows], scales[rows], dtype=torch.float32)
