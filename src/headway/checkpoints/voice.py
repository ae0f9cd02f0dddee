"""Finding a Piper voice, and reading what it says about itself."""

import re
from importlib.util import find_spec
from pathlib import Path

from msgspec import Struct

from headway.checkpoints.encoder import Task
from headway.checkpoints.files import read_json
from headway.checkpoints.hub import fetch_files
from headway.errors import SetupError, one_line, quoted

PHONEME_TYPES = ("espeak", "text")
LIBRARIES = ("av", "markdown_it", "num2words", "onnx", "onnxruntime", "piper")
ON_HUB = re.compile(r"([\w.-]+/[\w.-]+(?:@[^:]+)?):([\w.-]+)")


class VoiceSpec(Struct, frozen=True, tag=True):
    file: str
    language: str
    sample_rate: int
    speakers: dict[str, int]  # empty if there is but one
    default_speaker: int
    task: Task = "speak"
    # Known once it has spoken a sample:
    level: float = 0  # root mean square, pauses aside
    ms_per_id: float = 0

    @property
    def name(self) -> str:
        return Path(self.file).stem

    @property
    def settings_file(self) -> Path:
        return Path(f"{self.file}.json")


def is_voice(source: str) -> bool:
    return source.endswith(".onnx") or (
        bool(ON_HUB.fullmatch(source)) and not Path(source).is_dir()
    )


def read_voice(source: str) -> VoiceSpec:
    if not all(map(find_spec, LIBRARIES)):
        raise SetupError("speech needs more packages: pip install '.[speech]' in Headway's folder")
    file = _locate(source)
    settings = read_json(Path(f"{file}.json"))
    try:
        kind, language = settings.get("phoneme_type", "espeak"), str(settings["espeak"]["voice"])
        speakers = {str(id_): id_ for id_ in range(settings["num_speakers"])}
        names = {str(name): int(id_) for name, id_ in settings.get("speaker_id_map", {}).items()}
        spec = VoiceSpec(
            str(file),
            settings.get("language", {}).get("code", language),
            int(settings["audio"]["sample_rate"]),
            (names or speakers) if len(speakers) > 1 else {},
            int(settings.get("default_speaker_id", 0)),
        )
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise SetupError(
            f"{file}.json does not describe a Piper voice ({one_line(error)})"
        ) from None
    if kind not in PHONEME_TYPES:
        message = f"its phoneme_type is {quoted(str(kind))}, not {' or '.join(PHONEME_TYPES)}"
        raise SetupError(message)
    return spec


def _locate(source: str) -> Path:
    on_hub = ON_HUB.fullmatch(source)
    if on_hub is None or source.endswith(".onnx"):
        file = Path(source).expanduser().absolute()  # not resolved: a link has its JSON beside it
        if not file.is_file():
            raise SetupError(f"there is no file {file}")
        return file
    repo, name = on_hub[1], on_hub[2]
    patterns = [f"{folder}{name}.onnx{suffix}" for folder in ("", "*/") for suffix in ("", ".json")]
    file_ = next(fetch_files(repo, patterns).rglob(f"{name}.onnx"), None)
    if file_ is None:
        raise SetupError(f"{repo} has no voice {name}; one is named like en_US-ljspeech-medium")
    return file_
