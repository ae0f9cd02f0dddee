"""Decoders with no tuned forward pass, and the self-check that chooses a decoder's path."""

import gc
import json
import logging
from array import array

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from headway.checkpoints.hub import fetch
from headway.errors import SetupError
from headway.kernels import selection
from headway.models.decoder import deferred, llama
from headway.models.runner import BatchItem, finish
from headway.models.stored import StoredTensor
from headway.scheduling import Failed
from tests.architectures import (
    PROMPTS,
    TOLERANCE,
    judge,
    reference_of,
    save_random,
    worst_difference,
)
from tests.in_process import InProcessDecoder

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
SAMPLE = [
    ("gemma2", "general", {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 3.0}),
    ("gemma3", "general", {}),  # with a vision tower
    ("gemma3n_text", "general", {}),  # layers share keys and values
    ("phi3", "general", {"partial_rotary_factor": 0.5}),  # as Phi-4-mini
    ("qwen3_moe", "general", {}),
    ("gpt_oss", "general", {}),  # sinks
    ("gpt2", "general", {}),
    ("deepseek_v3", "general", {}),  # keys are wider than values
    ("qwen2", "general", {"rope_parameters": YARN}),
    ("llama4_text", "per-sequence", {}),  # its chunks are only in its mask
    ("qwen3_5_text", "per-sequence", {}),
    ("lfm2", "per-sequence", {}),
    ("mamba", "token-by-token", {}),  # transformers drops its state between chunks
    ("openai-gpt", "refused", {}),
]
OWN_CODE = """
import torch
from transformers import LlamaForCausalLM

class Projected(LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.extra = torch.nn.Linear(64, 64)
        self.register_buffer("gain", torch.linspace(1, 2, 64), persistent=False)
        self.model.norm.register_forward_hook(lambda _, __, x: self.extra(x) * self.gain)
"""


def edit_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


def edit_weights(folder, changes):
    weights = load_file(folder / "model.safetensors") | changes
    kept = {name: each.clone() for name, each in weights.items() if each is not None}
    save_file(kept, folder / "model.safetensors")


def assert_matches(decoder, reference, ids=PROMPTS[0]):
    np.testing.assert_allclose(decoder.logits(ids), reference(ids), atol=TOLERANCE)


@pytest.mark.parametrize(("kind", "outcome", "settings"), SAMPLE, ids=[k for k, _, _ in SAMPLE])
def test_a_sample_of_the_sweep(tmp_path, kind, outcome, settings):
    verdict = judge(tmp_path, kind, **settings)
    assert verdict.outcome == outcome, verdict.detail


def test_gpt2_gives_transformers_greedy_text():
    name = "openai-community/gpt2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    reference = transformers.AutoModelForCausalLM.from_pretrained(name)
    prompts = tokenizer(["The capital of France is", "In a hole in the ground there"])["input_ids"]
    decoder = InProcessDecoder(fetch(name, with_code=False))
    assert (decoder.runner.path, decoder.runner.max_length) == ("general", 1024)
    for ids, answer in zip(prompts, decoder.generate(prompts, 20), strict=True):
        expected = reference.generate(torch.tensor([ids]), max_new_tokens=20, do_sample=False)
        assert ids + [token.id for token in answer] == expected[0].tolist()
    assert (
        InProcessDecoder(fetch(name, with_code=False), quantization="int8").runner.path == "general"
    )


def test_the_general_path_on_plain_torch(tmp_path, monkeypatch):
    monkeypatch.setattr(selection, "isa_for_decoders", lambda: None)
    assert judge(tmp_path, "gpt_oss").outcome == "general"


def test_the_general_path_can_be_forced_and_has_the_prefix_cache(tmp_path):
    reference = reference_of(tmp_path, save_random(tmp_path, "qwen3"))
    decoder = InProcessDecoder(tmp_path, runner="transformers")
    assert decoder.runner.path == "general"
    assert len(decoder.runner.model.patterns.layers) == 4  # all are fused
    assert worst_difference(decoder, reference) < TOLERANCE
    assert decoder.generate(PROMPTS[:1], 1)[0][0].cached == 32


def test_a_clamp_that_the_probes_never_reach_is_kept(tmp_path):
    for limit, fused in [(None, 4), (500.0, 0)]:
        save_random(tmp_path, "olmo", clip_qkv=limit)
        assert len(InProcessDecoder(tmp_path).runner.model.patterns.attentions) == fused


