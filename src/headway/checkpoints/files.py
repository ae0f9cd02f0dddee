"""Reads a checkpoint's JSON files."""

import json
from pathlib import Path
from typing import Any

from headway.errors import SetupError

Json = dict[str, Any]


def read_json(path: Path, default: Any = None) -> Any:
    """The file's contents, or `default` if there is one and the file is missing."""
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        if default is None:
            raise SetupError(f"{path.parent} has no {path.name}") from None
        return default
    except (OSError, ValueError, RecursionError) as error:
        raise SetupError(f"cannot read {path}: {error}") from None
