"""Decoding the text files that users give."""

from pathlib import Path

from headway.errors import SetupError

UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"]
UNICODE += ["utf-32", "utf-32-le", "utf-32-be"]
MIN_SAMPLE_BYTES = 64


def detect_encoding(sample: bytes, default: str = "utf-8") -> str:
    """A Unicode encoding, or `default`. Code pages are too alike to be guessed safely."""
    import chardet  # slow to import, and most processes read no file

    # chardet needs some length to see UTF-16, and takes a bad last byte for a cut character.
    sample *= MIN_SAMPLE_BYTES // (len(sample) or 1) + 2
    found = chardet.detect(sample, include_encodings=UNICODE, no_match_encoding=None)
    return (found["encoding"] or default).lower()


def read_text(path: Path, max_bytes: int) -> str:
    """Reads a small file in any Unicode encoding. Windows editors and shells write UTF-16."""
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
        if len(data) > max_bytes:
            raise SetupError(f"{path} is larger than {max_bytes:,} bytes")
        return data.decode(detect_encoding(data))
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        where = f"{path}, line {len(error.object[: error.start + 1].splitlines())}"
        raise SetupError(f"{where}: this is not UTF-8; save the file as UTF-8") from None