def test_a_window_that_is_only_in_the_mask_and_longer_than_the_probes(tmp_path):
    reference = reference_of(tmp_path, save_random(tmp_path, "phimoe", sliding_window=90))
    decoder = InProcessDecoder(tmp_path)
    assert [heads.window for heads in decoder.runner.model.heads] == [90] * 4
    ids = PROMPTS[0] * 3
    assert np.median(np.abs(decoder.logits(ids) - reference(ids))[90:].max(1)) < TOLERANCE


def test_longrope_keeps_one_set_of_factors(tmp_path):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 8, "long_factor": [4.0] * 8}
    settings = {"rope_parameters": rope, "original_max_position_embeddings": 64}
    reference = reference_of(tmp_path, save_random(tmp_path, "phi3", **settings))
    short = InProcessDecoder(tmp_path)
    assert short.runner.max_length == 64
    assert_matches(short, reference)
    long, ids = InProcessDecoder(tmp_path, max_context_tokens=200), PROMPTS[0] * 2
    np.testing.assert_allclose(long.logits(ids[:30]), reference(ids)[:30], atol=TOLERANCE)
    with pytest.raises(SetupError, match="has 256 positions"):
        InProcessDecoder(tmp_path, max_context_tokens=300)


@pytest.mark.parametrize("kind", ["gemma2", "lfm2"])
def test_another_step_may_run_at_each_pause_point(tmp_path, kind):
    reference = reference_of(tmp_path, save_random(tmp_path, kind))
    model, (ids, other, _) = InProcessDecoder(tmp_path).runner.model, PROMPTS
    steps, pauses = model.logits(ids, [BatchItem(None, 0, 45, (0, 1, 2))], [44]), 0
    try:
        while True:
            next(steps)
            pauses += 1
            finish(model.logits(other, [BatchItem(None, 0, 14, (3,))], [13]))
    except StopIteration as end:
        logits = end.value
    assert pauses == 4
    np.testing.assert_allclose(logits, reference(ids)[-1:], atol=TOLERANCE)


def test_kv_blocks_of_unequal_layers_move_between_workers(tmp_path):
    reference = reference_of(tmp_path, save_random(tmp_path, "mimo_v2_flash"))
    first, second = (InProcessDecoder(tmp_path).runner.model for _ in range(2))
    assert len({heads.keys for heads in first.heads}) == 2
    ids = PROMPTS[0]
    finish(first.logits(ids[:32], [BatchItem(None, 0, 32, (0, 1))], []))
    second.write_blocks([7, 5], first.read_blocks([0, 1]))
    logits = finish(second.logits(ids[32:], [BatchItem(None, 32, 13, (7, 5, 6))], [12]))
    np.testing.assert_allclose(logits, reference(ids)[-1:], atol=TOLERANCE)


def test_recurrent_states_are_bounded_by_the_cache(tmp_path, monkeypatch):
    def counted(ids, items, wanted):
        logits = yield from real(ids, items, wanted)
        held.append(sum(state.cache is not None for state in model._states.values()))
        return logits

    save_random(tmp_path, "mamba")
    decoder, held = InProcessDecoder(tmp_path), []
    model = decoder.runner.model
    real = model.logits
    monkeypatch.setattr(model, "logits", counted)
    decoder.restart(blocks=2 * model.state_blocks + 5)
    answers = decoder.generate([PROMPTS[1]] * 6, 25)
    assert all(answer == answers[0] and len(answer) == 25 for answer in answers)
    assert max(held) == 2
    gc.collect()
    assert not model._states


def test_a_recurrent_state_survives_a_neighbor_that_fails(tmp_path):
    def spoil(ids, items, wanted):
        if len(items) == 2 and items[1].start == 16:
            items[1].payload._generated = array("i", [10**6] * 3)
            ids = [ids[0], 10**6]
        return real(ids, items, wanted)

    save_random(tmp_path, "lfm2")
    decoder = InProcessDecoder(tmp_path)
    [expected], real = decoder.generate(PROMPTS[:1], 8), decoder.runner.model.logits
    decoder.runner.model.logits = spoil
    answer, spoiled = decoder.generate(PROMPTS[:2], 8)
    assert (answer, type(spoiled[3])) == (expected, Failed)


def test_a_path_that_disagrees_gives_way_to_the_next(tmp_path, monkeypatch, caplog):
    reference = reference_of(tmp_path, save_random(tmp_path, "llama"))
    assert InProcessDecoder(tmp_path).runner.path == "tuned"
    monkeypatch.setattr(llama, "_frequencies", lambda c, real=llama._frequencies: real(c) / 2)
    decoder = InProcessDecoder(tmp_path)
    assert decoder.runner.path == "general"
    assert "the tuned path differs from transformers" in caplog.text
    assert_matches(decoder, reference)


