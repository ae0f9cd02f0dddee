"""From the states of an input's tokens to one vector, as sentence-transformers does it."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from headway.checkpoints.encoder import EncoderSpec, Module
from headway.checkpoints.files import read_json
from headway.errors import SetupError
from headway.runners import Input
from headway.runners.weights import Weights

Transform = Callable[[Tensor], Tensor]


def _weighted_mean(states: Tensor, skipped: int) -> Tensor:
    weights = torch.arange(1, len(states) + 1, device=states.device, dtype=states.dtype) + skipped
    return weights @ states / weights.sum()


# Each takes the states to pool, and how many tokens came before them.
POOLINGS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "cls": lambda states, _: states[0],
    "lasttoken": lambda states, _: states[-1],
    "max": lambda states, _: states.amax(0),
    "mean": lambda states, _: states.mean(0),
    "mean_sqrt_len_tokens": lambda states, _: states.sum(0) / len(states) ** 0.5,
    "weightedmean": _weighted_mean,
}


class Pooler:
    def __init__(self, spec: EncoderSpec, device: torch.device) -> None:
        self._poolings = [POOLINGS[mode] for mode in spec.pooling]
        self._modules = [_load_module(module, device) for module in spec.modules]

    def __call__(self, texts: Sequence[Tensor], inputs: Sequence[Input]) -> Tensor:
        kept = [(text[i.unpooled :], i.unpooled) for text, i in zip(texts, inputs, strict=True)]
        pooled = [torch.stack([pool(*text) for text in kept]) for pool in self._poolings]
        vectors = torch.cat(pooled, dim=1)
        for module in self._modules:
            vectors = module(vectors)
        return vectors


def splade(logits: Tensor, spec: EncoderSpec) -> Tensor:
    """Two rows: the terms that have any weight, and their weights."""
    # What follows only ever rises with the logit, so the maximum can be taken first.
    weights = (logits if spec.splade_sums else logits.amax(0, keepdim=True)).relu()
    for _ in range(spec.splade_logs):
        weights = weights.log1p()
    weights = weights.sum(0)
    terms = weights.nonzero().flatten()
    return torch.stack([terms.float(), weights[terms]])


def _load_module(module: Module, device: torch.device) -> Transform:
    if module.kind == "Normalize":
        return functional.normalize
    weights = Weights(Path(module.folder), device, torch.float32)
    if module.kind == "LayerNorm":
        return weights.norm("norm", 1e-5)
    config = read_json(Path(module.folder) / "config.json")
    linear = weights.linear("linear")
    activation = _activation(config.get("activation_function", "torch.nn.Tanh"))
    if not config.get("use_residual"):
        return lambda x: activation(linear(x))
    shortcut = weights.linear("residual") if "residual.weight" in weights else torch.nn.Identity()
    return lambda x: activation(linear(x)) + shortcut(x)


def _activation(path: str) -> Transform:
    """Looked up in torch.nn and never imported, since a checkpoint must not run code."""
    found = getattr(torch.nn, path.rpartition(".")[2], None)
    if not path.startswith("torch.") or not isinstance(found, type):
        raise SetupError(f"its Dense layer's activation, {path}, is not one of torch.nn's")
    activation: Transform = found()
    return activation
