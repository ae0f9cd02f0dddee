"""Encoders with no padding, against sentence-transformers and transformers."""

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from headway.checkpoints.encoder import EncoderSpec
from headway.config import ModelConfig, WorkerConfig
from headway.kernels import selection
from headway.models.device import Device
from headway.models.encoder.runner import EncoderRunner
from headway.models.runner import finish
from headway.protocol.inputs import Input, pack_ids
from tests.checkpoints import save_embedder, save_transformer
from tests.in_process import InProcessEncoder
from tests.server_process import cosines
from tests.texts import TEXTS as ALL_TEXTS

TEXTS = ALL_TEXTS[:8]
GROUPED = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 24}
QWEN = {"kind": "qwen3", **GROUPED}
MODERN_BERT = {"kind": "modernbert", "local_attention": 8, "global_attn_every_n_layers": 2}
GEMMA = {
    "kind": "gemma3_text",
    "use_bidirectional_attention": True,
    "sliding_window": 8,
    "layer_types": ["sliding_attention", "full_attention"],
    "query_pre_attn_scalar": 10,
    **GROUPED,
}
CLASSIFIER = transformers.AutoModelForSequenceClassification


def runner_of(folder, task="rerank", runner=None, max_length=64, **fields):
    spec = EncoderSpec(task, max_length, str(folder), **fields)
    config = ModelConfig(source=str(folder), runner=runner)
    return EncoderRunner(spec, config, Device.choose(WorkerConfig(device="cpu")))


def run(runner, rows):
    return finish(runner.encode([Input(len(ids), pack_ids(ids)) for ids in rows]))


def random_ids(*lengths):
    rng = np.random.default_rng(0)
    return [rng.integers(1000, 2000, length).tolist() for length in lengths]


@torch.inference_mode()
def alone(model, ids):
    return model(torch.tensor([ids]))


@pytest.mark.parametrize(
    ("pooling", "settings"),
    [
        ("lasttoken", QWEN),
        ("mean", QWEN | {"is_causal": False}),
        ("lasttoken", {"kind": "mistral", "sliding_window": 5, **GROUPED}),
        ("mean", GEMMA),
        ("cls", MODERN_BERT),
        ("mean", {"kind": "nomic_bert"}),
        ("cls", {"kind": "gte"}),
    ],
    ids=lambda value: value if isinstance(value, str) else value["kind"],
)
def test_embedders(tmp_path, pooling, settings):
    folder = save_embedder(tmp_path / "model", [modules.Pooling(64, pooling)], **settings)
    expected = SentenceTransformer(str(folder), device="cpu").encode(TEXTS, batch_size=1)
    model = InProcessEncoder(folder)
    assert model.runner.path == "packed"
    np.testing.assert_allclose(model.embed(TEXTS), expected, atol=2e-4)


def test_16_bit_weights_int8_and_plain_torch(tmp_path, monkeypatch):
    folder = save_transformer(tmp_path, **GEMMA | {"hidden_size": 48})
    transformers.AutoModel.from_pretrained(folder, dtype="bfloat16").save_pretrained(folder / "b")
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(folder / "b")
    reference = SentenceTransformer(str(folder / "b"), model_kwargs={"dtype": torch.float32})
    expected = reference.encode(TEXTS)
    model = InProcessEncoder(folder / "b")
    assert model.runner.path == "packed"
    np.testing.assert_allclose(model.embed(TEXTS), expected, atol=2e-4)
    monkeypatch.setattr(selection, "int8_gains", lambda: True)
    model = InProcessEncoder(folder / "b", quantization="int8")
    assert (model.runner.path, model.runner.dtype_name) == ("packed", "int8")
    assert 0.995 < cosines(model.embed(TEXTS), expected).min() < 0.9999999
    monkeypatch.setattr(selection, "isa_for_encoders", lambda: None)
    np.testing.assert_allclose(InProcessEncoder(folder / "b").embed(TEXTS), expected, atol=2e-4)


@pytest.mark.parametrize(
    "settings",
    [MODERN_BERT | {"classifier_pooling": "mean"}, {"kind": "gte"}],
    ids=lambda settings: settings["kind"],
)
def test_scoring_heads(tmp_path, settings):
    folder = save_transformer(tmp_path, head=CLASSIFIER, num_labels=1, **settings)
    rows, reference = random_ids(40, 1, 9, 12, 64, 2), CLASSIFIER.from_pretrained(folder)
    runner = runner_of(folder, labels=["LABEL_0"])
    assert runner.path == "packed"
    expected = [alone(reference, ids).logits[0] for ids in rows]
    np.testing.assert_allclose(run(runner, rows), expected, atol=2e-4)


