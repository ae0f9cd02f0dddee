"""AWQ and GPTQ: a weight is `(value - zero) * scale`, with a zero and a scale for each group.

Their libraries need compilers and pin torch, so the few lines of unpacking are here.
"""

from functools import partial

import torch
from torch import Tensor

from headway.checkpoints.quantization import Settings, packing_of
from headway.errors import SetupError
from headway.models.quantized.parts import misfit, owners, take
from headway.models.stored import Entries, RowReader, StoredTensor

AWQ_SHIFTS = (0, 16, 4, 20, 8, 24, 12, 28)  # of the eight outputs in a word


def unpack_awq(entries: Entries, settings: Settings) -> None:
    for layer in owners(entries, ".qweight"):
        values = take(entries, f"{layer}.qweight", None, None, dtype=torch.int32)
        depth, words = values.shape
        scales = take(entries, f"{layer}.scales", None, 8 * words)
        zeros = take(entries, f"{layer}.qzeros", scales.shape[0], words, dtype=torch.int32)
        if depth % scales.shape[0]:
            raise misfit(f"{layer}.scales", scales)
        reader = partial(_awq_reader, values, zeros, scales)
        entries[f"{layer}.weight"] = StoredTensor.decoded((8 * words, depth), reader, 8)


def _awq_reader(*parts: StoredTensor) -> RowReader:
    values, zeros, scales = (part[...].t() for part in parts)

    def read(rows: slice) -> Tensor:
        words = slice(rows.start // 8, rows.stop // 8)
        value, zero = (_fields(each[words], AWQ_SHIFTS, 0) for each in (values, zeros))
        centered = value.view(*zero.shape, -1) - zero[..., None]
        return (centered * scales[rows, :, None].float()).flatten(1)

    return read


def unpack_gptq(entries: Entries, settings: Settings) -> None:
    for layer in owners(entries, ".qweight"):
        values = take(entries, f"{layer}.qweight", None, None, dtype=torch.int32)
        words, rows = values.shape
        scales = take(entries, f"{layer}.scales", None, rows)
        zeros = take(entries, f"{layer}.qzeros", scales.shape[0], None, dtype=torch.int32)
        # The shapes tell a layer's own width, which `dynamic` in the settings may have changed.
        bits = 32 * zeros.shape[1] / rows
        if bits not in (2, 4, 8):
            raise SetupError(f"{layer} has {bits:g} bits a weight, and GPTQ is read at 2, 4 or 8")
        depth, groups = words * 32 // int(bits), None
        if f"{layer}.g_idx" in entries or settings.get("desc_act") or depth % scales.shape[0]:
            groups = take(entries, f"{layer}.g_idx", depth)
        reader = partial(_gptq_reader, layer, int(bits), settings, groups, values, zeros, scales)
        entries[f"{layer}.weight"] = StoredTensor.decoded((rows, depth), reader)


def _gptq_reader(
    layer: str, bits: int, settings: Settings, g_idx: StoredTensor | None, *parts: StoredTensor
) -> RowReader:
    values, zeros, scales = (part[...].t() for part in parts)
    shifts, count = tuple(range(0, 32, bits)), scales.shape[1]
    if packing_of(settings) == "gptq_v2":
        zeros = _fields(zeros, shifts, 0)
    # The first format stores each zero less one. GPTQModel subtracts from whole words, so there a
    # zero of 0 has borrowed from its neighbor.
    elif "gptqmodel" in str(settings.get("meta")):
        zeros = _fields(zeros + sum(1 << shift for shift in shifts), shifts, 0)
    else:
        zeros = (_fields(zeros, shifts, 0) + 1) % 2**bits
    depth = values.shape[1] * len(shifts)
    groups = g_idx[...].long() if g_idx else torch.arange(depth) // (depth // count)
    if groups.min() < 0 or groups.max() >= count:
        raise SetupError(f"{layer}.g_idx names groups that {layer}.scales lacks")

    def read(rows: slice) -> Tensor:
        zero, scale = (each[rows].float().index_select(1, groups) for each in (zeros, scales))
        return (_fields(values[rows], shifts, 1) - zero) * scale

    return read


def _fields(words: Tensor, shifts: tuple[int, ...], dim: int) -> Tensor:
    """Splits each word of a matrix into equal fields, which lengthen it along `dim`."""
    by = torch.tensor(shifts, dtype=torch.int32, device="cpu").view(-1, *[1] * (1 - dim))
    fields = words.contiguous().unsqueeze(dim + 1) >> by
    return fields.bitwise_and_(2 ** (32 // len(shifts)) - 1).flatten(dim, dim + 1)
