"""WAV headers for streamed audio."""

import struct

RATE = 24_000
UNKNOWN_SIZE = 0xFFFFFFFF  # players then read until the stream ends


def wav_header() -> bytes:
    """Sixteen-bit mono, in the 44 bytes that the simplest readers assume."""
    shape = struct.pack("<IHHIIHH", 16, 1, 1, RATE, 2 * RATE, 2, 16)
    size = struct.pack("<I", UNKNOWN_SIZE)
    return b"RIFF" + size + b"WAVEfmt " + shape + b"data" + size


def fill_in_sizes(audio: bytearray) -> None:
    """Completes our own header. Any other audio, such as an upstream's, is left as it is."""
    header = wav_header()
    for end in (8, len(header)) if audio.startswith(header) else ():  # each counts what follows it
        struct.pack_into("<I", audio, end - 4, min(len(audio) - end, UNKNOWN_SIZE))