@pytest.mark.parametrize(("runner", "path"), [(None, "packed"), ("transformers", "padded")])
def test_a_classifier_with_no_pad_token_reads_a_final_exclamation_mark(tmp_path, runner, path):
    folder = save_transformer(tmp_path, "gpt2", CLASSIFIER, "openai-community/gpt2", num_labels=2)
    texts, reference = (
        ["It works!", "It works", "!", "So it goes on"],
        CLASSIFIER.from_pretrained(folder),
    )
    rows = transformers.AutoTokenizer.from_pretrained(folder)(texts)["input_ids"]
    runner = runner_of(folder, "classify", runner, labels=["a", "b"])
    assert runner.path == path
    expected = [alone(reference, ids).logits[0] for ids in rows]
    np.testing.assert_allclose(run(runner, rows), expected, atol=2e-4)


@pytest.mark.parametrize(
    ("settings", "tokens", "path"),
    [
        (QWEN | {"tie_word_embeddings": True}, [2748, 2053], "packed"),
        (
            GEMMA | {"use_bidirectional_attention": False, "final_logit_softcapping": 2.0},
            [9],
            "packed",
        ),
        ({"kind": "gemma2", **GROUPED}, [2748, 2053], "padded"),  # its attention has a soft cap
    ],
    ids=["qwen3", "capped logits", "capped attention"],
)
def test_a_language_model_that_reranks(tmp_path, settings, tokens, path):
    head = transformers.AutoModelForCausalLM
    folder, rows = save_transformer(tmp_path, head=head, **settings), random_ids(30, 1, 12)
    reference = head.from_pretrained(folder)
    logits = np.array([alone(reference, ids).logits[0, -1, tokens].tolist() for ids in rows])
    runner = runner_of(folder, labels=["LABEL_0"], score_tokens=tokens)
    assert runner.path == path
    expected = logits[:, 0] - logits[:, 1] if len(tokens) == 2 else logits[:, 0]
    np.testing.assert_allclose(np.ravel(run(runner, rows)), expected, atol=2e-4)


@pytest.mark.parametrize("runner", [None, "transformers"])
def test_dynamic_rope_depends_on_no_other_text(tmp_path, runner):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1000.0}
    folder = save_transformer(tmp_path, "nomic_bert", rope_parameters=rope)
    rows = random_ids(200, 10, 100, 66, 100)
    fresh = (transformers.AutoModel.from_pretrained(folder) for _ in rows)
    expected = [alone(model, ids)[0][0].mean(0) for model, ids in zip(fresh, rows, strict=True)]
    runner = runner_of(folder, "embed", runner, 256, pooling=["mean"])
    np.testing.assert_allclose(run(runner, rows), expected, atol=2e-4)
    np.testing.assert_allclose(run(runner, rows[2:3]), expected[2:3], atol=2e-4)


def test_a_paused_batch_is_not_disturbed(tmp_path):
    runner = runner_of(save_transformer(tmp_path, **QWEN), "embed", pooling=["lasttoken"])
    rows = random_ids(5, 20, 33)
    expected = run(runner, rows)
    steps = runner.encode([Input(len(ids), pack_ids(ids)) for ids in rows])
    for _ in range(10):
        next(steps)
        run(runner, random_ids(7, 3))
    np.testing.assert_array_equal(finish(steps), expected)


def test_long_attention_pauses_between_heads(tmp_path, monkeypatch):
    def outputs_and_pauses():
        steps = runner.encode([Input(len(ids), pack_ids(ids))])
        return finish(runner.encode([Input(len(ids), pack_ids(ids))])), len(list(steps))

    runner = runner_of(save_transformer(tmp_path, **QWEN), "embed", pooling=["mean"])
    [ids] = random_ids(40)
    whole, pauses = outputs_and_pauses()
    monkeypatch.setattr("headway.models.encoder.packed_attention.LONG_ATTENTION", 100)
    monkeypatch.setattr("headway.kernels.cpu.thread_count", lambda: 1)
    in_parts, more_pauses = outputs_and_pauses()
    np.testing.assert_array_equal(in_parts, whole)
    assert more_pauses >= pauses + 4
