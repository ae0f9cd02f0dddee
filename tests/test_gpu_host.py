"""The host's side of the CUDA path, which needs no card."""

import random
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from benchmarks import gpu_check
from headway.config import ModelConfig
from headway.kernels import selection, tiles
from headway.kernels.operands import Heads
from headway.models.decoder.parts import DecoderParts
from headway.models.device import Device

LLAMA = Heads(32, 8, 128, 131_072)


def plan(starts, sizes, heads=LLAMA):
    return tiles.paged_tiles(heads, starts, sizes, [(7,)] * len(starts))


def test_a_long_stream_is_split_and_its_short_neighbors_are_not():
    decodes = plan([500] * 255 + [32_000], [1] * 256).decodes
    token, _, position, _, _, parts, _ = decodes.T
    assert (parts[token < 255] == 1).all()
    assert (token[: parts.max()] == 255).all()  # the longest splits start first
    assert (position / parts).max() < 1500


def test_a_few_tokens_after_a_long_cached_prompt_are_split():
    lists = plan([32_000], [10])
    assert not len(lists.decodes)
    assert len(lists.prefills) > 32
    assert lists.merges[:, 0].tolist() == list(range(10))


@pytest.mark.parametrize("heads", [LLAMA, Heads(14, 2, 64, 4096), Heads(71, 1, 64, 4096)])
def test_any_step_fits_its_graph_and_gives_each_partial_result_a_slot(heads):
    for rng in map(random.Random, range(100)):
        sizes = [1] * rng.choice([0, 1, 5, 200]) + rng.choices(range(1, 90), k=rng.randint(1, 8))
        starts = [int(2 ** rng.uniform(0, 17)) - 1 for _ in sizes]
        lists = plan(starts, sizes, heads)
        for each, shape in zip(lists, tiles.padded_shapes(heads, sum(sizes)), strict=False):
            assert len(each) <= shape[0]
            assert each.shape[1:] == shape[1:]
        whole, written = [], []
        for first, count, _, _, part, parts, slot in [*lists.decodes, *lists.prefills]:
            if parts == 1:
                whole += range(first, first + count)
            else:
                written += [(slot + nth * parts + part, first + nth) for nth in range(count)]
        read = [(slot + part, token) for token, slot, n in lists.merges for part in range(n)]
        assert sorted(written) == sorted(read)
        assert len(dict(read)) == len(read)
        assert all(slot < tiles.slots(heads) for slot, _ in read)
        assert sorted([*whole, *lists.merges[:, 0]]) == list(range(sum(sizes)))


@pytest.mark.parametrize("capability", [(7, 5), (8, 0)])
def test_before_ampere_models_use_float16_and_torchs_attention(
    tmp_path, monkeypatch, caplog, request, capability
):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla T4")
    request.addfinalizer(selection.is_before_ampere.cache_clear)
    save_file({"a.weight": torch.ones(2, 2).bfloat16()}, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text("{}")
    device, is_old = Device(torch.device("cuda"), 1, 1), capability < (8, 0)
    parts = DecoderParts(SimpleNamespace(folder=tmp_path), ModelConfig(source="x"), device)
    half = torch.float16 if is_old else torch.bfloat16
    assert parts._dtype == device.encoder_dtypes("auto", "bfloat16")[0] == half
    assert selection.triton_suits(device.torch_device, half) != is_old
    assert caplog.text.count("Tesla T4 is sm_75") == is_old


def test_the_check_says_when_there_is_no_card(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert gpu_check.main() == 1
    assert "No CUDA device, so nothing was checked" in capsys.readouterr().out


@pytest.mark.parametrize(("code", "verdict"), [(0, "passed"), (3, "FAILED (exit status 3)")])
def test_the_checks_report(monkeypatch, capsys, code, verdict):
    card = SimpleNamespace(name="Card", major=9, minor=0, total_memory=24 * 2**30)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: card)
    script = f"import pathlib; print('in', pathlib.Path.home()); exit({code})"
    parts = [gpu_check.Part("Tests", ["-c", script], 8), gpu_check.Part("Large", ["-V"], 60)]
    monkeypatch.setattr(gpu_check, "PARTS", parts)
    assert gpu_check.main() == bool(code)
    report = capsys.readouterr().out
    assert "Card, sm_90, 24 GiB" in report
    assert f"Tests: {verdict}\n\n```\nin ~\n```" in report
    assert "Large: NOT RUN, since it needs 60 GiB" in report