def test_the_tuned_path_serves_what_transformers_cannot_build(tmp_path, caplog):
    reference = reference_of(tmp_path, save_random(tmp_path, "llama"))
    edit_config(tmp_path, pad_token_id=10**6)
    assert_matches(InProcessDecoder(tmp_path), reference)
    assert "the tuned path is not checked" in caplog.text


def test_a_model_that_gives_nan_is_refused(tmp_path):
    save_random(tmp_path, "llama")
    edit_weights(tmp_path, {"model.norm.weight": torch.full([64], torch.nan)})
    with pytest.raises(SetupError, match=r"tuned path differs .* logits is nan"):
        InProcessDecoder(tmp_path)


@pytest.mark.parametrize("runner", [None, "transformers"])
def test_unused_and_missing_weights_are_named(tmp_path, caplog, runner):
    save_random(tmp_path, "llama", tie_word_embeddings=True)
    table = load_file(tmp_path / "model.safetensors")["model.embed_tokens.weight"]
    harmless = {"lm_head.weight": table, "model.layers.0.mlp.down_proj.bias": torch.zeros(64)}
    edit_weights(tmp_path, harmless)
    with caplog.at_level(logging.WARNING):
        InProcessDecoder(tmp_path, runner=runner)
    assert not caplog.text
    edit_weights(tmp_path, {"extra.weight": torch.ones(2, 2)})
    InProcessDecoder(tmp_path, runner=runner)
    assert "does not use: extra.weight" in caplog.text
    edit_weights(tmp_path, {"model.norm.weight": None})
    with pytest.raises(SetupError, match=r"lack model\.norm\.weight"):
        InProcessDecoder(tmp_path, runner=runner)


def test_weights_that_transformers_skips_are_named(tmp_path, caplog):
    save_random(tmp_path, "gpt2")  # its pattern for old masks also matches `c_attn.bias`
    edit_weights(tmp_path, {"transformer.h.0.attn.bias": torch.ones(1, 1, 8, 8)})
    with caplog.at_level(logging.INFO):
        InProcessDecoder(tmp_path)
    assert "transformers skips: transformer.h.0.attn.bias\n" in caplog.text


def test_a_checkpoint_with_its_own_code(tmp_path, monkeypatch):
    folder, scope = tmp_path / "model", {"__name__": __name__}
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    save_random(folder, "llama")
    (folder / "own.py").write_text(OWN_CODE)
    edit_config(folder, auto_map={"AutoModelForCausalLM": "own.Projected"})
    edit_weights(folder, {"extra.weight": torch.randn(64, 64) / 8, "extra.bias": torch.randn(64)})
    with pytest.raises(SetupError, match=r"no place for extra\.bias.*--trust-remote-code"):
        InProcessDecoder(folder)
    exec(OWN_CODE, scope)
    model = scope["Projected"](transformers.LlamaConfig.from_pretrained(folder))
    model.requires_grad_(False).load_state_dict(load_file(folder / "model.safetensors"))
    decoder = InProcessDecoder(folder, trust_remote_code=True)
    assert_matches(decoder, lambda ids: model(torch.tensor([ids])).logits[0])


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("llama", {"tie_word_embeddings": True}), ("qwen3_moe", {}), ("gpt_oss", {}), ("gemma3", {})],
)
def test_loading_reads_each_matrix_of_the_text_model_once(tmp_path, monkeypatch, kind, settings):
    def counted(entry, start=0, stop=None, real=StoredTensor.chunks):
        for at, chunk in real(entry, start, stop):
            read.append(chunk.numel() * (chunk.ndim > 1))
            yield at, chunk

    save_random(tmp_path, kind, **settings)
    monkeypatch.setattr(StoredTensor, "chunks", counted)
    monkeypatch.setattr(deferred, "SLICE_VALUES", 1000)
    monkeypatch.setattr("headway.models.self_check.SelfCheck._checked", lambda *a: a[3]())
    read, saved = [], load_file(tmp_path / "model.safetensors")
    InProcessDecoder(tmp_path)
    text = [t for n, t in saved.items() if "vision" not in n and "multi_modal" not in n]
    assert sum(read) == pytest.approx(sum(t.numel() for t in text if t.ndim > 1), rel=0.02)
