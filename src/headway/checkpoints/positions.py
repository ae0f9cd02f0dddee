"""Finds how many tokens a model can read."""

import logging

from headway.checkpoints.files import Json
from headway.checkpoints.preprocessing import TextSettings
from headway.config import ModelConfig
from headway.errors import SetupError

log = logging.getLogger(__name__)

# These count positions from after the padding token's id.
OFFSET_POSITIONS = {
    *("roberta", "xlm-roberta", "xlm-roberta-xl", "roberta-prelayernorm", "camembert"),
    *("mpnet", "longformer", "data2vec-text", "xmod", "luke", "ibert"),
    *("markuplm", "lilt", "layoutlmv3"),
}
POSITION_KEYS = (
    *("max_position_embeddings", "n_positions", "max_encoder_position_embeddings", "max_seq_len"),
)
# A model with one of these computes its positions, so it has no table to run out of.
COMPUTED_POSITION_KEYS = (
    *("rope_parameters", "rope_theta", "rope_scaling", "global_rope_theta", "rotary_emb_fraction"),
    "alibi",
)
RELATIVE_POSITIONS = ("t5", "mt5", "umt5", "longt5", "switch_transformers")
NO_LIMIT = 10**9  # tokenizers that have none write a larger number
ASSUMED_LENGTH = 512


def max_lengths(config: Json, text: TextSettings, options: ModelConfig) -> dict[str, int]:
    """An encoder's limits for a "query", a "document" and "" (any other input).

    As in sentence-transformers, a module's length can exceed max_position_embeddings, and a
    tokenizer's cannot.
    """
    config = config.get("text_config") or config
    given = [config[key] for key in POSITION_KEYS if (config.get(key) or 0) > 0]
    most = positions = (given[0] if given else NO_LIMIT) - first_position(config)
    stated = {task: text.stated_length(task) or 0 for task in ("", "query", "document")}
    usual = text.tokenizer.get("model_max_length") or NO_LIMIT
    if _computes_positions(config):
        most = max(positions, *given, *stated.values(), usual if usual < NO_LIMIT else 0)
    if options.max_context_tokens:
        check_context(options.max_context_tokens, most)
        return dict.fromkeys(stated, options.max_context_tokens)
    if most < (asked := max(stated.values())) - first_position(config) < NO_LIMIT / 2:
        log.warning("%s asks for %d tokens, and has %d positions", options.source, asked, most)

    def limit(own: int) -> int:
        length = min(own or min(usual, positions), most) if text.truncates else most
        return int(length) if 0 < length < NO_LIMIT / 2 else ASSUMED_LENGTH

    return {task: limit(own) for task, own in stated.items()}


def first_position(config: Json) -> int:
    is_esm = config.get("model_type") == "esm" and not _computes_positions(config)
    offset = config.get("model_type") in OFFSET_POSITIONS or is_esm
    return int(config.get("pad_token_id", 1)) + 1 if offset else 0


def check_context(tokens: int | None, positions: int) -> None:
    if tokens and tokens > positions:
        raise SetupError(f"max_context_tokens is {tokens}, and the model has {positions} positions")


def _computes_positions(config: Json) -> bool:
    if kind := config.get("position_embedding_type"):
        return kind in ("rope", "rotary", "alibi")
    is_relative = config.get("model_type") in RELATIVE_POSITIONS
    is_relative = is_relative or config.get("position_biased_input") is False  # DeBERTa
    return is_relative or any(config.get(key) for key in COMPUTED_POSITION_KEYS)
