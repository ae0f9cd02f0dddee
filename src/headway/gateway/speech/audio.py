"""Encoding audio as it is made."""

import struct
from contextlib import suppress
from fractions import Fraction
from typing import NamedTuple

import av

from headway.runners import Floats

RATE = 24_000
UNKNOWN_SIZE = 0xFFFFFFFF  # in a WAV header: players read on until the stream ends
SLOWEST_TEMPO, FASTEST_TEMPO = 0.5, 2  # of one atempo filter; past 2 it skips samples


class Codec(NamedTuple):
    container: str
    name: str
    samples: str
    options: dict[str, str]
    container_options: dict[str, str]


# Each at a quick setting: an encoder's time is taken from the voices.
CODECS = {
    "mp3": Codec(
        "mp3",
        "libmp3lame",
        "fltp",
        {"b": "64k", "compression_level": "7"},
        {"write_xing": "0", "id3v2_version": "0"},
    ),
    "opus": Codec(
        "ogg", "libopus", "flt", {"b": "48k", "compression_level": "3"}, {"page_duration": "20000"}
    ),
    "aac": Codec("adts", "aac", "fltp", {"b": "64k", "aac_coder": "fast"}, {}),
    "flac": Codec("flac", "flac", "s16", {"frame_size": "1152"}, {"metadata_header_padding": "0"}),
}


class Encoder:
    """Takes a voice's samples to the speed asked for, to 24 kHz, and into a format."""

    def __init__(self, kind: str, rate: int, speed: float) -> None:
        self._rate, self._taken = rate, 0
        self._written = bytearray(_wav_header() if kind == "wav" else b"")
        self._codec = codec = CODECS.get(kind)
        self._filters = _filters(rate, speed, codec.samples if codec else "s16")
        if codec:
            options = {"flush_packets": "1", **codec.container_options}
            self._file = av.open(self, "w", codec.container, container_options=options)
            stream = self._file.add_stream(codec.name, RATE, codec.options, layout="mono")
            assert isinstance(stream, av.AudioStream)
            self._stream, stream.format = stream, av.AudioFormat(codec.samples)

    def encode(self, samples: Floats) -> bytes:
        frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
        frame.sample_rate, frame.pts = self._rate, self._taken
        self._taken += len(samples)
        self._push(frame)
        return self._take_written()

    def finish(self) -> bytes:
        self._push(None)
        if self._codec:
            self._file.mux(self._stream.encode(None))
            self._file.close()
        return self._take_written()

    def write(self, data: bytes) -> int:
        """For the container."""
        self._written += data
        return len(data)

    def _push(self, frame: av.AudioFrame | None) -> None:
        self._filters.push(frame)
        with suppress(BlockingIOError, EOFError):
            while isinstance(filtered := self._filters.pull(), av.AudioFrame):
                if self._codec:
                    self._file.mux(self._stream.encode(filtered))
                else:
                    self._written += filtered.to_ndarray().astype("<i2", copy=False).tobytes()

    def _take_written(self) -> bytes:
        written, self._written = bytes(self._written), bytearray()
        return written


def _filters(rate: int, speed: float, samples: str) -> av.filter.Graph:
    """Speed is a change of tempo: a voice asked to hurry drops sounds, and is harder to follow."""
    graph = av.filter.Graph()
    graph.threads = 1
    source = graph.add_abuffer(None, rate, "flt", "mono", time_base=Fraction(1, rate))
    steps = 1 if SLOWEST_TEMPO <= speed <= FASTEST_TEMPO else 2
    tempo = [graph.add("atempo", str(speed ** (1 / steps))) for _ in range(steps) if speed != 1]
    shape = graph.add("aformat", sample_fmts=samples, sample_rates=str(RATE))
    graph.link_nodes(source, *tempo, shape, graph.add("abuffersink")).configure()
    return graph


def _wav_header() -> bytes:
    """Sixteen-bit mono, in the 44 bytes that the simplest readers take for granted."""
    shape = struct.pack("<IHHIIHH", 16, 1, 1, RATE, 2 * RATE, 2, 16)
    size = struct.pack("<I", UNKNOWN_SIZE)
    return b"RIFF" + size + b"WAVEfmt " + shape + b"data" + size
