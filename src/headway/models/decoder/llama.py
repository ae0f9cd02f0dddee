"""The forward pass of Llama, Mistral, Qwen2 and Qwen3, over packed tokens and a paged cache."""

import math
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from headway.checkpoints.decoder import rope_settings
from headway.checkpoints.files import Json
from headway.kernels import KernelBackend, Linear
from headway.kernels.embeddings import embedding_of
from headway.kernels.operands import Activation, Heads, Projection, Rows
from headway.models.decoder.lora import Adapters
from headway.models.decoder.model import (
    Ids,
    Items,
    PagedDecoder,
    on_device,
    paged_batch,
    positions_of,
)
from headway.models.runner import Steps
from headway.models.weights import Weights

EMBEDDING = "model.embed_tokens"
REDUNDANT = ("rotary_emb.inv_freq", "lm_head.weight")  # the head is unread only if it is tied


@dataclass(frozen=True, slots=True)
class LlamaLayer:
    qkv: Linear  # normalizes first
    heads: Heads
    out: Linear
    gate_up: Linear  # normalizes first
    down: Linear


class Llama(PagedDecoder):
    def __init__(
        self, config: Json, weights: Weights, backend: KernelBackend, adapters: Adapters
    ) -> None:
        self._config, self.backend, self.adapters = config, backend, adapters
        self._build_ends(weights)
        self.layers = [self._layer(weights, index) for index in range(config["num_hidden_layers"])]
        self.heads = [layer.heads for layer in self.layers]
        self._frequencies = _frequencies(config).to(backend.device)
        self.unused = [name for name in weights.unread() if not name.endswith(REDUNDANT)]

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

    def logits(self, ids: Ids, items: Items, wanted: list[int]) -> Steps[Rows]:
        return self.backend.threaded(self._logits(ids, items, wanted))

    def _logits(self, ids: Ids, items: Items, wanted: list[int]) -> Steps[Rows]:
        step = paged_batch(items, self._rotation(torch.from_numpy(positions_of(items))))
        x = self._embedded(on_device(ids, self.backend.device))
        return self._head((yield from self._states(x, step, wanted)))

    def _embedded(self, ids: Tensor) -> Rows:
        return self.backend.rows(self._adapt(ids, self._look_up(ids)))

    def _rotation(self, positions: Tensor) -> Rows:
        angles = positions.to(self._frequencies)[:, None] * self._frequencies
        return self.backend.rows(torch.cat([angles.cos(), angles.sin()], dim=1))

    def _states(self, x: Rows, step: object, wanted: list[int] | Tensor) -> Steps[Rows]:
        runs_ahead = self.backend.on_triton  # by at least two pause points, so keep those close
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

    def _build_ends(self, weights: Weights) -> None:
        """The head is first: copies of the largest matrix then fit in memory that is still free."""
        tied = self._config.get("tie_word_embeddings") or "lm_head.weight" not in weights
        head = weights.projection(EMBEDDING if tied else "lm_head")
        columns = {"lm_head": head.weight.shape[0]}
        self._head = self.adapters.linear(self._normed(weights, head, "model.norm"), columns)
        table = head.weight if tied else weights.matrix(f"{EMBEDDING}.weight")
        self._look_up = embedding_of(getattr(self._head, "base", self._head) if tied else table)
        self._adapt = self.adapters.embedding(EMBEDDING, table)

    def _layer(self, weights: Weights, index: int) -> LlamaLayer:
        layer, linear = f"model.layers.{index}", partial(self._linear, weights)
        gate_up = [f"{layer}.mlp.gate_proj", f"{layer}.mlp.up_proj"]
        return LlamaLayer(
            linear([f"{layer}.self_attn.{x}_proj" for x in "qkv"], f"{layer}.input_layernorm"),
            self.read_heads(self._config, weights, index),
            linear([f"{layer}.self_attn.o_proj"]),
            linear(gate_up, f"{layer}.post_attention_layernorm", Activation.GATED),
            linear([f"{layer}.mlp.down_proj"]),
        )

    def _linear(
        self,
        weights: Weights,
        names: list[str],
        norm: str | None = None,
        activation: Activation = Activation.NONE,
    ) -> Linear:
        projection = self._normed(weights, weights.projection(*names, activation=activation), norm)
        columns = {name: weights.entries[f"{name}.weight"].shape[0] for name in names}
        return self.adapters.linear(projection, columns)

    def _normed(self, weights: Weights, projection: Projection, norm: str | None) -> Projection:
        scale = weights.tensor(f"{norm}.weight") if norm else None
        return replace(projection, norm=scale, epsilon=_epsilon(self._config))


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
