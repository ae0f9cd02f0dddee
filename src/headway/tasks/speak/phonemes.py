"""Turns a text into its sentences' phoneme ids."""

import re
from collections.abc import Callable, Iterator

from headway.checkpoints.voice import VoiceSpec
from headway.errors import RequestError, SetupError, quoted
from headway.tasks.speak.espeak import Espeak, piper_for
from headway.tasks.speak.passages import passages

PAUSES = (",;:", " ")  # where a sentence may be divided, best first
LEAST_PART = 0.25  # of the room, or the pause is too early to be worth it
IDS_PER_PHONEME = 2  # each is followed by a blank
# Single letters and full stops. eSpeak gathers them in a buffer, which a longer run overflows.
DOTTED = re.compile(r"\.(?:(?:(?![^\W_]{2})[^.])*+\.){20}")
ESPEAK = Espeak()


class Phonemizer:
    def __init__(self, spec: VoiceSpec) -> None:
        self._file, self._piper = spec.settings_file, piper_for(spec.settings_file)
        self._known, language = self._piper.config.phoneme_id_map, self._piper.config.espeak_voice
        self._english = language.partition("-")[0] == "en"
        try:
            ESPEAK.phonemize(self._file, "1")
        except RequestError:
            raise SetupError(f"eSpeak has no language {quoted(language)}") from None

    def sentences(self, text: str, max_ids: Callable[[], int]) -> Iterator[list[int]]:
        """Yields an empty list after each passage, so that the caller can let others run."""
        for passage in passages(text, english=self._english):
            # To Piper, double brackets hold phonemes, and a NUL ends the text.
            plain = passage.replace("[", " ").replace("\0", " ")
            parts = filter(has_words, DOTTED.sub("\\g<0>\0", plain).split("\0"))
            for sentence in (each for part in parts for each in ESPEAK.phonemize(self._file, part)):
                phonemes = [each for each in sentence if each in self._known]
                while any(map(str.isalpha, phonemes)):
                    end = _first_part(phonemes, max_ids() // IDS_PER_PHONEME - 2)
                    yield self._piper.phonemes_to_ids(phonemes[:end])
                    phonemes = phonemes[end:]
            yield []


def has_words(text: str) -> bool:
    return any(map(str.isalnum, text))


def _first_part(phonemes: list[str], room: int) -> int:
    if len(phonemes) <= room:
        return len(phonemes)
    ends = range(room, int(LEAST_PART * room), -1)
    found = (
        end
        for marks in PAUSES
        for end in ends
        if phonemes[end - 1] == " " and (marks == " " or phonemes[end - 2] in marks)
    )
    return next(found, room)
