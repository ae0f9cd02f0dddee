"""Counts and decodes large JSON in pieces, since the decoder holds the GIL until it returns."""

import re
from collections.abc import Iterator

from msgspec import json

PIECE_BYTES = 2**16
ID_LIST = re.compile(rb"[\s,]*+\[([-\d\s,]*+)\]")
LIST_END = re.compile(rb"\s*+\]")


def has_more_than(limit: int, marks: bytes, data: memoryview) -> bool:
    """Whether so many of these characters stand outside strings."""
    if len(data) > limit:
        for piece in _without_strings(data):
            if (limit := limit - len(piece) + len(piece.translate(None, marks))) < 0:
                return True
    return False


def id_lists(data: memoryview, most: int) -> list[memoryview] | None:
    """What is inside each list, if valid JSON is a list of at most so many lists of integers."""
    found, at = list[memoryview](), 1
    while data[0] == ord("[") and len(found) < most and (match := ID_LIST.match(data, at)):
        found.append(data[slice(*match.span(1))])
        at = match.end()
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
