"""The split voice against its stock graph, with the noise off."""

import random

import numpy as np
import onnx
import pytest
from piper import PiperVoice, SynthesisConfig

from headway.checkpoints.voice import read_voice
from headway.config import ModelConfig, WorkerConfig
from headway.errors import SetupError
from headway.models.device import Device
from headway.models.runner import finish
from headway.models.speech.sessions import OnnxRuntime
from headway.models.speech.voice import Voice
from headway.protocol.speech import Sentence
from tests.in_process import needs_a_gpu
from tests.voices import CORI, LJSPEECH, MEDIUM, STORY, save_voice

TEXTS = ["No.", "Yes.", "Good morning to you.", STORY[0], STORY[1]]
ON_A_GPU = pytest.param("cuda", marks=needs_a_gpu)


def load(source, threads=1, device="cpu"):
    device = Device.choose(WorkerConfig(device=device, threads=threads, lanes=1))
    config = ModelConfig(source=source, noise_scale=0, noise_w=0)
    runtime = OnnxRuntime(device)
    assert runtime.on_cpu != device.is_gpu
    return Voice(read_voice(source), config, runtime)


@pytest.fixture(
    scope="module", params=["medium", "medium, threaded", "high", "three speakers", ON_A_GPU]
)
def pair(request, tmp_path_factory):
    """The split voice, some sentences, and Piper's own audio for each sentence."""
    source, speakers = {"high": CORI}.get(request.param, LJSPEECH), 1
    if request.param == "three speakers":
        source, speakers = str(save_voice(tmp_path_factory.mktemp("voice") / "v.onnx", "abc")), 3
    if request.param == "cuda":
        source = str(save_voice(tmp_path_factory.mktemp("voice") / "v.onnx", widths=MEDIUM))
    piper, stock = PiperVoice.load(read_voice(source).file), []
    for number, text in enumerate(TEXTS[:4] if request.param == "high" else TEXTS):
        ids, speaker = piper.phonemes_to_ids(piper.phonemize(text)[0]), number % speakers
        quiet = SynthesisConfig(speaker if speakers > 1 else None, noise_scale=0, noise_w_scale=0)
        stock.append((Sentence(ids, speaker, 1, 0), piper.phoneme_ids_to_audio(ids, quiet)))
    device = "cuda" if request.param == "cuda" else "cpu"
    return load(source, 2 if "threaded" in request.param else 1, device), stock


def window(voice, latents, frames):
    return frames if latents.left > frames + voice.lookahead else latents.left


def assert_equal(parts, expected):
    assert np.abs(expected).max() > 0.05
    np.testing.assert_allclose(np.concatenate(parts), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("frames", [32, 10_000])
def test_windows_equal_the_stock_graph(pair, frames):
    voice, stock = pair
    for sentence, expected in stock:
        [latents], parts = finish(voice.encode([sentence])), []
        while latents.left:
            parts += finish(voice.vocode([latents], [window(voice, latents, frames)]))
        assert_equal(parts, expected)
    assert (len(parts) > 1) == (frames == 32)


def test_batches_equal_the_stock_graph(pair):
    """First, middle and last windows of any widths, side by side."""
    (voice, stock), rng = pair, random.Random(0)
    all_latents = finish(voice.encode([sentence for sentence, _ in stock]))
    parts, widest = [[] for _ in all_latents], 0
    while rows := [row for row, latents in enumerate(all_latents) if latents.left]:
        rows = rng.sample(rows, max(len(rows) - 1, 1))
        frames = [window(voice, all_latents[row], rng.randint(32, 64)) for row in rows]
        windows = finish(voice.vocode([all_latents[row] for row in rows], frames))
        for row, samples in zip(rows, windows, strict=True):
            parts[row].append(samples)
        widest = max(widest, len(rows))
    assert widest >= 3
    for own, (_, expected) in zip(parts, stock, strict=True):
        assert_equal(own, expected)


def test_a_window_that_is_abandoned_can_be_run_again(pair):
    voice, stock = pair
    sentence, expected = stock[-1]
    [latents] = finish(voice.encode([sentence]))
    parts = finish(voice.vocode([latents], [32]))
    abandoned = voice.vocode([latents], [32])
    for _ in range(4):
        next(abandoned)
    assert_equal(parts + finish(voice.vocode([latents], [latents.left])), expected)


def test_files_that_are_no_voice(tmp_path):
    file = save_voice(tmp_path / "v.onnx")
    whole = file.read_bytes()
    other = onnx.parser.parse_model("<ir_version: 8> g (float x) => (float y) { y = Relu(x) }")
    for content in (whole[:5000], b"", b"version https://git-lfs", other.SerializeToString()):
        file.write_bytes(content)
        with pytest.raises(SetupError, match=r"v\.onnx is not a Piper voice"):
            load(str(file))
