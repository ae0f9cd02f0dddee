"""Hearing a voice at start-up: how loud it is, how fast it speaks, and what that costs."""

import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from statistics import mean

import numpy as np
from msgspec import structs

from headway.checkpoints.files import read_json
from headway.checkpoints.voice import VoiceSpec
from headway.config import ModelConfig
from headway.models.device import Device
from headway.models.runner import LoadContext, LoadedModel, finish
from headway.models.speech.runner import TextEncoder, Vocoder, next_window
from headway.models.speech.sessions import Runtime
from headway.models.speech.voice import Voice
from headway.protocol.inputs import Floats
from headway.protocol.messages import STAGE_MARK
from headway.protocol.speech import Sentence, Take, level_of

# In the phonetic alphabet, so that it takes no phonemizer and any language's voice can say it.
SAMPLE = "ðə mˈɔːnɪŋ tɹˈeɪn lˈɛft ðə stˈeɪʃən ɐ lˈɪtəl lˈeɪt, bˌʌt nˈəʊbɒdi sˈiːmd tə mˈaɪnd."
UNDERWAY_MS = 60_000
BUDGET_STEP = 16  # tokens


def weight_bytes(spec: VoiceSpec, config: ModelConfig, device: Device) -> int:
    return Path(spec.file).stat().st_size


def load(spec: VoiceSpec, context: LoadContext) -> LoadedModel:
    runtime = Runtime(context.device)
    voice = Voice(spec, context.config, runtime)
    spec, play_cost = calibrate(voice, spec, context.device.lanes)
    singer = Vocoder(voice, f"{context.name}{STAGE_MARK}audio")
    scorer = TextEncoder(voice, singer)
    text = context.calibrate(scorer, spec.file, runtime, "text", step=BUDGET_STEP)
    text = replace(text, padded=True, play_cost=play_cost)
    audio = context.calibrate(singer, spec.file, runtime, "audio", step=BUDGET_STEP)
    audio = replace(audio, name=singer.stage, padded=True)
    return LoadedModel(spec, [(text, scorer), (audio, singer)], "float32")


def calibrate(voice: Voice, spec: VoiceSpec, lanes: int) -> tuple[VoiceSpec, float]:
    """Also gives the ms on a lane for each ms that it plays, with every lane busy."""
    known = read_json(spec.settings_file)["phoneme_id_map"]
    symbols = ["^", "_", *(s for each in SAMPLE if each in known for s in (each, "_")), "$"]
    ids = [id_ for symbol in symbols for id_ in known[symbol]]
    sentence = Sentence(ids, spec.default_speaker, 1, UNDERWAY_MS)
    with ThreadPoolExecutor(lanes) as pool:
        takes = list(pool.map(_timed, [voice] * 2 * lanes, [sentence] * 2 * lanes))
    samples = np.concatenate([each for each, _ in takes])
    plays_ms = 1000 * len(samples) / len(takes) / spec.sample_rate
    cost = min(mean(ms for _, ms in part) for part in (takes[:lanes], takes[lanes:])) / plays_ms
    return structs.replace(spec, level=level_of(samples), ms_per_id=plays_ms / len(ids)), cost


def _timed(voice: Voice, sentence: Sentence) -> tuple[Floats, float]:
    started, parts = time.perf_counter(), []
    [score] = finish(voice.score([sentence]))
    while score.left:
        parts += finish(voice.sing([score], [next_window(voice, Take(sentence, score=score))]))
    return np.concatenate(parts), 1000 * (time.perf_counter() - started)
