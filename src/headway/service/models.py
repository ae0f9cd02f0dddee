"""A model that runs here, with what the front needs to turn text into its inputs."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from msgspec import structs

from headway.checkpoints.decoder import DecoderSpec
from headway.checkpoints.encoder import EncoderSpec
from headway.checkpoints.voice import VoiceSpec
from headway.config import ModelConfig
from headway.protocol.messages import Loaded
from headway.scheduling import Tier
from headway.scheduling.blocks import BLOCK
from headway.scheduling.realtime import BOOKABLE
from headway.scheduling.steps import MIN_STEP_COST
from headway.tasks.encode.inputs import InputProcessor
from headway.tasks.generate.template import ChatTemplate
from headway.tasks.generate.vocabulary import Vocabulary

if TYPE_CHECKING:
    from headway.tasks.speak.phonemes import Phonemizer

log = logging.getLogger(__name__)

KINDS = {
    "embed": "a dense embedding model",
    "sparse": "a SPLADE model",
    "rerank": "a reranker",
    "classify": "a classifier",
    "generate": "a text generator",
    "speak": "a voice",
}


@dataclass(frozen=True)
class Model:
    """A model that is ready."""

    name: str
    config: ModelConfig
    spec: EncoderSpec
    text: InputProcessor
    loaded: Loaded


@dataclass(frozen=True)
class Generator:
    """A model that is ready, and writes text."""

    name: str
    config: ModelConfig
    spec: DecoderSpec
    vocabulary: Vocabulary
    template: ChatTemplate | None
    loaded: Loaded


@dataclass(frozen=True)
class Speaker:
    """A model that is ready, and speaks."""

    name: str
    config: ModelConfig
    spec: VoiceSpec
    phonemizer: "Phonemizer"
    loaded: Loaded


Ready = Model | Generator | Speaker


def with_text(name: str, config: ModelConfig, loaded: Loaded) -> Ready:
    spec, tokenizer, loaded = loaded.spec, loaded.tokenizer, structs.replace(loaded, tokenizer=None)
    if config.quantization and config.quantization != loaded.dtype:
        log.warning(
            "%s is not quantized: int8 is for decoders, and tuned encoders on a CPU with VNNI", name
        )
    if isinstance(spec, VoiceSpec):
        from headway.tasks.speak import (
            phonemes,
            synthesis,  # noqa: F401  (or a request would wait)
        )

        return Speaker(name, config, spec, phonemes.Phonemizer(spec), loaded)
    if isinstance(spec, EncoderSpec):
        return Model(name, config, spec, InputProcessor(spec, config, tokenizer), loaded)
    vocabulary = Vocabulary(tokenizer or "", spec)
    template = ChatTemplate(spec, vocabulary) if spec.chat_template else None
    return Generator(name, config, spec, vocabulary, template, loaded)


def report(model: Ready, tiers: Mapping[str, Tier]) -> None:
    if isinstance(model, Speaker):
        return _report_voice(model)
    plan, longest = model.loaded.plan, model.spec.max_length
    sizes = f"inputs of up to {longest} tokens, batches of {plan.max_tokens}"
    sizes += f" in about {plan.full_batch_ms:.0f} ms"
    if plan.divisible:
        sizes = f"a context of {longest:,} tokens, a KV cache of {plan.blocks * BLOCK:,}"
        sizes += f", a token in about {plan.cost.predict_ms(1, 1):.0f} ms"
    details = f"{KINDS[model.spec.task]} ({model.loaded.device}; {model.loaded.dtype})"
    log.info("%s is ready: %s, %s", model.name, details, sizes)
    for tier in tiers.values():
        short = f"on this device {model.name} cannot meet the {tier.name} tier's"
        room_ms = tier.first_output_ms - tier.window_ms - plan.cost.fixed_ms
        if plan.cost.marginal_ms(longest, longest**2) > room_ms:
            most = plan.cost.tokens_within(room_ms)
            log.warning("%s %.0f ms for inputs over %d tokens", short, tier.first_output_ms, most)
        if plan.divisible and MIN_STEP_COST * plan.cost.fixed_ms > tier.gap_ms:
            log.warning("%s %.0f ms between tokens under load", short, tier.gap_ms)
    return None


def _report_voice(model: Speaker) -> None:
    loaded, speakers = model.loaded, max(len(model.spec.speakers), 1)
    streams = max(int(BOOKABLE * loaded.lanes / loaded.plan.play_cost), 1)
    details = f"{model.spec.language}, speakers: {speakers}, live streams: about {streams}"
    log.info("%s is ready: a voice (%s), %s", model.name, loaded.device, details)
    if loaded.plan.play_cost > BOOKABLE:
        log.warning("on this device %s may speak slower than it is played", model.name)
