"""The encoder runner."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from headway.checkpoints.encoder import EncoderSpec, Json
from headway.checkpoints.files import read_json
from headway.checkpoints.registry import ENCODERS
from headway.config import ModelConfig
from headway.kernels import cpu, selection
from headway.models.cuda_stream import fetched
from headway.models.device import Device
from headway.models.encoder.packed_batch import PackedBatch
from headway.models.encoder.pooling import HiddenStates, Pooler, splade
from headway.models.encoder.stage import EncoderStage
from headway.models.runner import BatchSteps, LoadContext, LoadedModel, Steps
from headway.models.weights import Weights, count_parameters
from headway.protocol.inputs import Floats, Input, pack_ids


class EncoderArchitecture(Protocol):
    """An encoder architecture. A tuned one also has `supports` and `suits_triton`, as Bert does."""

    padded: bool

    def states(self, batch: PackedBatch, *, first_only: bool) -> Steps[Tensor]: ...
    def logits(self, batch: PackedBatch) -> Steps[Tensor]: ...


class EncoderRunner(EncoderStage):
    """transformers and Triton are imported only where needed: they take seconds, and memory."""

    def __init__(self, spec: EncoderSpec, config: ModelConfig, device: Device) -> None:
        self.spec, self.max_length, self.launches_async = spec, spec.max_length, device.is_gpu
        self._device, self._trust = device.torch_device, config.trust_remote_code
        settings = read_json(Path(spec.folder, "config.json"))
        tuned = None if config.runner else ENCODERS.get(settings["model_type"])
        self._tuned = tuned if tuned and tuned.model_class().supports(spec, settings) else None
        dtype = device.dtype(config.dtype)
        is_tuned_cpu = bool(self._tuned) and not device.is_gpu and dtype == torch.float32
        self.is_int8 = config.quantization == "int8" and is_tuned_cpu and selection.int8_gains()
        self._on_cpu_kernels = is_tuned_cpu and selection.isa_for_encoders() is not None
        self._transformer = self._load(settings, dtype)
        # BART and T5 classify from the closing token, so even a sample must have one.
        needs_eos = settings.get("is_encoder_decoder")
        self._last_token = settings.get("eos_token_id", 2) if needs_eos else 5
        self._pooler = Pooler(spec, self._device) if spec.task == "embed" else None
        self.padded = self._transformer.padded

    @torch.inference_mode()  # on a generator, the mode is left at every yield
    def encode(self, inputs: Sequence[Input]) -> BatchSteps[Sequence[Floats]]:
        order = sorted(range(len(inputs)), key=lambda index: inputs[index].tokens)
        batch = PackedBatch([inputs[index] for index in order], self._device)
        # On a GPU, an index out of range would also fail every later batch.
        if batch.ids.max() >= (self.spec.vocabulary or np.inf):
            raise IndexError("the tokenizer gave a token that the model has no embedding for")
        steps = self._compute(batch)
        steps = cpu.without_openmp(steps) if self._on_cpu_kernels else steps
        tensors = yield from fetched(steps, self._device)
        rows = [row for tensor in tensors for row in tensor.numpy()]
        outputs = dict(zip(order, rows, strict=True))
        return [outputs[index] for index in range(len(inputs))]

    def sample(self, tokens: int) -> Input:
        return Input(tokens, pack_ids([5] * (tokens - 1) + [self._last_token]))

    def tokenizer(self) -> str:
        path = Path(self.spec.folder, "tokenizer.json")
        if self._tuned and path.exists():
            return path.read_text(encoding="utf-8")
        from headway.models.encoder.generic import convert_tokenizer

        return convert_tokenizer(self.spec.folder, self._trust)

    def _load(self, settings: Json, dtype: torch.dtype) -> EncoderArchitecture:
        if tuned := self._tuned:
            weights = Weights(Path(self.spec.folder), self._device, dtype, int8=self.is_int8)
            on_triton = tuned.model_class().suits_triton(settings, self._device, dtype)
            build: Callable[..., EncoderArchitecture] = tuned.model_class(on_triton=on_triton)
            return build(self.spec, settings, weights)
        from headway.models.encoder.generic import TransformersEncoder

        return TransformersEncoder(self.spec, settings, self._device, dtype, self._trust)

    def _compute(self, batch: PackedBatch) -> Steps[list[Tensor]]:
        """The outputs, in as few tensors as possible: each takes one copy from the device."""
        if self.spec.labels:
            return [(yield from self._transformer.logits(batch)).float()]
        needs_all_tokens = any(item.per_token or item.unpooled for item in batch.inputs)
        first_only = self.spec.pooling == ["cls"] and not needs_all_tokens
        states = yield from self._transformer.states(batch, first_only=first_only)
        # Pooled in float32 whatever the transformer does, since sums overflow half precision.
        states = states.float()
        if self._pooler is None:
            texts = states.split_with_sizes(batch.lengths)
            return [splade(logits, self.spec)[None] for logits in texts]
        bounds = np.arange(len(states) + 1) if first_only else batch.bounds
        skipped = np.array([item.unpooled for item in batch.inputs])
        vectors = self._pooler(HiddenStates(states, bounds, skipped))
        if not any(item.per_token for item in batch.inputs):
            return [vectors]
        rows = zip(batch.inputs, states.split_with_sizes(batch.lengths), vectors, strict=True)
        return [(tokens if item.per_token else vector)[None] for item, tokens, vector in rows]


def weight_bytes(spec: EncoderSpec, config: ModelConfig, device: Device) -> int:
    return device.dtype(config.dtype).itemsize * count_parameters(spec.folder)


def load(spec: EncoderSpec, context: LoadContext) -> LoadedModel:
    return EncoderRunner(spec, context.config, context.device).calibrated(context)
