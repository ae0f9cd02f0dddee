"""Writes a GGUF file's config, tokenizer and table of tensors into a folder."""

import json
from pathlib import Path

import msgspec

from headway.checkpoints.gguf import TABLE
from headway.errors import SetupError, one_line
from headway.models.quantized.gguf.config import model_config
from headway.models.quantized.gguf.header import GgufHeader
from headway.models.quantized.gguf.tensors import make_table
from headway.models.quantized.gguf.tokenizer import save_tokenizer, stop_ids


def convert(parts: list[Path], out: Path) -> None:
    header = GgufHeader(parts)
    try:
        config = model_config(header)
        table = make_table(header, config)
        config["bos_token_id"] = header.values.get("tokenizer.ggml.bos_token_id")
        config["eos_token_id"], config["pad_token_id"] = stop_ids(header), None
        out.mkdir(parents=True, exist_ok=True)
        save_tokenizer(header, out)
    except (SetupError, OSError):
        raise
    except Exception as error:  # a value of the wrong type or range, met by any of the libraries
        raise SetupError(f"the metadata in {parts[0]} is damaged ({one_line(error)})") from None
    (out / "config.json").write_text(json.dumps(config, indent=2))
    (out / TABLE).write_bytes(msgspec.json.encode(table))
