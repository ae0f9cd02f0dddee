"""Hearing a voice at start-up: how loud it is, how fast it speaks, and what that costs."""

import time
from concurrent.futures import ThreadPoolExecutor
from statistics import mean

import numpy as np
from msgspec import structs

from headway.checkpoints.files import read_json
from headway.checkpoints.voice import VoiceSpec
from headway.models.runner import finish
from headway.models.speech.runner import next_window
from headway.models.speech.voice import Voice
from headway.protocol.inputs import Floats
from headway.protocol.speech import Sentence, Take, level_of

# In the phonetic alphabet, so that it takes no phonemizer and any language's voice can say it.
SAMPLE = "ðə mˈɔːnɪŋ tɹˈeɪn lˈɛft ðə stˈeɪʃən ɐ lˈɪtəl lˈeɪt, bˌʌt nˈəʊbɒdi sˈiːmd tə mˈaɪnd."
UNDERWAY_MS = 60_000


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
