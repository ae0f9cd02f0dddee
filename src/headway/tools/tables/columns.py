"""Finding a column by its name."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from headway.errors import SetupError, quoted

TEXT_NAMES = ("text", "content", "body", "sentence", "passage", "document", "input")
MAX_COLUMNS, MAX_SHOWN = 4096, 20


@dataclass(frozen=True)
class Wanted:
    """The column that was asked for, or else the first of its usual names."""

    asked: str | None
    usual: Sequence[str] = TEXT_NAMES
    mend: str = "with --column"

    def find(self, names: Sequence[str]) -> int | None:
        """As it is written if that is there, and else in any case and punctuation."""
        plain = list(map(folded, names))
        for name in self.usual if self.asked is None else [self.asked]:
            for spellings, spelling in ((names, name), (plain, folded(name))):
                if spelling in spellings:
                    return spellings.index(spelling)
        return None

    def missing(self, path: Path, names: Sequence[str]) -> SetupError:
        shown = ", ".join(map(quoted, names[:MAX_SHOWN])) + ", …" * (len(names) > MAX_SHOWN)
        name = quoted(self.usual[0] if self.asked is None else self.asked)
        return SetupError(f"{path} has no column {name}; choose one of {shown} {self.mend}")


def folded(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold()) or name
