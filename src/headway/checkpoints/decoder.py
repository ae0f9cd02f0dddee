"""Reads the metadata of a text generation checkpoint."""

from pathlib import Path
from typing import ClassVar, Literal

from msgspec import Struct

from headway.checkpoints.adapter import AdapterSpec, read_adapters
from headway.checkpoints.files import Json, read_json
from headway.checkpoints.positions import check_context
from headway.checkpoints.quantization import check_quantization
from headway.checkpoints.registry import DECODERS
from headway.checkpoints.tokenizer_files import chat_templates, special_tokens, tokenizer_settings
from headway.config import ModelConfig
from headway.errors import SetupError

ROPE_TYPES = ("default", "linear", "llama3")  # of the tuned path
CAUSAL_HEADS = ("ForCausalLM", "LMHeadModel", "ModelWithLMHead", "GenerationDecoder")


class DecoderSpec(Struct, frozen=True, tag=True):
    """The worker settles `max_length` and `vocabulary`, which config.json may leave out."""

    task: ClassVar[Literal["generate"]] = "generate"

    folder: str
    max_length: int  # in tokens, of the prompt and the output together
    vocabulary: int
    stop_ids: list[int]
    chat_template: str | None
    special_tokens: dict[str, str]  # by the names that chat templates use
    response_template: Json | None = None  # how transformers parses answers, if the checkpoint says
    adapters: dict[str, AdapterSpec] = {}

    @property
    def path(self) -> str:
        return self.folder


def generates(config: Json | None, options: ModelConfig) -> bool:
    """Whether to generate text. `config` is None for a sentence-transformers model."""
    if not config or options.pooling or options.task == "rerank":
        return False
    architecture = str((config.get("architectures") or [""])[0])
    if architecture.endswith("ForConditionalGeneration"):  # multimodal, or an encoder-decoder
        text = config.get("text_config") or (config if "vision_config" in config else {})
        return bool(text) and not any(each.get("is_encoder_decoder") for each in (config, text))
    return architecture.endswith(CAUSAL_HEADS)


def check_supported(config: Json, options: ModelConfig) -> None:
    """Refuses what config.json alone rules out."""
    check_quantization(config)


def tuned_path_lacks(config: Json, options: ModelConfig) -> str | None:
    """Why a checkpoint of a tuned architecture needs the general path, if it does."""
    rope = rope_settings(config)
    if options.trust_remote_code and "AutoModelForCausalLM" in (config.get("auto_map") or {}):
        return "it comes with its own code"
    if rope["rope_type"] not in ROPE_TYPES:
        return f"its RoPE scaling is {rope['rope_type']}"
    if rope.get("partial_rotary_factor", config.get("partial_rotary_factor", 1)) != 1:
        return "it rotates only a part of each head"
    if config.get("hidden_act", "silu") != "silu":
        return f"its activation is {config['hidden_act']}"
    return None if "max_position_embeddings" in config else "it names no max_position_embeddings"


def read_decoder_spec(folder: Path, options: ModelConfig) -> DecoderSpec:
    config = read_json(folder / "config.json")
    check_supported(config, options)
    positions = config.get("max_position_embeddings", 0)
    if config.get("model_type") in DECODERS and not tuned_path_lacks(config, options):
        check_context(options.max_context_tokens, positions)
    settings = tokenizer_settings(folder)
    special = special_tokens(settings)
    return DecoderSpec(
        str(folder),
        options.max_context_tokens or positions,
        config.get("vocab_size", 0),
        _stop_ids(folder, config, special.get("eos_token")),
        options.chat_template or chat_templates(folder, settings).get("default"),
        special,
        given if isinstance(given := settings.get("response_template"), dict) else None,
        read_adapters(options),
    )


def rope_settings(config: Json) -> Json:
    """The RoPE settings in the form of transformers 5, whichever version saved them."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    theta, kind = config.get("rope_theta", 10_000), given.get("type", "default")
    return {"rope_theta": theta, "rope_type": kind, **given}


def _stop_ids(folder: Path, config: Json, end_token: str | None) -> list[int]:
    added = read_json(folder / "tokenizer.json").get("added_tokens", [])
    ids = [token["id"] for token in added if token["content"] == end_token]
    for source in (
        read_json(folder / "generation_config.json", {}),
        config,
        config.get("text_config"),
    ):
        given = (source or {}).get("eos_token_id")
        ids += [given] if isinstance(given, int) else given or []
    if not ids:
        raise SetupError("the checkpoint names no end-of-sequence token")
    return list(dict.fromkeys(ids))
