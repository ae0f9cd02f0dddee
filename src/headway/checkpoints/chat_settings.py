"""Reads the chat template and the special tokens that are saved with a tokenizer."""

from pathlib import Path

from headway.checkpoints.files import read_json


def read_special_tokens(folder: Path) -> dict[str, str]:
    """By the names that chat templates use."""
    settings = read_json(folder / "special_tokens_map.json", {})
    settings |= read_json(folder / "tokenizer_config.json", {})
    return {
        name: token["content"] if isinstance(token, dict) else token
        for name, token in settings.items()
        if name.endswith("_token") and isinstance(token, str | dict)
    }


def read_chat_template(folder: Path) -> str | None:
    if (folder / "chat_template.jinja").exists():
        return (folder / "chat_template.jinja").read_text(encoding="utf-8")
    settings = read_json(folder / "tokenizer_config.json", {})
    template: str | list[dict[str, str]] | None = settings.get("chat_template")
    if isinstance(template, list):
        return next((each["template"] for each in template if each["name"] == "default"), None)
    return template
