"""Reads a checkpoint's tensors."""

from contextlib import suppress
from math import prod
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor

from headway.checkpoints.files import read_json
from headway.errors import SetupError
from headway.kernels import Linear, Norm, make_linear, make_norm
from headway.kernels.operands import Activation, Projection, Quantized

OLD_NAMES = {"gamma": "weight", "beta": "bias"}


class Weights:
    """Returns copies on the device, so that nothing depends on the files after loading."""

    def __init__(
        self, folder: Path, device: torch.device, dtype: torch.dtype, *, int8: bool = False
    ) -> None:
        self._folder, self._device, self.dtype, self._int8 = folder, device, dtype, int8
        self._tensors = {_modern(name): tensor for name, tensor in _read(folder).items()}

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def tensor(self, *names: str) -> Tensor:
        """A tensor, or several concatenated along their first dimension."""
        return torch.cat([self.stored(name).to(self._device) for name in names]).to(self.dtype)

    def projection(self, *names: str, activation: Activation = Activation.NONE) -> Projection:
        """Several names are fused into one layer."""
        weight, biases = self.tensor(*(f"{n}.weight" for n in names)), [f"{n}.bias" for n in names]
        bias = self.tensor(*biases) if biases[0] in self else None
        stored = Quantized.of(weight) if self._int8 else weight
        return Projection(stored, bias, activation=activation)

    def linear(self, *names: str, activation: Activation = Activation.NONE) -> Linear:
        return make_linear(self.projection(*names, activation=activation))

    def norm(self, name: str, epsilon: float) -> Norm:
        return make_norm(self.tensor(f"{name}.weight"), self.tensor(f"{name}.bias"), epsilon)

    def stored(self, name: str) -> Tensor:
        if name not in self:
            raise SetupError(f"the weights in {self._folder} lack {name}")
        return self._tensors[name]


def count_parameters(folder: str) -> int:
    """Reads only the headers. A damaged file counts as empty: loading it will report the fault."""
    total = 0
    for file in Path(folder).glob("model*.safetensors"):
        with suppress(SafetensorError, OSError), safe_open(file, "pt") as tensors:
            total += sum(prod(tensors.get_slice(name).get_shape()) for name in tensors.keys())  # noqa: SIM118
    return total


def _modern(name: str) -> str:
    """Drops the name of the base model, which checkpoints with a head put first."""
    parts = name.split(".")
    if parts[0] in ("bert", "roberta", "distilbert", "mpnet"):
        del parts[0]
    return ".".join([*parts[:-1], OLD_NAMES.get(parts[-1], parts[-1])])


def _read(folder: Path) -> dict[str, Tensor]:
    if (folder / "model.safetensors").exists():
        return _read_file(folder / "model.safetensors")
    if (folder / "model.safetensors.index.json").exists():
        shards = set(read_json(folder / "model.safetensors.index.json")["weight_map"].values())
        return {name: t for shard in shards for name, t in _read_file(folder / shard).items()}
    if (folder / "pytorch_model.bin").exists():
        return dict(torch.load(folder / "pytorch_model.bin", "cpu", weights_only=True))
    raise SetupError(f"{folder} has no model.safetensors")


def _read_file(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except SafetensorError as error:
        raise SetupError(f"{path} is cut short, or is a Git LFS pointer ({error})") from None
