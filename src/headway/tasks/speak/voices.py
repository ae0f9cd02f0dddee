"""Which model and speaker a request means by its `voice`."""

from collections.abc import Iterator
from typing import NamedTuple

from headway.errors import Cause, RequestError, SetupError, quoted
from headway.service.catalog import Catalog
from headway.service.models import Speaker

DEFAULT = "default"
MAX_INPUT_CHARS = 1_000_000
OPENAI_MODELS = ("tts-1", "gpt-4o-mini-tts")  # how their names begin
OPENAI_VOICES = {
    *("alloy", "ash", "ballad", "cedar", "coral", "echo", "fable"),
    *("marin", "nova", "onyx", "sage", "shimmer", "verse"),
}


class Choice(NamedTuple):
    model: Speaker
    speaker: int


def meant(catalog: Catalog, model: str | None) -> str | None:
    """OpenAI's names stand for the default model, unless something here has one."""
    is_ours = model in catalog.names or model in catalog.routes
    return None if model and not is_ours and model.startswith(OPENAI_MODELS) else model


def choose(catalog: Catalog, model: str | None, voice: str | None) -> Choice:
    model, voice = meant(catalog, model), voice or DEFAULT
    try:
        asked = catalog.find_speaker(model)
    except RequestError:
        if model or not (elsewhere := _served(catalog, voice)):
            raise
        return elsewhere
    mapped = asked.config.voices
    if voice not in mapped and voice not in asked.spec.speakers and voice in OPENAI_VOICES:
        voice = DEFAULT
    if found := _named(catalog, asked, mapped.get(voice, voice)):
        return found
    message = f"There is no voice {quoted(voice)}. GET /v1/audio/voices lists them."
    raise RequestError(Cause.INVALID, message, param="voice")


def listed(catalog: Catalog) -> Iterator[tuple[str, Speaker]]:
    """Every voice, by a name that finds it with the model beside it."""
    for model in catalog.speakers:
        names = [model.spec.name, *(f"{model.spec.name}/{each}" for each in model.spec.speakers)]
        yield from ((name, model) for name in (*names, *model.config.voices))


def check(catalog: Catalog) -> None:
    for model in catalog.speakers:
        for name, target in model.config.voices.items():
            if target not in catalog.names and not _named(catalog, model, target):
                problem = f"{quoted(target)} is neither one of its speakers nor a voice served here"
                raise SetupError(f"models.{model.name}.voices.{name}: {problem}")


def _named(catalog: Catalog, asked: Speaker, voice: str) -> Choice | None:
    if voice in asked.spec.speakers:
        return Choice(asked, asked.spec.speakers[voice])
    if voice == DEFAULT:
        return Choice(asked, asked.spec.default_speaker)
    return _served(catalog, voice, asked)


def _served(catalog: Catalog, voice: str, *preferred: Speaker) -> Choice | None:
    """`voice` is a model's name or its file's, alone or with a slash and a speaker."""
    for name, speaker in ((voice, ""), voice.rpartition("/")[::2]):
        if name in catalog.names and name not in catalog.upstreams:
            models = [catalog.find_speaker(name)]
        else:
            models = [each for each in (*preferred, *catalog.speakers) if each.spec.name == name]
        if models and (not speaker or speaker in models[0].spec.speakers):
            spec = models[0].spec
            return Choice(models[0], spec.speakers.get(speaker, spec.default_speaker))
    return None
