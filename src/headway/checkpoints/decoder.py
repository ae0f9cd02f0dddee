"""Reads the metadata of a text generation checkpoint."""

from pathlib import Path
from typing import ClassVar, Literal

from msgspec import Struct

from headway.checkpoints.encoder import Json, check_context
from headway.checkpoints.files import read_json
from headway.checkpoints.registry import DECODERS
from headway.config import ModelConfig
from headway.errors import SetupError

ROPE_TYPES = ("default", "linear", "llama3")


class DecoderSpec(Struct, frozen=True, tag=True):
    task: ClassVar[Literal["generate"]] = "generate"

    folder: str
    max_length: int  # in tokens, of the prompt and the output together
    vocabulary: int
    stop_ids: list[int]
    chat_template: str | None
    special_tokens: dict[str, str]  # by the names that chat templates use
    response_template: Json | None = None  # how transformers parses answers, if the checkpoint says

    @property
    def path(self) -> str:
        return self.folder


def generates(config: Json | None, options: ModelConfig) -> bool:
    """Whether to generate text. `config` is None for a sentence-transformers model."""
    architecture = ((config or {}).get("architectures") or [""])[0]
    return str(architecture).endswith(("ForCausalLM", "LMHeadModel")) and not options.pooling


def check_supported(config: Json, options: ModelConfig) -> None:
    rope = rope_settings(config)
    if config.get("model_type") not in DECODERS or options.runner:
        raise SetupError(
            f"the model is a {config['architectures'][0]}, and text is generated only by the "
            f"built-in runner, for {', '.join(DECODERS)}; to embed with it, set its pooling"
        )
    if config.get("quantization_config"):
        raise SetupError(
            'the model is already quantized; serve the original, with quantization = "int8"'
        )
    if rope["rope_type"] not in ROPE_TYPES:
        raise SetupError(f"the RoPE scaling, {rope['rope_type']}, is not one of {ROPE_TYPES}")
    if config.get("hidden_act", "silu") != "silu" or rope.get("partial_rotary_factor", 1) != 1:
        raise SetupError("only SiLU, and rotation of the whole head, are supported")


def read_decoder_spec(folder: Path, options: ModelConfig) -> DecoderSpec:
    config = read_json(folder / "config.json")
    check_supported(config, options)
    positions = config["max_position_embeddings"]
    check_context(options.max_context_tokens, positions)
    settings = read_json(folder / "special_tokens_map.json", {})
    settings |= read_json(folder / "tokenizer_config.json", {})
    special = {
        name: token["content"] if isinstance(token, dict) else token
        for name, token in settings.items()
        if name.endswith("_token") and isinstance(token, str | dict)
    }
    return DecoderSpec(
        str(folder),
        options.max_context_tokens or positions,
        config["vocab_size"],
        _stop_ids(folder, config, special.get("eos_token")),
        options.chat_template or _chat_template(folder, settings),
        special,
        given if isinstance(given := settings.get("response_template"), dict) else None,
    )


def rope_settings(config: Json) -> Json:
    """The RoPE settings in the form of transformers 5, whichever version saved them."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    theta, kind = config.get("rope_theta", 10_000), given.get("type", "default")
    return {"rope_theta": theta, "rope_type": kind, **given}


def _stop_ids(folder: Path, config: Json, end_token: str | None) -> list[int]:
    added = read_json(folder / "tokenizer.json").get("added_tokens", [])
    ids = [token["id"] for token in added if token["content"] == end_token]
    for source in (read_json(folder / "generation_config.json", {}), config):
        given = source.get("eos_token_id")
        ids += [given] if isinstance(given, int) else given or []
    if not ids:
        raise SetupError("the checkpoint names no end-of-sequence token")
    return list(dict.fromkeys(ids))


def _chat_template(folder: Path, settings: Json) -> str | None:
    if (folder / "chat_template.jinja").exists():
        return (folder / "chat_template.jinja").read_text(encoding="utf-8")
    template: str | list[dict[str, str]] | None = settings.get("chat_template")
    if isinstance(template, list):
        return next((each["template"] for each in template if each["name"] == "default"), None)
    return template
