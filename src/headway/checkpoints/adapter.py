"""Reads a LoRA adapter's settings, as PEFT saves them."""

import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from headway.checkpoints.files import Json, read_json
from headway.checkpoints.hub import fetch_files
from headway.checkpoints.tokenizer_files import chat_templates, special_tokens, tokenizer_settings
from headway.config import ModelConfig
from headway.errors import SetupError

SETTINGS, TENSORS, OLD_TENSORS = (
    "adapter_config.json",
    "adapter_model.safetensors",
    "adapter_model.bin",
)
WANTED = [
    SETTINGS,
    TENSORS,
    "chat_template.jinja",
    "tokenizer_config.json",
    "special_tokens_map.json",
]

# Settings that do not change what a trained adapter computes. Its tensors are saved in one layout
# whatever `fan_in_fan_out` is, and `bias` only says which biases are among them.
INERT = {
    *("auto_mapping", "peft_version", "revision", "inference_mode", "runtime_config"),
    *("lora_dropout", "fan_in_fan_out", "bias", "megatron_core", "qalora_group_size"),
    *("eva_config", "corda_config", "astra_config", "loftq_config", "lora_ga_config"),
    *("velora_config", "merge_weights"),
}
# Any other initialization, such as PiSSA, also changes the base's weights.
KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")

Rank = Annotated[int, Meta(ge=1)]
Alpha = Annotated[float, Meta(ge=-1e9, le=1e9)]  # which refuses NaN too


class LoraSettings(Struct, frozen=True):
    """The settings that are heeded, with PEFT's names and defaults."""

    base_model_name_or_path: str | None = None
    r: Rank = 8
    lora_alpha: Alpha = 8
    rank_pattern: dict[str, Rank] = {}
    alpha_pattern: dict[str, Alpha] = {}
    use_rslora: bool = False
    use_dora: bool = False
    lora_bias: bool = False
    target_modules: list[str] | str | None = None
    exclude_modules: list[str] | str | None = None
    layers_to_transform: list[int] | int | None = None
    layers_pattern: list[str] | str | None = None
    modules_to_save: list[str] = []
    ensure_weight_tying: bool = False

    def rank(self, module: str) -> int:
        return int(_by_pattern(self.rank_pattern, module, self.r))

    def scaling(self, module: str) -> float:
        alpha, rank = _by_pattern(self.alpha_pattern, module, self.lora_alpha), self.rank(module)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def targets(self, module: str) -> bool | None:
        """Whether PEFT adapts the module. None if only the adapter's tensors can tell."""
        targets = self.target_modules
        if _names(self.exclude_modules, module) or self.saves(module):
            return False
        if targets in (None, "all-linear"):
            return None
        if isinstance(targets, str) or module in (targets or ()):
            return _names(targets, module)
        return _names(targets, module) and self._is_in_layers(module)

    def saves(self, module: str) -> bool:
        """Whether the adapter has its own copy of the whole module."""
        return any(f".{name}." in f".{module}." for name in self.modules_to_save)

    def _is_in_layers(self, module: str) -> bool:
        if not (layers := _listed(self.layers_to_transform)):
            return True
        lists = "|".join(_listed(self.layers_pattern or r"\w+"))
        found = re.search(rf"(?:^|\.)(?:{lists})\.(?P<layer>\d+)\.", module)
        return found is not None and int(found["layer"]) in layers


class AdapterSpec(Struct, frozen=True):
    file: str  # of its tensors
    bytes: int
    settings: LoraSettings
    chat_template: str | None  # of the tokenizer that was saved with it, if any
    special_tokens: dict[str, str]
    response_template: Json | None


def read_adapters(options: ModelConfig) -> dict[str, AdapterSpec]:
    specs = {}
    for name, adapter in options.adapters.items():
        try:
            specs[name] = _read_adapter(_fetch(adapter.source))
        except SetupError as error:
            raise SetupError(f"the adapter {name}: {error}") from None
    return specs


