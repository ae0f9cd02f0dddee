"""The forward pass of Llama, Mistral, Qwen2 and Qwen3, over packed tokens and a paged cache."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headway.checkpoints.decoder import rope_settings
from headway.checkpoints.encoder import Json
from headway.runners import Floats, Steps
from headway.runners.kernels import Backend, Linear, PagedAttention
from headway.runners.kernels.operands import (
    Activation,
    Heads,
    Projection,
    Quantized,
    Rows,
    Sequences,
)
from headway.runners.weights import Weights

EMBEDDING = "model.embed_tokens"


@dataclass(frozen=True, slots=True)
class Layer:
    qkv: Linear  # normalizes first
    heads: Heads
    out: Linear
    gate_up: Linear  # normalizes first
    down: Linear


class Llama:
    def __init__(self, config: Json, weights: Weights, backend: Backend, *, int8: bool) -> None:
        self._config, self._backend, self._int8 = config, backend, int8
        self._epsilon = config.get("rms_norm_eps", 1e-6)
        self._words = weights.tensor(f"{EMBEDDING}.weight")
        self.layers = [self._layer(weights, index) for index in range(config["num_hidden_layers"])]
        tied = config.get("tie_word_embeddings") or "lm_head.weight" not in weights
        self._head = self._linear(weights, [EMBEDDING if tied else "lm_head"], "model.norm")
        self._frequencies = _frequencies(config).to(backend.device)
        self._attentions: list[PagedAttention] = []

    def allocate(self, blocks: int) -> None:
        """Makes the KV cache, once it is known how much memory the weights have left."""
        self._attentions = [self._backend.attention(layer.heads, blocks) for layer in self.layers]

    def rotation(self, positions: NDArray[np.int64]) -> Rows:
        angles = torch.from_numpy(positions).to(self._frequencies)[:, None] * self._frequencies
        return self._backend.rows(torch.cat([angles.cos(), angles.sin()], dim=1))

    def logits(self, ids: list[int], step: Sequences, wanted: list[int]) -> Steps[Floats]:
        """Of the `wanted` tokens. It may be paused after each layer."""
        x = self._backend.rows(self._words[ids])
        for layer, attend in zip(self.layers, self._attentions, strict=True):
            attended = attend(layer.qkv(x), step)
            if layer is self.layers[-1] and len(wanted) < len(ids):  # the rest are in the cache
                x, attended = x[wanted], attended[wanted]
            x = layer.out(attended, x)
            x = layer.down(layer.gate_up(x), x)
            yield
        return self._backend.floats(self._head(x))

    def _layer(self, weights: Weights, index: int) -> Layer:
        config, layer = self._config, f"model.layers.{index}"
        attention, mlp = f"{layer}.self_attn", f"{layer}.mlp"
        norms = None
        if f"{attention}.q_norm.weight" in weights:
            norms = torch.stack([weights.tensor(f"{attention}.{x}_norm.weight") for x in "qk"])
        queries = config["num_attention_heads"]
        keys = config.get("num_key_value_heads") or queries
        return Layer(
            self._linear(
                weights, [f"{attention}.{x}_proj" for x in "qkv"], f"{layer}.input_layernorm"
            ),
            Heads(queries, keys, head_size(config), _window(config, index), norms, self._epsilon),
            self._linear(weights, [f"{attention}.o_proj"]),
            self._linear(
                weights,
                [f"{mlp}.gate_proj", f"{mlp}.up_proj"],
                f"{layer}.post_attention_layernorm",
                Activation.GATED,
            ),
            self._linear(weights, [f"{mlp}.down_proj"]),
        )

    def _linear(
        self,
        weights: Weights,
        names: list[str],
        norm: str | None = None,
        activation: Activation = Activation.NONE,
    ) -> Linear:
        weight = weights.tensor(*(f"{name}.weight" for name in names))
        biases = [f"{name}.bias" for name in names]
        projection = Projection(
            Quantized.of(weight) if self._int8 else weight,
            weights.tensor(*biases) if biases[0] in weights else None,
            weights.tensor(f"{norm}.weight") if norm else None,
            self._epsilon,
            activation,
        )
        return self._backend.linear(projection)


def head_size(config: Json) -> int:
    implied = config["hidden_size"] // config["num_attention_heads"]
    return int(config.get("head_dim") or (128 if config["model_type"] == "qwen3" else implied))


def _window(config: Json, layer: int) -> int:
    if config["model_type"] == "mistral":
        slides = True
    elif config.get("layer_types"):
        slides = config["layer_types"][layer] == "sliding_attention"
    else:
        first = config.get("max_window_layers", 28)
        slides = config.get("use_sliding_window", False) and layer >= first
    return int((slides and config.get("sliding_window", 4096)) or config["max_position_embeddings"])


def _frequencies(config: Json) -> Tensor:
    rope, size = rope_settings(config), head_size(config)
    plain: Tensor = 1 / rope["rope_theta"] ** (torch.arange(0, size, 2) / size)
    if rope["rope_type"] == "default":
        return plain
    slowed: Tensor = plain / rope["factor"]
    if rope["rope_type"] == "linear":
        return slowed
    # Llama 3 slows the waves that turned few times in its original context, and blends between.
    turns = rope["original_max_position_embeddings"] * plain / (2 * math.pi)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    return torch.lerp(slowed, plain, ((turns - low) / (high - low)).clamp(0, 1))
