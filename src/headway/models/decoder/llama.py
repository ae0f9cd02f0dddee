"""The forward pass of Llama, Mistral, Qwen2 and Qwen3, over packed tokens and a paged cache."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headway.checkpoints.decoder import rope_settings
from headway.checkpoints.encoder import Json
from headway.kernels import KernelBackend, Linear, PagedAttention
from headway.kernels.operands import Activation, Heads, PagedBatch, Projection, Rows
from headway.models.runner import BatchItem, Steps
from headway.models.weights import Weights

EMBEDDING = "model.embed_tokens"


@dataclass(frozen=True, slots=True)
class LlamaLayer:
    qkv: Linear  # normalizes first
    heads: Heads
    out: Linear
    gate_up: Linear  # normalizes first
    down: Linear


class Llama:
    embedding = f"{EMBEDDING}.weight"  # the checkpoint's dtype is read from this tensor

    def __init__(self, config: Json, weights: Weights, backend: KernelBackend) -> None:
        self._config, self._backend = config, backend
        self._words = weights.tensor(self.embedding)
        self.layers = [self._layer(weights, index) for index in range(config["num_hidden_layers"])]
        tied = config.get("tie_word_embeddings") or "lm_head.weight" not in weights
        head = weights.projection(EMBEDDING if tied else "lm_head")
        self._head = self._linear(weights, head, "model.norm")
        self._frequencies = _frequencies(config).to(backend.device)
        self._attentions: list[PagedAttention] = []

    @staticmethod
    def read_heads(config: Json, weights: Weights, layer: int) -> Heads:
        names = [f"model.layers.{layer}.self_attn.{x}_norm.weight" for x in "qk"]
        has_norms = names[0] in weights
        norms = torch.stack([weights.tensor(name) for name in names]) if has_norms else None
        queries = config["num_attention_heads"]
        keys = config.get("num_key_value_heads") or queries
        return Heads(
            queries, keys, _head_size(config), _window(config, layer), norms, _epsilon(config)
        )

    def allocate(self, blocks: int) -> None:
        """Allocates the KV cache, once it is known how much memory the weights leave."""
        self._attentions = [self._backend.attention(layer.heads, blocks) for layer in self.layers]

    def logits(
        self, ids: list[int], items: Sequence[BatchItem[object]], wanted: list[int]
    ) -> Steps[Rows]:
        """The logits of the `wanted` tokens. The pass may be paused after each layer."""
        return self._backend.threaded(self._logits(ids, items, wanted))

    def _logits(
        self, ids: list[int], items: Sequence[BatchItem[object]], wanted: list[int]
    ) -> Steps[Rows]:
        _, starts, sizes, blocks = zip(*items, strict=True)
        tables = np.zeros((len(items), max(map(len, blocks))), np.int64)
        for row, table in zip(tables, blocks, strict=True):
            row[: len(table)] = table
        rotation = self._rotation(torch.from_numpy(positions_of(items)))
        step = PagedBatch(np.array([0, *accumulate(sizes)]), np.array(starts), tables, rotation)
        x = self._backend.rows(self._words[ids])
        return self._head((yield from self._states(x, step, wanted)))

    def read_blocks(self, blocks: list[int]) -> Tensor:
        return torch.stack([each.read(blocks) for each in self._attentions], 1).flatten(1)

    def write_blocks(self, blocks: list[int], data: Tensor) -> None:
        heads = self.layers[0].heads
        layers = data.view(len(blocks), len(self.layers), heads.keys, 2, -1, heads.size).unbind(1)
        for attention, own in zip(self._attentions, layers, strict=True):
            attention.write(blocks, own)

    def _rotation(self, positions: Tensor) -> Rows:
        angles = positions.to(self._frequencies)[:, None] * self._frequencies
        return self._backend.rows(torch.cat([angles.cos(), angles.sin()], dim=1))

    def _states(self, x: Rows, step: object, wanted: list[int] | Tensor) -> Steps[Rows]:
        runs_ahead = self._backend.on_triton  # by two pause points, so keep those close together
        for layer, attend in zip(self.layers, self._attentions, strict=True):
            attended = attend(layer.qkv(x), step)
            if layer is self.layers[-1]:  # the other tokens are needed only in the KV cache
                x, attended = x[wanted], attended[wanted]
            x = layer.out(attended, x)
            if runs_ahead:
                yield
            wide = layer.gate_up(x)
            if runs_ahead:
                yield
            x = layer.down(wide, x)
            yield
        return x

    def _layer(self, weights: Weights, index: int) -> LlamaLayer:
        layer, linear = f"model.layers.{index}", partial(self._linear, weights)
        qkv = weights.projection(*(f"{layer}.self_attn.{x}_proj" for x in "qkv"))
        gate_up = [f"{layer}.mlp.gate_proj", f"{layer}.mlp.up_proj"]
        gated = weights.projection(*gate_up, activation=Activation.GATED)
        return LlamaLayer(
            linear(qkv, f"{layer}.input_layernorm"),
            self.read_heads(self._config, weights, index),
            linear(weights.projection(f"{layer}.self_attn.o_proj")),
            linear(gated, f"{layer}.post_attention_layernorm"),
            linear(weights.projection(f"{layer}.mlp.down_proj")),
        )

    def _linear(self, weights: Weights, projection: Projection, norm: str | None = None) -> Linear:
        scale = weights.tensor(f"{norm}.weight") if norm else None
        return self._backend.linear(replace(projection, norm=scale, epsilon=_epsilon(self._config)))


def positions_of(items: Sequence[BatchItem[object]]) -> NDArray[np.int64]:
    return np.array([at for _, start, size, _ in items for at in range(start, start + size)])


def _epsilon(config: Json) -> float:
    return float(config.get("rms_norm_eps", 1e-6))


def _head_size(config: Json) -> int:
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
    rope, size = rope_settings(config), _head_size(config)
    plain: Tensor = 1 / rope["rope_theta"] ** (torch.arange(0, size, 2) / size)
    if rope["rope_type"] == "default":
        return plain
    slowed: Tensor = plain / rope["factor"]
    if rope["rope_type"] == "linear":
        return slowed
    # Llama 3 scales the low frequencies, keeps the high ones, and interpolates between them.
    turns = rope["original_max_position_embeddings"] * plain / (2 * math.pi)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    return torch.lerp(slowed, plain, ((turns - low) / (high - low)).clamp(0, 1))
