"""The encoder runner."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import torch
from torch import Tensor

from headway.checkpoints.encoder import EncoderSpec, Json
from headway.checkpoints.files import read_json
from headway.config import ModelConfig
from headway.runners import Floats, Input, Steps, pack_ids
from headway.runners.device import Device
from headway.runners.encoder import bert
from headway.runners.encoder.packing import Packed
from headway.runners.encoder.pooling import Pooler, splade
from headway.runners.weights import Weights


class Transformer(Protocol):
    padded: bool

    def states(self, batch: Packed, *, first_only: bool) -> Steps[Tensor]: ...
    def logits(self, batch: Packed) -> Steps[Tensor]: ...


class EncoderRunner:
    """transformers is imported only where needed: it takes seconds, and memory."""

    def __init__(self, spec: EncoderSpec, config: ModelConfig, device: Device) -> None:
        self.spec = spec
        self._device, self._trust = device.torch_device, config.trust_remote_code
        settings = read_json(Path(spec.folder, "config.json"))
        self._transformer = self._load(settings, config.runner, device.dtype(config.dtype))
        # BART and T5 classify from the closing token, so even a sample must have one.
        self._last_token = (
            settings.get("eos_token_id", 2) if settings.get("is_encoder_decoder") else 5
        )
        self._pooler = Pooler(spec, self._device) if spec.task == "embed" else None
        self.padded = self._transformer.padded

    @torch.inference_mode()  # on a generator, it is left at every yield
    def run(self, inputs: Sequence[Input]) -> Steps[Sequence[Floats]]:
        order = sorted(range(len(inputs)), key=lambda index: inputs[index].tokens)
        rows = yield from self._compute(Packed([inputs[index] for index in order], self._device))
        outputs = dict(zip(order, rows, strict=True))
        return [outputs[index] for index in range(len(inputs))]

    def sample(self, tokens: int) -> Input:
        return Input(tokens, pack_ids([5] * (tokens - 1) + [self._last_token]))

    def tokenizer(self) -> str:
        path = Path(self.spec.folder, "tokenizer.json")
        if isinstance(self._transformer, bert.Bert) and path.exists():
            return path.read_text(encoding="utf-8")
        from headway.runners.encoder.generic import convert_tokenizer

        return convert_tokenizer(self.spec.folder, self._trust)

    def _load(self, settings: Json, runner: str | None, dtype: torch.dtype) -> Transformer:
        folder = Path(self.spec.folder)
        if runner is None and bert.supports(self.spec, settings):
            return bert.Bert(self.spec, settings, Weights(folder, self._device, dtype))
        from headway.runners.encoder.generic import Generic

        return Generic(self.spec, settings, self._device, dtype, self._trust)

    def _compute(self, batch: Packed) -> Steps[list[Floats]]:
        if self.spec.labels:
            logits = yield from self._transformer.logits(batch)
            return list(logits.float().cpu().numpy())
        reads_on = any(item.per_token or item.unpooled for item in batch.inputs)
        first_only = self.spec.pooling == ["cls"] and not reads_on
        states = yield from self._transformer.states(batch, first_only=first_only)
        # Pooled in float32 whatever the transformer does, since sums overflow half precision.
        texts = states.float().split_with_sizes([1] * len(states) if first_only else batch.lengths)
        if self._pooler is None:
            return [splade(logits, self.spec).cpu().numpy() for logits in texts]
        vectors = self._pooler(texts, batch.inputs).cpu().numpy()
        return [
            text.cpu().numpy() if item.per_token else vector
            for item, text, vector in zip(batch.inputs, texts, vectors, strict=True)
        ]
