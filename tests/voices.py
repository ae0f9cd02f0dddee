"""Voices to test with, and a speech recognizer to check their audio."""

import io
import json
import warnings
from functools import cache

import av
import jiwer
import numpy as np
import torch
from piper.phoneme_ids import DEFAULT_PHONEME_ID_MAP
from piper.train.vits.models import SynthesizerTrn
from transformers import WhisperForConditionalGeneration, WhisperProcessor

LJSPEECH = "rhasspy/piper-voices:en_US-ljspeech-medium"
CORI = "rhasspy/piper-voices:en_GB-cori-high"
JOHN = "rhasspy/piper-voices:en_US-john-medium"
WHISPER, WHISPER_RATE = "openai/whisper-tiny", 16_000
# Of the text encoder and of the vocoder, as Piper's model takes them.
SMALL = (16, 16, 32, 2, 1, 3, 0.0), ("2", (3, 5), ((1, 2), (2, 6)), (8, 8, 4), 16, (16, 16, 8))
MEDIUM = (
    (192, 192, 768, 2, 6, 3, 0.0),
    ("2", (3, 5, 7), ((1, 2), (2, 6), (3, 12)), (8, 8, 4), 256, (16, 16, 8)),
)
STORY = [
    "The old man walked down to the river every morning before the sun came up.",
    "He carried a small basket, a loaf of bread, and a book that he had read many times.",
    "When the weather was cold, he sat under the bridge and watched the boats go by.",
    "Nobody in the village knew where he had come from, or how long he would stay.",
    "One day a little girl asked him why he never brought any fish home.",
    "He smiled and told her that he was only there to listen to the water.",
    "After that she came with him every day, until the end of the summer.",
    "Many years later, she still remembered the sound of his voice.",
]


def save_voice(file, speakers=(), language="en-us", widths=SMALL, **settings):
    """A random voice, built and exported by Piper's own training code."""
    file.write_bytes(_exported(len(speakers), widths))
    described = {
        "audio": {"sample_rate": 16_000},
        "espeak": {"voice": language},
        "num_symbols": 256,
        "num_speakers": max(len(speakers), 1),
        "speaker_id_map": {name: id_ for id_, name in enumerate(speakers)},
        "phoneme_id_map": DEFAULT_PHONEME_ID_MAP,
    }
    file.with_suffix(".onnx.json").write_text(json.dumps(described | settings))
    return file


@cache
def _exported(speakers, widths):
    class Exported(SynthesizerTrn):
        def forward(self, ids, lengths, scales, sid=None):
            noise, length, noise_w = scales[0], scales[1], scales[2]
            return self.infer(ids, lengths, sid, noise, length, noise_w)[0].unsqueeze(1)

    torch.manual_seed(0)
    (text, vocoder), file = widths, io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        model = Exported(256, 8, 8, *text, *vocoder, max(speakers, 1), 8 * bool(speakers))
        model.eval().dec.remove_weight_norm()
        for coupling in model.flow.flows[::2]:  # they start as the identity
            torch.nn.init.normal_(coupling.post.weight, std=0.3)
        for layer in (*model.dec.ups, model.dec.conv_post):
            torch.nn.init.normal_(layer.weight, std=0.1)
        given = (torch.randint(256, (1, 50)), torch.tensor([50]), torch.tensor([0.6, 1, 0.8]))
        torch.onnx.export(
            model,
            (*given, torch.tensor([0]) if speakers else None),
            file,
            opset_version=15,
            input_names=["input", "input_lengths", "scales", "sid"],
            dynamic_axes={"input": {0: "rows", 1: "ids"}, "input_lengths": {0: "rows"}},
            dynamo=False,
        )
    return file.getvalue()


def decoded(content, kind, rate=24_000):
    """Decodes with FFmpeg, which must detect the format, unless the bytes are raw samples."""
    bare = {"format": "s16le", "options": {"sample_rate": "24000"}} if kind == "pcm" else {}
    with av.open(io.BytesIO(content), **bare) as file:
        resampler = av.AudioResampler("flt", "mono", rate)
        frames = [
            out for frame in [*file.decode(audio=0), None] for out in resampler.resample(frame)
        ]
    return np.concatenate([frame.to_ndarray()[0] for frame in frames])


@cache
def _whisper():
    model = WhisperForConditionalGeneration.from_pretrained(WHISPER)
    return WhisperProcessor.from_pretrained(WHISPER), model


def transcript(content, kind):
    processor, model = _whisper()
    samples = decoded(content, kind, WHISPER_RATE)
    assert len(samples) < 30 * WHISPER_RATE
    features = processor(samples, sampling_rate=WHISPER_RATE, return_tensors="pt").input_features
    ids = model.generate(features, language="en")
    return processor.batch_decode(ids, skip_special_tokens=True)[0]


def words(text):
    return _whisper()[0].tokenizer.normalize(text)


def word_error(texts, transcripts):
    return jiwer.wer([*map(words, texts)], [*map(words, transcripts)])
