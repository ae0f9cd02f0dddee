"""The encoder runner."""

from collections.abc import Sequence
from pathlib import Path

import torch

from headway.checkpoints.encoder import EncoderSpec
from headway.checkpoints.files import read_json
from headway.errors import SetupError
from headway.runners import Floats, Input, Steps
from headway.runners.encoder import bert
from headway.runners.encoder.packing import Packed
from headway.runners.encoder.pooling import Pooler
from headway.runners.weights import Weights


class EncoderRunner:
    def __init__(self, spec: EncoderSpec, device: torch.device, dtype: torch.dtype) -> None:
        folder = Path(spec.folder)
        config = read_json(folder / "config.json")
        if not bert.supports(config):
            raise SetupError(f"this {spec.model_type} model is not a plain BERT, RoBERTa or XLM-R")
        self._device = device
        self._transformer = bert.Bert(config, Weights(folder, device, dtype))
        self._pooler = Pooler(spec, device)
        self.padded = self._transformer.padded
        self.max_length = spec.max_length

    @torch.inference_mode()  # on a generator, it is left at every yield
    def run(self, inputs: Sequence[Input]) -> Steps[Sequence[Floats]]:
        order = sorted(range(len(inputs)), key=lambda index: inputs[index].tokens)
        batch = Packed([inputs[index] for index in order], self._device)
        states = yield from self._transformer.forward(batch)
        outputs = dict(zip(order, self._pooler(states, batch).cpu().numpy(), strict=True))
        return [outputs[index] for index in range(len(inputs))]
