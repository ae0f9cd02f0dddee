"""FP8 and MXFP4, against transformers."""

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.nn import functional
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from headway.errors import SetupError
from tests.quantized.checkpoints import (
    assert_serves_as,
    relative_error,
    save,
    tiny_model,
    weights_in,
    write,
)

FP8 = torch.float8_e4m3fn
BLOCKS = {"quant_method": "fp8", "weight_block_size": [32, 64]}


@pytest.mark.parametrize(
    ("shape", "suffix", "grid", "settings"),
    [
        ((96, 128), "scale_inv", (3, 2), BLOCKS),
        ((70, 100), "scale_inv", (3, 2), BLOCKS),
        ((3, 96, 128), "scale_inv", (3, 3, 2), BLOCKS),
        ((96, 128), "scale", (), {"quant_method": "fp8", "activation_scheme": "static"}),
        ((96, 128), "scale", (96, 1), {"quant_method": "fbgemm_fp8"}),
    ],
    ids=["blocks", "partial blocks", "experts", "tensor", "rows"],
)
def test_fp8(tmp_path, shape, suffix, grid, settings):
    values, scales = (100 * torch.randn(shape)).clamp(-448, 448), (1 + torch.rand(grid)) / 1000
    tensors = {"a.weight": values.to(FP8), f"a.weight_{suffix}": scales}
    weights = weights_in(write(tmp_path, tensors | {"a.input_scale": torch.ones(())}, settings))
    whole = functional.pad(values, (0, 128 - shape[-1], 0, 96 - shape[-2])).to(FP8)
    expected = Fp8Dequantize(None).convert({"weight": whole, "weight_scale_inv": scales})["weight"]
    expected = expected[..., : shape[-2], : shape[-1]]
    assert torch.equal(weights.stored("a.weight"), expected)
    assert weights.unread() == []
    if len(shape) == 2:
        assert 0 < relative_error(weights.matrix("a.weight"), expected) < 0.007


@pytest.mark.parametrize(
    ("scales", "settings", "says"),
    [
        ({}, BLOCKS, "lack a.weight_scale"),
        ({"a.weight_scale_inv": torch.ones(2, 3)}, BLOCKS, r"shape \[2, 3\]"),
        ({"a.weight_scale": torch.ones(1)}, None, "a.weight is stored as F8_E4M3"),
    ],
)
def test_fp8_is_never_read_without_its_scales(tmp_path, scales, settings, says):
    with pytest.raises(SetupError, match=says):
        weights_in(write(tmp_path, {"a.weight": torch.ones(96, 128).to(FP8)} | scales, settings))


def test_experts_in_fp8(tmp_path):
    model = tiny_model("qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=64)
    tensors = load_file(save(model, tmp_path) / "model.safetensors")
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        tensors[name] = (tensors[name] * 500).to(FP8)
        tensors[f"{name}_scale_inv"] = (1 + torch.rand(2, 1)) / 1000
    write(tmp_path, tensors, BLOCKS)
    settings = transformers.FineGrainedFP8Config(weight_block_size=(32, 64), dequantize=True)
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=settings, dtype=torch.float32
    )
    assert_serves_as(tmp_path, reference, tolerance=0.1)


def test_gpt_oss_in_mxfp4(tmp_path):
    model = tiny_model("gpt_oss", num_local_experts=4, num_experts_per_tok=2, head_dim=16)
    tensors = load_file(save(model, tmp_path) / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, depth, rows = tensors.pop(name).shape
        groups = (experts, rows, depth // 32)
        tensors[f"{name}_blocks"] = torch.randint(256, (*groups, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(120, 123, groups, dtype=torch.uint8)
    write(tmp_path, tensors, {"quant_method": "mxfp4"})
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, quantization_config=transformers.Mxfp4Config(dequantize=True), dtype=torch.float32
    )
    assert_serves_as(tmp_path, reference.float())
    weights = weights_in(tmp_path)
    expert = weights.stored("model.layers.0.mlp.experts.down_proj")[1].t()
    assert relative_error(weights.compact(expert, True), expert) == 0
