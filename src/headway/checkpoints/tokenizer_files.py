"""Reads what transformers keeps beside a tokenizer: its settings and chat templates."""

from pathlib import Path

import msgspec

from headway.checkpoints.files import Json, read_json


class _Truncation(msgspec.Struct):
    direction: str = "Right"


class _TokenizerHead(msgspec.Struct):
    """Decoding only this skips the vocabulary, which may take a second with the GIL held."""

    truncation: _Truncation | None = None


def tokenizer_settings(folder: Path) -> Json:
    older: Json = read_json(folder / "special_tokens_map.json", {})
    newer: Json = read_json(folder / "tokenizer_config.json", {})
    return older | newer


def special_tokens(settings: Json) -> dict[str, str]:
    """By the names that chat templates use."""
    return {
        name: token["content"] if isinstance(token, dict) else token
        for name, token in settings.items()
        if name.endswith("_token") and isinstance(token, str | dict)
    }


def chat_templates(folder: Path, settings: Json) -> dict[str, str]:
    """By name. The usual one is "default"."""
    files = {file.stem: file for file in folder.glob("additional_chat_templates/*.jinja")}
    if (usual := folder / "chat_template.jinja").exists():
        files["default"] = usual
    if files:
        return {name: file.read_text(encoding="utf-8") for name, file in files.items()}
    given = (read_json(folder / "chat_template.json", {}) or settings).get("chat_template")
    if isinstance(given, list):
        return {each["name"]: each["template"] for each in given}
    return {"default": given} if isinstance(given, str) else given or {}


def truncation_side(folder: Path, settings: Json) -> str:
    if side := settings.get("truncation_side"):
        return str(side)
    try:
        head = msgspec.json.decode((folder / "tokenizer.json").read_bytes(), type=_TokenizerHead)
    except (OSError, msgspec.DecodeError):  # loading the tokenizer will report a fault
        return "right"
    return (head.truncation or _Truncation()).direction.lower()


def token_id(folder: Path, token: str) -> int | None:
    description = read_json(folder / "tokenizer.json")
    vocabulary = description["model"]["vocab"]
    if isinstance(vocabulary, list):  # Unigram's pieces and scores
        vocabulary = {piece: id_ for id_, (piece, _) in enumerate(vocabulary)}
    added = {each["content"]: each["id"] for each in description.get("added_tokens", [])}
    found: int | None = added.get(token, vocabulary.get(token))
    return found
