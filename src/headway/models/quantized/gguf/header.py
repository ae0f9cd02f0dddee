"""A GGUF file's metadata and list of tensors."""

from pathlib import Path
from typing import Any

from gguf import GGUFEndian, GGUFReader

from headway.errors import SetupError, one_line

REQUIRED = object()


class BoundedReader(GGUFReader):
    """The library reads on past the end of a file, which for a damaged count takes forever."""

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        found = super()._get(offset, dtype, count, override_order)
        if len(found) != count:
            raise ValueError("it ends too soon")
        return found


class GgufHeader:
    def __init__(self, parts: list[Path]) -> None:
        self.path = parts[0]
        read = {part: _read(part) for part in parts}
        self.values = read[self.path][1]
        self.tensors = {t.name: (part, t) for part in parts for t in read[part][0].tensors}
        if self.values.get("split.count", 0) > len(parts):
            raise SetupError(f"{self.path} is one part of several: give them their original names")
        self.architecture = str(self.values.get("general.architecture", "unnamed"))
        self._asked: set[str] = set()

    def get(self, key: str, default: Any = REQUIRED) -> Any:
        """One of the architecture's settings."""
        self._asked.add(key)
        value = self.values.get(f"{self.architecture}.{key}", default)
        if value is REQUIRED:
            raise SetupError(f"the metadata in {self.path} lacks {self.architecture}.{key}")
        if isinstance(value, list):
            raise self.unsupported(f"a different {key} for each layer")
        return value

    def unasked(self) -> list[str]:
        prefix = f"{self.architecture}."
        own = (key.removeprefix(prefix) for key in self.values if key.startswith(prefix))
        return [key for key in own if key not in self._asked]

    def take_vector(self, name: str) -> list[float] | None:
        """Removes a tensor that transformers keeps in the config."""
        return self.tensors.pop(name)[1].data.tolist() if name in self.tensors else None

    def unsupported(self, what: str) -> SetupError:
        return SetupError(
            f"{self.path.name} has {what}, which is not supported in GGUF; "
            "serve the checkpoint that it was made from"
        )


def _read(path: Path) -> tuple[GGUFReader, dict[str, Any]]:
    try:
        with path.open("rb") as file:
            start = file.read(24)
        if not start.startswith(b"GGUF"):
            kind = "a Git LFS pointer" if start.startswith(b"version ") else "not a GGUF file"
            raise SetupError(f"{path} is {kind}")
        reader = BoundedReader(path)
        values = {name: field.contents() for name, field in reader.fields.items()}
    except (OSError, ValueError, LookupError, OverflowError, RecursionError) as error:
        raise SetupError(
            f"{path} is cut short or damaged, or too new for the gguf package ({one_line(error)})"
        ) from None
    if reader.endianess != GGUFEndian.LITTLE:
        raise SetupError(f"{path} is big-endian, which is not supported")
    end = max((each.data_offset + each.n_bytes for each in reader.tensors), default=0)
    if end and len(reader.data) not in (end, end + -end % int(reader.alignment)):
        raise SetupError(f"{path} is damaged: its length is not the one that its header gives")
    return reader, values
