"""Reads how a checkpoint was quantized, and refuses by name what cannot be decoded."""

import json
from collections.abc import Collection
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from headway.checkpoints.files import read_json
from headway.errors import SetupError

Settings = dict[str, Any]

METHODS = ("awq", "compressed-tensors", "fbgemm_fp8", "fp8", "gguf", "gptq", "mxfp4")
COMPRESSED_FORMATS = (
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
)
ADVICE = 'serve the original with quantization = "int8", or another quantized copy'


def quantization_of(folder: Path) -> Settings:
    """The checked settings, which are empty if the checkpoint is not quantized."""
    if settings := check_quantization(read_json(folder / "config.json", {})):
        return settings
    if older := read_json(folder / "quantize_config.json", {}):  # as AutoGPTQ saved them
        return check_quantization({"quantization_config": {"quant_method": "gptq"} | older})
    return {}


def check_quantization(config: Settings) -> Settings:
    """Takes config.json, and returns its quantization settings."""
    owners = (config, config.get("text_config") or {})
    keys = ("quantization_config", "compression_config")
    settings: object = next((owner[key] for owner in owners for key in keys if owner.get(key)), {})
    if not isinstance(settings, dict):
        raise SetupError("quantization_config in config.json must be an object")
    if not settings:
        return {}
    is_bitsandbytes = settings.get("load_in_4bit") or settings.get("load_in_8bit")
    unnamed = "bitsandbytes" if is_bitsandbytes else "MLX" if "quantization" in config else None
    method = str(settings.get("quant_method") or unnamed or "an unnamed method")
    if method.lower() not in METHODS:
        raise SetupError(
            f"the model is quantized with {method}, which is not one of {', '.join(METHODS)}; "
            f"{ADVICE}"
        )
    settings = settings | {"quant_method": method.lower()}
    if check := _CHECKS.get(method.lower()):
        check(settings)
    return settings


def packing_of(settings: Settings) -> str:
    """The layout of an AWQ or GPTQ checkpoint, under any of the keys that it has had."""
    is_awq = settings["quant_method"] == "awq"
    keys = ("version" if is_awq else "checkpoint_format", "format", "checkpoint_format")
    given = next((settings[key] for key in keys if settings.get(key)), "gemm" if is_awq else "gptq")
    return "marlin" if settings.get("is_marlin_format") else str(given).lower()


def _check_awq(settings: Settings) -> None:
    _require("AWQ", "version", packing_of(settings), ["gemm"])
    _require("AWQ", "bits", settings.get("bits", 4), [4])
    _require("AWQ", "zero_point", settings.get("zero_point", True), [True])
    if settings.get("backend") == "llm-awq":
        raise SetupError(f"AWQ in the layout of llm-awq is not supported; {ADVICE}")


def _check_gptq(settings: Settings) -> None:
    _require("GPTQ", "format", packing_of(settings), ["gptq", "gptq_v2"])
    _require("GPTQ", "bits", settings.get("bits"), [2, 4, 8])
    _require("GPTQ", "pack_dtype", settings.get("pack_dtype", "int32"), ["int32"])
    _forbid("GPTQ", settings, "rotation", "adapter")


def _check_fp8(settings: Settings) -> None:
    match settings.get("weight_block_size"):
        case None:
            pass
        case [int(rows), int(columns)] if min(rows, columns) > 0:
            pass
        case other:
            raise SetupError(f"weight_block_size must be two positive integers, not {other!r}")


def _check_compressed(settings: Settings) -> None:
    method = "compressed-tensors"
    _forbid(method, settings, "transform_config", "moe_sparsity_config")
    sparsity = (settings.get("sparsity_config") or {}).get("format", "dense")
    _require(method, "sparsity", sparsity, ["dense"])
    for group in (settings.get("config_groups") or {}).values():
        own = group if isinstance(group, dict) else {"weights": "as in a preset"}
        if own.get("weights"):
            _require(
                method, "format", own.get("format") or settings.get("format"), COMPRESSED_FORMATS
            )
    if not find_spec("compressed_tensors"):
        raise SetupError(
            "a compressed-tensors checkpoint needs one more package: "
            "pip install '.[compressed]' in Headway's folder"
        )


def _require(method: str, key: str, value: object, allowed: Collection[object]) -> None:
    if value not in allowed:
        given, listed = json.dumps(value), ", ".join(map(json.dumps, allowed))
        raise SetupError(f"{method} with {key} = {given} is not supported, only {listed}; {ADVICE}")


def _forbid(method: str, settings: Settings, *keys: str) -> None:
    for key in keys:
        if settings.get(key):
            raise SetupError(f"{method} with {key} set is not supported; {ADVICE}")


_CHECKS = {
    "awq": _check_awq,
    "gptq": _check_gptq,
    "fp8": _check_fp8,
    "compressed-tensors": _check_compressed,
}
