"""From a text to the ids of its sentences."""

from collections.abc import Callable, Iterator

from piper import PiperConfig, PiperVoice

from headway.checkpoints.files import read_json
from headway.checkpoints.voice import VoiceSpec
from headway.errors import SetupError, quoted
from headway.gateway.speech.passages import passages

PAUSES = (",;:", " ")  # where a sentence may be divided, best first
LEAST_PART = 0.25  # of the room, or the pause is too early to be worth it
IDS_PER_PHONEME = 2  # each is followed by a blank


class Phonemizer:
    """Piper's own, which keeps state in a C library: call it from one thread."""

    def __init__(self, spec: VoiceSpec) -> None:
        config = PiperConfig.from_dict(read_json(spec.settings_file))
        self._piper = PiperVoice(None, config)
        self._known = config.phoneme_id_map
        self._english = config.espeak_voice.partition("-")[0] == "en"
        try:
            self._piper.phonemize("1")
        except RuntimeError:
            raise SetupError(f"eSpeak has no language {quoted(config.espeak_voice)}") from None

    def sentences(self, text: str, most_ids: Callable[[], int]) -> Iterator[list[int]]:
        """Gives an empty one after each bit of work, so that its caller can let others run."""
        for passage in passages(text, english=self._english):
            # To Piper, double brackets hold phonemes, and a NUL ends the text.
            plain = passage.replace("[", " ").replace("\0", " ")
            for sentence in self._piper.phonemize(plain) if has_words(plain) else ():
                phonemes = [each for each in sentence if each in self._known]
                while any(map(str.isalpha, phonemes)):
                    end = _first_part(phonemes, most_ids() // IDS_PER_PHONEME - 2)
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
