"""Counts and decodes large JSON in pieces, since the decoder holds the GIL until it returns."""

import re
from collections.abc import Hashable, Iterator
from typing import cast

from msgspec import Raw, json

PIECE_BYTES = 2**16
LIST_START, LIST_END = re.compile(rb"[\s,]*+\["), re.compile(rb"\s*+\]")
SOME_IDS = re.compile(rb"[-\d\s,]{0,%d}+" % PIECE_BYTES)

_split = json.Decoder(dict[str, Raw]).decode
# A hook in Python for each key lets other threads have the GIL.
_split_in_pieces = json.Decoder(dict[Hashable, Raw], dec_hook=lambda _, key: key).decode


def split(data: bytes | memoryview) -> dict[str, Raw]:
    """An object's fields, undecoded."""
    return (
        _split(data) if len(data) <= PIECE_BYTES else cast(dict[str, Raw], _split_in_pieces(data))
    )


def has_more_than(limit: int, marks: bytes, data: memoryview) -> bool:
    """Whether so many of these characters stand outside strings."""
    if len(data) > limit:
        for piece in _without_strings(data):
            if (limit := limit - len(piece) + len(piece.translate(None, marks))) < 0:
                return True
    return False


def id_list(data: memoryview, at: int = 0) -> slice | None:
    """Where the inside of the next list is, if valid JSON has a list of integers next."""
    if not (opening := LIST_START.match(data, at)):
        return None
    end = opening.end()
    while (ids := SOME_IDS.match(data, end)) and ids.end() > end:
        end = ids.end()
    return slice(opening.end(), end) if data[end] == ord("]") else None


def id_lists(data: memoryview, most: int) -> list[memoryview] | None:
    """What is inside each list, if valid JSON is a list of at most so many lists of integers."""
    found, at = list[memoryview](), 1
    while data[0] == ord("[") and len(found) < most and (inside := id_list(data, at)):
        found.append(data[inside])
        at = inside.stop + 1
    return found if found and LIST_END.fullmatch(data, at) else None


def decode_ids(data: memoryview) -> list[int]:
    """Decodes what is inside one list of integers."""
    ids, rest = list[int](), b""
    for start in range(0, len(data), PIECE_BYTES):
        whole, _, rest = (rest + data[start : start + PIECE_BYTES]).rpartition(b",")
        ids += json.decode(b"[%b]" % whole)
    ids += json.decode(b"[%b]" % rest)
    return ids


def _without_strings(data: memoryview) -> Iterator[bytes]:
    is_in_string, backslash = False, b""
    for start in range(0, len(data), PIECE_BYTES):
        piece = (backslash + data[start : start + PIECE_BYTES]).replace(b"\\\\", b"")
        backslash = b"\\" * piece.endswith(b"\\")  # it escapes the next piece's first byte
        parts = piece.replace(b'\\"', b"").split(b'"')
        yield b"".join(parts[is_in_string::2])
        is_in_string ^= len(parts) % 2 == 0
