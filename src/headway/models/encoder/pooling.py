"""Pools an input's hidden states into one vector, as sentence-transformers does."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor
from torch.nn import functional

from headway.checkpoints.encoder import EncoderSpec, Module
from headway.checkpoints.files import read_json
from headway.errors import SetupError
from headway.models.cuda_stream import upload
from headway.models.weights import Weights
from headway.protocol.inputs import Integers

Transform = Callable[[Tensor], Tensor]


class HiddenStates:
    """The concatenated hidden states of a batch. Pooling omits each text's first `skipped`."""

    def __init__(self, states: Tensor, bounds: Integers, skipped: Integers) -> None:
        self._states, self._bounds, self._skipped = states, bounds, skipped
        self._counts = bounds[1:] - bounds[:-1] - skipped

    def through(self, module: Transform) -> "HiddenStates":
        return HiddenStates(module(self._states), self._bounds, self._skipped)

    def first(self) -> Tensor:
        return self._states[upload(self._bounds[:-1] + self._skipped, self._states.device)]

    def last(self) -> Tensor:
        return self._states[upload(self._bounds[1:] - 1, self._states.device)]

    def reduce(self, mode: str, weights: ArrayLike | None = None) -> Tensor:
        """Reduces all texts in one call: a GPU launch for each would outlast the transformer."""
        ends, device = self._counts.cumsum(), self._states.device
        tokens = np.arange(ends[-1]) + (self._bounds[1:] - ends).repeat(self._counts)
        both = upload(np.concatenate([tokens, ends - self._counts]), device)
        bags = (both[: len(tokens)], self._states, both[len(tokens) :])
        scales = None if weights is None else upload(weights, device, np.float32)
        return functional.embedding_bag(*bags, mode=mode, per_sample_weights=scales)

    def mean_over_root_length(self) -> Tensor:
        return self.reduce("sum", np.repeat(self._counts**-0.5, self._counts))

    def weighted_mean(self) -> Tensor:
        totals = self._counts * (2 * self._skipped + self._counts + 1) / 2
        return self.reduce("sum", self._ranks() / np.repeat(totals, self._counts))

    def _ranks(self) -> Integers:
        """Each pooled token's place in its text, from 1."""
        before = self._counts.cumsum() - self._counts - self._skipped
        ranks: Integers = np.arange(1, self._counts.sum() + 1) - np.repeat(before, self._counts)
        return ranks


POOLINGS: dict[str, Callable[[HiddenStates], Tensor]] = {
    "cls": HiddenStates.first,
    "lasttoken": HiddenStates.last,
    "max": partial(HiddenStates.reduce, mode="max"),
    "mean": partial(HiddenStates.reduce, mode="mean"),
    "mean_sqrt_len_tokens": HiddenStates.mean_over_root_length,
    "weightedmean": HiddenStates.weighted_mean,
}


class Pooler:
    def __init__(self, spec: EncoderSpec, device: torch.device) -> None:
        self._poolings = [POOLINGS[mode] for mode in spec.pooling]
        self._token_modules = [_load_module(module, device) for module in spec.token_modules]
        self._modules = [_load_module(module, device) for module in spec.modules]

    def __call__(self, texts: HiddenStates) -> Tensor:
        for module in self._token_modules:
            texts = texts.through(module)
        parts = [pool(texts) for pool in self._poolings]
        vectors = torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]
        for module in self._modules:
            vectors = module(vectors)
        return vectors


def splade(logits: Tensor, spec: EncoderSpec) -> Tensor:
    """Two rows: the terms that have any weight, and their weights."""
    # The activations below are monotonic, so the maximum can be taken first.
    weights = (logits if spec.splade_sums else logits.amax(0, keepdim=True)).relu()
    for _ in range(spec.splade_logs):
        weights = weights.log1p()
    weights = weights.sum(0)
    terms = weights.nonzero().flatten()
    if spec.splade_terms and len(terms) > spec.splade_terms:
        terms = weights.topk(spec.splade_terms).indices.sort().values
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
    if not path.startswith("torch.") or not (
        isinstance(found, type) and issubclass(found, torch.nn.Module)
    ):
        raise SetupError(f"the Dense layer's activation, {path}, is not one of torch.nn's")
    if list(found().parameters()):
        raise SetupError(f"the Dense layer's activation, {path}, has weights of its own")
    activation: Transform = found().eval()
    return activation
