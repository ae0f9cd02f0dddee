"""Quantized checkpoints. Each format replaces a layer's packed tensors with its plain weight."""

from pathlib import Path
from pkgutil import resolve_name

from headway.checkpoints.quantization import ADVICE, quantization_of
from headway.errors import SetupError
from headway.models.stored import Entries, read_entries

# Each takes the entries and the settings. They are imported on demand, as their libraries are slow.
UNPACKERS = {
    "awq": "integers:unpack_awq",
    "gptq": "integers:unpack_gptq",
    "compressed-tensors": "compressed:unpack",
    "fp8": "floats:unpack_fp8",
    "fbgemm_fp8": "floats:unpack_fp8",
    "mxfp4": "floats:unpack_mxfp4",
}
# For kernels that quantize activations and the KV cache too. Here those stay in floating point.
ACTIVATION_SCALES = (
    *(f".{of}_{part}" for of in ("input", "output", *"qkv") for part in ("scale", "zero_point")),
    *(".input_global_scale", ".input_scale_ub", "activation_scale", ".kv_scale"),
)


def open_checkpoint(folder: Path) -> Entries:
    settings = quantization_of(folder)
    method = settings.get("quant_method")
    if method == "gguf":
        entries: Entries = resolve_name(f"{__name__}.gguf.tensors:read_table")(folder)
        return entries
    entries = read_entries(folder)
    if method:
        entries = {n: entry for n, entry in entries.items() if not n.endswith(ACTIVATION_SCALES)}
        resolve_name(f"{__name__}.{UNPACKERS[method]}")(entries, settings)
    for name, entry in entries.items():
        is_float = entry.dtype.is_floating_point and entry.dtype.itemsize > 1
        if not is_float and name.endswith((".weight", ".qweight", ".weight_packed", "_proj")):
            raise SetupError(
                f"{name} is stored as {entry.get_dtype()}, and the quantization_config in "
                f"config.json does not say how to decode it; {ADVICE}"
            )
    return entries
