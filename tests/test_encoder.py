"""Every architecture and sentence-transformers module, on small random checkpoints."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from headway.checkpoints.encoder import read_spec
from headway.config import ModelConfig
from headway.errors import SetupError
from headway.gateway.text import TextEncoder
from headway.gateway.vectors import vectors
from headway.runners.encoder.runner import EncoderRunner
from headway.runners.kernels import cpu
from tests.checkpoints import save_embedder, save_transformer
from tests.serving import cosines
from tests.texts import TEXTS

ROBERTA = "FacebookAI/roberta-base"
XLM_R = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"


def prepare(folder, texts, dtype=torch.float32):
    spec = read_spec(folder)
    inputs = TextEncoder(spec, ModelConfig(source=str(folder))).encode(texts)
    return spec, EncoderRunner(spec, torch.device("cpu"), dtype), inputs


def finish(steps):
    try:
        while True:
            next(steps)
    except StopIteration as end:
        return end.value


def embed(folder, dtype=torch.float32):
    spec, runner, inputs = prepare(folder, TEXTS, dtype)
    outputs = [output.tobytes() for output in finish(runner.run(inputs))]
    return vectors(outputs, spec.dimensions, normalize=spec.normalize)


def assert_matches(folder):
    expected = SentenceTransformer(str(folder), device="cpu").encode(TEXTS)
    np.testing.assert_allclose(embed(folder), expected, atol=2e-4)


@pytest.mark.parametrize("kernels", ["c", "torch"])
@pytest.mark.parametrize(
    "settings",
    [
        {"kind": "bert"},
        {"kind": "bert", "hidden_act": "gelu_new"},
        {"kind": "bert", "hidden_act": "relu", "layer_norm_eps": 0.1},
        {"kind": "roberta", "tokens": ROBERTA, "type_vocab_size": 1},
        {"kind": "xlm-roberta", "tokens": XLM_R, "type_vocab_size": 1},
    ],
    ids=str,
)
def test_architectures(tmp_path, monkeypatch, settings, kernels):
    width = cpu.WIDTHS[0] if kernels == "c" and cpu.WIDTHS else None
    monkeypatch.setattr(cpu, "best_width", lambda: width)
    assert_matches(save_embedder(tmp_path / "model", **settings))


@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_pooling_with_a_prompt(tmp_path, include_prompt):
    pooling = modules.Pooling(64, modules.Pooling.POOLING_MODES, include_prompt=include_prompt)
    prompts = {"query": "Represent this question: ", "document": ""}
    assert_matches(save_embedder(tmp_path / "model", [pooling], prompts, "query"))


def test_modules_after_pooling(tmp_path):
    after = [
        modules.Pooling(64, "cls"),
        modules.Dense(64, 48),
        modules.Normalize(),
        modules.Dropout(0.5),
        modules.LayerNorm(48),
        modules.Dense(48, 20, bias=False, activation_function=None, use_residual=True),
        modules.Normalize(),
    ]
    assert_matches(save_embedder(tmp_path / "model", after))


def test_a_plain_checkpoint_with_a_head_is_mean_pooled(tmp_path):
    assert_matches(save_transformer(tmp_path, head=transformers.AutoModelForMaskedLM))


def test_older_and_sharded_files(tmp_path, tiny):
    older, sharded = (shutil.copytree(tiny, tmp_path / name) for name in ("older", "sharded"))
    torch.save(load_file(older / "model.safetensors"), older / "pytorch_model.bin")
    vocabulary = json.loads((older / "tokenizer.json").read_text())["model"]["vocab"]
    (older / "vocab.txt").write_text("\n".join(sorted(vocabulary, key=vocabulary.get)))
    for path in (older / "tokenizer.json", *tmp_path.glob("*/model.safetensors")):
        path.unlink()
    transformers.AutoModel.from_pretrained(tiny).save_pretrained(sharded, max_shard_size="1MB")
    assert (sharded / "model.safetensors.index.json").exists()
    for folder in (older, sharded):
        np.testing.assert_allclose(embed(folder), embed(tiny), atol=1e-6)


def test_the_length_limit_and_case_come_from_the_settings(tmp_path):
    folder = save_embedder(tmp_path / "model", kind="roberta", tokens=ROBERTA)
    settings = {"max_seq_length": 9, "do_lower_case": True}
    (folder / "sentence_bert_config.json").write_text(json.dumps(settings))
    assert read_spec(folder).max_length == 9
    assert_matches(folder)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision(tiny, dtype):
    assert cosines(embed(tiny, dtype), embed(tiny)).min() > 0.995


def test_a_paused_batch_is_not_disturbed(tmp_path):
    _, runner, inputs = prepare(save_embedder(tmp_path / "model", num_hidden_layers=3), TEXTS)
    expected, steps = finish(runner.run(inputs)), runner.run(inputs)
    for _ in range(12):
        next(steps)
        assert not torch.is_inference_mode_enabled()
        finish(runner.run(inputs[:2]))
    np.testing.assert_array_equal(finish(steps), expected)


def test_a_checkpoint_cannot_name_code_to_run(tmp_path):
    folder = save_embedder(tmp_path / "model", [modules.Pooling(64), modules.Dense(64, 8)])
    path = folder / "2_Dense/config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"activation_function": "os.abort"}))
    with pytest.raises(SetupError, match=r"os\.abort"):
        embed(folder)
