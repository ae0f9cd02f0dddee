"""Records single layers, packed and unpacked again by AutoAWQ and GPTQModel.

Neither installs beside our torch, so the results are kept. To record them again, install
autoawq 0.2.9 and gptqmodel 7.7.0 elsewhere, and run this file there.
"""

import json
import sys
import types
from importlib.util import find_spec
from pathlib import Path

import torch
from safetensors.torch import save_file

RECORDED = Path(__file__).with_name("recorded")
SIZE = 64
GPTQ = {
    "gptq": {"sym": True},
    "gptq-asymmetric": {"meta": {"quantizer": ["gptqmodel:7.7.0"]}},
    "gptq-v2": {"checkpoint_format": "gptq_v2"},
    "gptq-act-order": {"sym": True, "desc_act": True, "group_size": 16},
    "gptq-2-bits": {"bits": 2, "checkpoint_format": "gptq_v2"},
    "gptq-8-bits": {"bits": 8, "sym": True, "group_size": -1},
    "gptq-3-bits": {"bits": 3, "sym": True},
}


def layer(bits, groups, is_symmetric):
    """A linear layer that lies on a grid, with the grid's scales and zero points."""
    shape, levels = (SIZE, int(groups.max()) + 1), 2**bits
    scales = ((0.2 + 0.2 * torch.rand(shape)) / levels).half().float()
    zeros = torch.full(shape, levels // 2) if is_symmetric else torch.randint(levels, shape)
    linear = torch.nn.Linear(SIZE, SIZE, bias=False)
    linear.weight.data = (torch.randint(levels, (SIZE, SIZE)) - zeros[:, groups]) * scales[
        :, groups
    ]
    return linear, scales, zeros


def save(name, module, expected, settings):
    tensors = {**module.state_dict(), "expected": expected.t().half()}
    tensors = {key: tensor.contiguous() for key, tensor in tensors.items()}
    save_file(tensors, RECORDED / f"{name}.safetensors", {"settings": json.dumps(settings)})


def record_gptq(name, settings):
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization import QuantizeConfig
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    own = {"bits": 4, "group_size": 32, "sym": False, "desc_act": False}
    own |= {key: settings[key] for key in own.keys() & settings.keys()}
    order = torch.randperm(SIZE) if own["desc_act"] else torch.arange(SIZE)
    groups = order // (SIZE if own["group_size"] < 0 else own["group_size"])
    module = TorchLinear(**own, in_features=SIZE, out_features=SIZE)
    module.pack_original(*layer(own["bits"], groups, own["sym"]), groups.int())
    expected = module.dequantize_weight()
    if "checkpoint_format" not in settings:
        convert_gptq_v2_to_v1_format_module(module, QuantizeConfig(bits=own["bits"]))
    save(name, module, expected, {"quant_method": "gptq"} | own | settings)


def record_awq():
    # Its __init__ imports every model, for a transformers that is long gone.
    sys.modules["awq"], paths = types.ModuleType("awq"), find_spec("awq").submodule_search_locations
    sys.modules["awq"].__path__ = paths
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    linear, scales, zeros = layer(4, torch.arange(SIZE) // 32, is_symmetric=False)
    module = WQLinear_GEMM.from_linear(linear, 4, 32, scales=scales.t(), zeros=zeros.t())
    expected = dequantize_gemm(module.qweight, module.qzeros, module.scales, 4, 32)
    settings = {"bits": 4, "group_size": 32, "version": "gemm", "zero_point": True}
    save("awq", module, expected, {"quant_method": "awq"} | settings)


if __name__ == "__main__":
    torch.manual_seed(0)
    record_awq()
    for name, settings in GPTQ.items():
        record_gptq(name, settings)
