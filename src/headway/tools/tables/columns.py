"""Finding a column by its name."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from headway.errors import SetupError, quoted

TEXT_NAMES = ("text", "content", "body", "sentence", "passage", "document", "input")
MAX_COLUMNS, MAX_SHOWN = 4096, 20


@dataclass(frozen=True)
class ColumnSelector:
    """Selects the requested column, or else the first default name that the table has."""

    requested: str | None
    defaults: Sequence[str] = TEXT_NAMES
    fix: str = "with --column"

    def find(self, names: Sequence[str]) -> int | None:
        """Prefers an exact match, then one that ignores case and punctuation."""
        plain = list(map(normalize_name, names))
        for name in self.defaults if self.requested is None else [self.requested]:
            for variants, variant in ((names, name), (plain, normalize_name(name))):
                if variant in variants:
                    return variants.index(variant)
        return None

    def missing(self, path: Path, names: Sequence[str]) -> SetupError:
        shown = ", ".join(map(quoted, names[:MAX_SHOWN])) + ", …" * (len(names) > MAX_SHOWN)
        name = quoted(self.defaults[0] if self.requested is None else self.requested)
        return SetupError(f"{path} has no column {name}; choose one of {shown} {self.fix}")


def normalize_name(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold()) or name
