"""Turns a text into its sentences' phoneme ids."""

import re
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any

from piper import PiperConfig, PiperVoice

from headway.checkpoints.files import read_json
from headway.checkpoints.voice import VoiceSpec
from headway.errors import Cause, RequestError, SetupError, quoted
from headway.helpers import Resident
from headway.tasks.speak.passages import english_passages, parts

PAUSES = (",;:", " ")  # where a sentence may be divided, best first
LEAST_PART = 0.25  # of the room, or the pause is too early to be worth it
IDS_PER_PHONEME = 2  # each is followed by a blank
# Single letters and full stops. eSpeak gathers them in a buffer, which a longer run overflows.
DOTTED = re.compile(r"\.(?:(?:(?![^\W_]{2})[^.])*+\.){20}")

InHelper = Callable[[Callable[[], Any]], Awaitable[Any]]


class Phonemizer(Resident):
    def __init__(self, spec: VoiceSpec) -> None:
        super().__init__(spec)
        config = PiperConfig.from_dict(read_json(spec.settings_file))
        self._piper, self._known = PiperVoice(None, config), config.phoneme_id_map
        self._english = config.espeak_voice.partition("-")[0] == "en"
        try:
            self.phonemize("1")
        except RequestError:
            raise SetupError(f"eSpeak has no language {quoted(config.espeak_voice)}") from None

    async def sentences(
        self, text: str, max_ids: Callable[[], int], in_helper: InHelper
    ) -> AsyncIterator[list[int]]:
        """A tenant's text is read only in a helper process, since some texts crash eSpeak."""
        for part in parts(text):
            passages = await in_helper(partial(english_passages, part)) if self._english else [part]
            for passage in filter(has_words, passages):
                for phonemes in await in_helper(partial(self.phonemize, passage)):
                    while any(map(str.isalpha, phonemes)):
                        end = _first_part(phonemes, max_ids() // IDS_PER_PHONEME - 2)
                        yield self._piper.phonemes_to_ids(phonemes[:end])
                        phonemes = phonemes[end:]

    def phonemize(self, passage: str) -> list[list[str]]:
        """The phonemes of each sentence."""
        # To Piper, double brackets hold phonemes, and a NUL ends the text.
        plain = passage.replace("[", " ").replace("\0", " ")
        pieces = filter(has_words, DOTTED.sub("\\g<0>\0", plain).split("\0"))
        try:
            sentences = [each for piece in pieces for each in self._piper.phonemize(piece)]
        except Exception as error:
            message = f"eSpeak could not read the text: {error}."
            raise RequestError(Cause.MODEL_FAILED, message) from None
        return [[each for each in sentence if each in self._known] for sentence in sentences]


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
