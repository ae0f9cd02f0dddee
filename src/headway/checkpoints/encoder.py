"""What an encoder checkpoint does, from its transformers and sentence-transformers files."""

from pathlib import Path
from typing import Any

from msgspec import Struct

from headway.checkpoints.files import read_json
from headway.errors import SetupError

# In the order in which sentence-transformers joins them.
POOLING_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
# These count positions from after the padding token's id.
OFFSET_POSITIONS = {"roberta", "xlm-roberta", "camembert"}


class Module(Struct, frozen=True):
    """A sentence-transformers module that comes after pooling."""

    kind: str
    folder: str


class EncoderSpec(Struct, frozen=True):
    folder: str  # of the transformer
    model_type: str
    vocabulary: int
    max_length: int  # in tokens, special ones included
    lower_case: bool
    pooling: list[str]
    pools_prompt: bool
    modules: list[Module]  # less a closing Normalize, which is the front's to apply
    normalize: bool
    dimensions: int
    default_dimensions: int | None
    prompts: dict[str, str]
    default_prompt_name: str | None


def read_spec(root: Path) -> EncoderSpec:
    modules = _read_modules(root)
    folder = Path(modules.pop(0).folder)
    config = read_json(folder / "config.json")
    settings = read_json(next(folder.glob("sentence_*_config.json"), folder / "absent"), {})
    whole = read_json(root / "config_sentence_transformers.json", {})
    pooling = {}
    if modules and modules[0].kind == "Pooling":
        pooling = read_json(Path(modules.pop(0).folder) / "config.json")
    normalize = bool(modules) and modules[-1].kind == "Normalize"
    if normalize:
        modules.pop()
    modes = _pooling_modes(pooling)
    return EncoderSpec(
        folder=str(folder),
        model_type=config["model_type"],
        vocabulary=config["vocab_size"],
        max_length=_max_length(folder, config, settings),
        lower_case=settings.get("do_lower_case", False),
        pooling=modes,
        pools_prompt=pooling.get("include_prompt", True),
        modules=modules,
        normalize=normalize,
        dimensions=_dimensions(config["hidden_size"] * len(modes), modules),
        default_dimensions=whole.get("truncate_dim"),
        prompts={name: text or "" for name, text in (whole.get("prompts") or {}).items()},
        default_prompt_name=whole.get("default_prompt_name"),
    )


def first_position(config: dict[str, Any]) -> int:
    offset = config["model_type"] in OFFSET_POSITIONS
    return int(config.get("pad_token_id", 1)) + 1 if offset else 0


def _read_modules(root: Path) -> list[Module]:
    """A plain transformers checkpoint is mean-pooled, as sentence-transformers does it."""
    listed = read_json(root / "modules.json", [{"type": "Transformer", "path": ""}])
    modules = [Module(m["type"].rpartition(".")[2], str(root / m["path"])) for m in listed]
    if modules[0].kind != "Transformer":
        raise SetupError(f"its first module is {modules[0].kind}; only Transformer is supported")
    return [module for module in modules if module.kind != "Dropout"]


def _pooling_modes(pooling: dict[str, Any]) -> list[str]:
    named = pooling.get("pooling_mode")
    modes = [named] if isinstance(named, str) else named
    modes = modes or [mode for flag, mode in POOLING_FLAGS.items() if pooling.get(flag)] or ["mean"]
    for mode in modes:
        if mode not in POOLING_FLAGS.values():
            raise SetupError(f"its pooling, {mode!r}, is not supported")
    return modes


def _max_length(folder: Path, config: dict[str, Any], settings: dict[str, Any]) -> int:
    tokenizer = read_json(folder / "tokenizer_config.json", {})
    positions = config["max_position_embeddings"] - first_position(config)
    asked = settings.get("max_seq_length") or tokenizer.get("model_max_length") or positions
    return int(min(asked, positions))


def _dimensions(pooled: int, modules: list[Module]) -> int:
    for module in modules:
        if module.kind == "Dense":
            pooled = read_json(Path(module.folder) / "config.json")["out_features"]
        elif module.kind not in ("Normalize", "LayerNorm"):
            raise SetupError(f"its sentence-transformers module {module.kind} is not supported")
    return pooled
