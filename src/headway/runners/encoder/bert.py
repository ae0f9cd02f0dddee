"""The forward pass of BERT, RoBERTa and XLM-R over packed tokens."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from headway.checkpoints.encoder import first_position
from headway.runners import Steps
from headway.runners.encoder.packing import Packed
from headway.runners.kernels import Linear, Norm, attention
from headway.runners.weights import Weights

MODEL_TYPES = {"bert", "roberta", "xlm-roberta", "camembert"}
# In place: the widest tensor of a layer is not allocated twice.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": torch.ops.aten.gelu_.default,
    "gelu_new": partial(torch.ops.aten.gelu_.default, approximate="tanh"),
    "gelu_pytorch_tanh": partial(torch.ops.aten.gelu_.default, approximate="tanh"),
    "relu": torch.relu_,
    "silu": partial(functional.silu, inplace=True),
}


def supports(config: dict[str, Any]) -> bool:
    return (
        config["model_type"] in MODEL_TYPES
        and config.get("hidden_act", "gelu") in ACTIVATIONS
        and config.get("position_embedding_type", "absolute") == "absolute"
        and not config.get("is_decoder")
        and not config.get("auto_map")  # its own code may compute anything
    )


@dataclass(frozen=True, slots=True)
class Layer:
    qkv: Linear
    out: Linear
    attention_norm: Norm
    up: Linear
    down: Linear
    output_norm: Norm


class Bert:
    padded = False

    def __init__(self, config: dict[str, Any], weights: Weights) -> None:
        epsilon = config.get("layer_norm_eps", 1e-12)
        self._heads = config["num_attention_heads"]
        self._activation = ACTIVATIONS[config.get("hidden_act", "gelu")]
        self._first_position = first_position(config)
        self._words = weights.tensor("embeddings.word_embeddings.weight")
        self._positions = weights.tensor("embeddings.position_embeddings.weight")
        self._positions += weights.tensor("embeddings.token_type_embeddings.weight")[0]
        self._norm = weights.norm("embeddings.LayerNorm", epsilon)
        self._layers = [
            _read_layer(weights, f"encoder.layer.{index}", epsilon)
            for index in range(config["num_hidden_layers"])
        ]

    def forward(self, batch: Packed) -> Steps[Tensor]:
        """The state of every token. It may be paused after each matrix product."""
        x = self._embed(batch)
        for layer in self._layers:
            qkv = layer.qkv(x).view(len(x), 3, self._heads, -1)
            yield
            x = layer.attention_norm(layer.out(attention(qkv, batch.bounds), residual=x))
            yield
            wide = self._activation(layer.up(x))
            yield
            x = layer.output_norm(layer.down(wide, residual=x))
            yield
        return x

    def _embed(self, batch: Packed) -> Tensor:
        x = functional.embedding(batch.tensor(batch.ids), self._words)
        x += functional.embedding(batch.tensor(self._position_ids(batch)), self._positions)
        return self._norm(x)

    def _position_ids(self, batch: Packed) -> np.ndarray:
        if not self._first_position:
            return np.arange(len(batch.ids)) - np.repeat(batch.bounds[:-1], batch.lengths)  # type: ignore[no-any-return]
        # RoBERTa gives no position to its padding token, even where a text spells it out.
        padding = self._first_position - 1
        real = batch.ids != padding
        seen = np.cumsum(real)
        return (seen - np.repeat((seen - real)[batch.bounds[:-1]], batch.lengths)) * real + padding  # type: ignore[no-any-return]


def _read_layer(weights: Weights, name: str, epsilon: float) -> Layer:
    return Layer(
        qkv=weights.linear(*(f"{name}.attention.self.{x}" for x in ("query", "key", "value"))),
        out=weights.linear(f"{name}.attention.output.dense"),
        attention_norm=weights.norm(f"{name}.attention.output.LayerNorm", epsilon),
        up=weights.linear(f"{name}.intermediate.dense"),
        down=weights.linear(f"{name}.output.dense"),
        output_norm=weights.norm(f"{name}.output.LayerNorm", epsilon),
    )
