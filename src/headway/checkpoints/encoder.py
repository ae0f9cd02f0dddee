"""Reads an encoder's metadata from its transformers and sentence-transformers files."""

import logging
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct, field, structs

from headway.checkpoints.files import read_json
from headway.config import ModelConfig
from headway.errors import SetupError

log = logging.getLogger(__name__)
ModelKind = Literal["embed", "sparse", "rerank", "classify", "generate", "speak"]
Json = dict[str, Any]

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
OFFSET_POSITIONS = {
    *("roberta", "xlm-roberta", "xlm-roberta-xl", "roberta-prelayernorm", "camembert"),
    *("mpnet", "longformer", "data2vec-text", "xmod", "luke", "ibert"),
}
OTHER_HEADS = ("ForCausalLM", "LMHeadModel", "ForTokenClassification", "ForQuestionAnswering")
NO_LIMIT = 10**9  # what tokenizers write when they have none
ASSUMED_LENGTH = 512


class Module(Struct, frozen=True):
    """A sentence-transformers module."""

    kind: str
    folder: str


class EncoderSpec(Struct, frozen=True, tag=True):
    task: ModelKind
    max_length: int  # in tokens, special ones included
    folder: str = ""  # of the transformer
    vocabulary: int | None = None
    lower_case: bool = False
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt_name: str | None = None
    # Of models that embed:
    pooling: list[str] = field(default_factory=list)
    pools_prompt: bool = True
    modules: list[Module] = field(default_factory=list)  # after pooling, without a last Normalize
    normalize: bool = False  # the front applies it, if the request wants it
    default_dimensions: int | None = None
    splade_sums: bool = False  # whether SPLADE sums over tokens instead of taking the maximum
    splade_logs: int = 1  # how many times SPLADE applies log1p
    # Of models that score. If there is a pooling too, its modules give the logits.
    labels: list[str] = field(default_factory=list)
    exclusive_labels: bool = True
    # A causal LM that reranks by its last logits: of [yes], or the difference of [yes, no].
    score_tokens: list[int] = field(default_factory=list)

    @property
    def path(self) -> str:
        return self.folder


def read_spec(root: Path, options: ModelConfig) -> EncoderSpec:
    transformer, *modules = _read_modules(root)
    folder = Path(transformer.folder)
    config = read_json(folder / "config.json")
    if "model_type" not in config:
        raise SetupError(f"{folder / 'config.json'} has no model_type")
    settings = read_json(next(folder.glob("sentence_*_config.json"), folder / "absent"), {})
    whole = read_json(root / "config_sentence_transformers.json", {})
    spec = EncoderSpec(
        task="embed",
        max_length=_max_length(folder, config, settings, options.max_context_tokens),
        folder=str(folder),
        vocabulary=config.get("vocab_size"),
        lower_case=settings.get("do_lower_case", False),
        prompts={name: text or "" for name, text in (whole.get("prompts") or {}).items()},
        default_prompt_name=whole.get("default_prompt_name"),
        default_dimensions=whole.get("truncate_dim"),
    )
    architecture = (config.get("architectures") or [""])[0]
    if architecture.endswith("ForSequenceClassification") and not modules:
        return _with_labels(spec, config)
    if architecture.endswith(OTHER_HEADS) and not modules and not options.pooling:
        raise SetupError(f"the model is a {architecture}; to embed with it, set its pooling")
    if options.pooling == "splade" or (modules and modules[0].kind == "SpladePooling"):
        return _with_splade(spec, modules)
    return _with_pooling(spec, modules, root, options)


def first_position(config: Json) -> int:
    offset = config["model_type"] in OFFSET_POSITIONS
    return int(config.get("pad_token_id", 1)) + 1 if offset else 0


def check_context(tokens: int | None, positions: int) -> None:
    if tokens and tokens > positions:
        raise SetupError(f"max_context_tokens is {tokens}, and the model has {positions} positions")


def _read_modules(root: Path) -> list[Module]:
    plain = [{"type": "sentence_transformers.Transformer", "path": ""}]
    modules: list[Module] = []
    for listed in read_json(root / "modules.json", plain):
        kind = listed["type"].rpartition(".")[2]
        known = {"Pooling", "SpladePooling", "Dense", "LayerNorm", "Normalize", "Dropout"}
        allowed = known if modules else {"Transformer", "MLMTransformer"}
        if kind not in allowed or not listed["type"].startswith("sentence_transformers."):
            raise SetupError(f"the module {listed['type']} needs a runner of your own")
        if kind != "Dropout":
            modules.append(Module(kind, str(root / listed["path"])))
    return modules


def _max_length(folder: Path, config: Json, settings: Json, configured: int | None) -> int:
    positions = config.get("max_position_embeddings") or config.get("n_positions") or NO_LIMIT
    positions -= first_position(config)
    check_context(configured, positions)
    tokenizer = read_json(folder / "tokenizer_config.json", {})
    stated = configured or settings.get("max_seq_length") or tokenizer.get("model_max_length")
    length = min(stated or positions, positions)
    return int(length) if 0 < length < NO_LIMIT / 2 else ASSUMED_LENGTH


def _with_labels(spec: EncoderSpec, config: Json) -> EncoderSpec:
    named = config.get("id2label") or {}
    count = len(named) or config.get("num_labels", 2)
    return structs.replace(
        spec,
        task="rerank" if count == 1 else "classify",
        labels=[named.get(str(index), f"LABEL_{index}") for index in range(count)],
        exclusive_labels=config.get("problem_type") != "multi_label_classification",
    )


def _with_splade(spec: EncoderSpec, modules: list[Module]) -> EncoderSpec:
    own = [module for module in modules if module.kind == "SpladePooling"]
    settings = read_json(Path(own[0].folder) / "config.json", {}) if own else {}
    return structs.replace(
        spec,
        task="sparse",
        pooling=["splade"],
        splade_sums=settings.get("pooling_strategy") == "sum",
        splade_logs=2 if settings.get("activation_function") == "log1p_relu" else 1,
    )


def _with_pooling(
    spec: EncoderSpec, modules: list[Module], root: Path, options: ModelConfig
) -> EncoderSpec:
    pooling = [Path(m.folder) for m in modules if m.kind == "Pooling"] or root.glob("1_Pooling")
    settings: Json = next((read_json(folder / "config.json") for folder in pooling), {})
    modes = [options.pooling] if options.pooling else _pooling_modes(settings)
    if not modes:
        log.warning("%s names no pooling, so it gets %s", options.source, options.default_pooling)
    rest = [module for module in modules if module.kind != "Pooling"]
    normalize = bool(rest) and rest[-1].kind == "Normalize"
    rest = rest[:-1] if normalize else rest
    if options.dense_path:
        if sum(module.kind == "Dense" for module in rest) > 1:
            raise SetupError("dense_path replaces one Dense module, and the model has several")
        dense = Module("Dense", str(root / options.dense_path))
        rest = [dense, *(module for module in rest if module.kind != "Dense")]
    return structs.replace(
        spec,
        pooling=[m.replace("last_token", "lasttoken") for m in modes or [options.default_pooling]],
        pools_prompt=settings.get("include_prompt", True),
        modules=rest,
        normalize=normalize,
    )


def _pooling_modes(settings: Json) -> list[str]:
    named = settings.get("pooling_mode")
    modes = [named] if isinstance(named, str) else named
    modes = modes or [mode for flag, mode in POOLING_FLAGS.items() if settings.get(flag)]
    for mode in modes:
        if mode not in POOLING_FLAGS.values():
            raise SetupError(f"the pooling {mode!r} is not supported")
    return modes