def refuse_as_source(folder: Path, source: str) -> None:
    """An adapter is not a model. A merged checkpoint may still have the adapter's settings."""
    has_weights = any(folder.glob("model*.safetensors")) or any(folder.glob("pytorch_model*.bin"))
    if (folder / SETTINGS).exists() and not has_weights:
        given = read_json(folder / SETTINGS)
        base = given.get("base_model_name_or_path") if isinstance(given, dict) else None
        raise SetupError(
            f"{source} is a PEFT adapter, not a whole model; for a text generator, set "
            f'source = "{base or "ITS-BASE"}" and adapters = {{ NAME = "{source}" }}'
        )


def _fetch(source: str) -> Path:
    def older_form(folder: Path) -> list[str]:
        return [] if (folder / TENSORS).exists() else [OLD_TENSORS]

    if (folder := Path(source).expanduser()).is_file():
        raise SetupError(f"{source} is a file; give the folder that has {SETTINGS}")
    return folder.resolve() if folder.is_dir() else fetch_files(source, WANTED, older_form)


def _read_adapter(folder: Path) -> AdapterSpec:
    settings = read_settings(folder / SETTINGS)
    files = [folder / name for name in (TENSORS, OLD_TENSORS) if (folder / name).is_file()]
    if not files:
        raise SetupError(f"{folder} has no {TENSORS}")
    tokenizer = tokenizer_settings(folder)
    return AdapterSpec(
        str(files[0]),
        files[0].stat().st_size,
        settings,
        chat_templates(folder, tokenizer).get("default"),
        special_tokens(tokenizer),
        given if isinstance(given := tokenizer.get("response_template"), dict) else None,
    )


def read_settings(path: Path) -> LoraSettings:
    """Refuses a setting that is in use and is not heeded, also one from a later PEFT."""
    given = read_json(path)
    if not isinstance(given, dict):
        raise SetupError(f"{path} must hold a JSON object")
    if (kind := given.pop("peft_type", None)) != "LORA":
        raise SetupError(f"its peft_type is {kind!r}, and only 'LORA' is served")
    if (task := given.pop("task_type", None)) not in (None, "CAUSAL_LM"):
        raise SetupError(f"its task_type is {task!r}, and only 'CAUSAL_LM' is served")
    if (start := given.pop("init_lora_weights", True)) not in KEEP_THE_BASE:
        raise SetupError(
            f"init_lora_weights = {start!r} trains on a changed base; save it as plain LoRA, "
            "with PEFT's path_initial_model_for_weight_conversion, or merge it"
        )
    others = given.keys() - INERT - set(LoraSettings.__struct_fields__)
    if unheeded := sorted(name for name in others if given[name]):
        raise SetupError(
            f"{SETTINGS} sets {', '.join(unheeded)}, which Headway does not compute; "
            "merge the adapter into its base, and serve that"
        )
    try:
        present = {name: value for name, value in given.items() if value is not None}
        settings = msgspec.convert(present, LoraSettings)
        for pattern in _patterns(settings):
            re.compile(f"(?:{pattern})")
    except msgspec.ValidationError as error:
        raise SetupError(f"{path}: {error}") from None
    except re.error as error:
        raise SetupError(f"{path}: {pattern!r} is not a regular expression ({error})") from None
    return settings


def _patterns(settings: LoraSettings) -> Iterable[str]:
    modules = (settings.target_modules, settings.exclude_modules)
    yield from (each for each in modules if isinstance(each, str))
    yield from (*settings.rank_pattern, *settings.alpha_pattern, *_listed(settings.layers_pattern))


def _by_pattern(values: Mapping[str, float], module: str, default: float) -> float:
    """The first pattern that matches the end of the name decides."""
    found = (values[each] for each in values if re.search(rf"(?:^|\.)(?:{each})$", module))
    return next(found, default)


def _names(modules: list[str] | str | None, module: str) -> bool:
    """A string is a pattern for the whole name, and a list has names' last parts."""
    if isinstance(modules, str):
        return re.fullmatch(modules, module) is not None
    return any(f".{module}".endswith(f".{name}") for name in modules or ())


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
