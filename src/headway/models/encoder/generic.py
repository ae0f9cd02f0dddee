"""Any encoder that transformers can load, on padded batches."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from headway.models.encoder.packed_batch import PackedBatch
from headway.models.encoder.pretrained import Pretrained, longest_shared, padding_id
from headway.models.pausing import in_steps, pause_point
from headway.models.runner import Steps
from headway.protocol.inputs import Integers


class TransformersEncoder:
    """Without `pads`, texts share a pass only if their lengths are equal."""

    padded, on_cpu_kernels = True, False

    def __init__(
        self, source: Pretrained, device: torch.device, dtype: torch.dtype, *, pads: bool = True
    ) -> None:
        self._model = source.load_for_batches(dtype).to(device)
        self.longest_shared = longest_shared(self._model) if pads else 0
        self._gives_logits = source.spec.task == "sparse" or bool(source.spec.score_tokens)
        self._segments = source.segment_count(self._model)
        for module in self._model.modules():
            if any(parameter.ndim >= 2 for parameter in module.parameters(recurse=False)):
                module.register_forward_pre_hook(pause_point)

    def states(self, batch: PackedBatch, kept: Integers | None = None) -> Steps[Tensor]:
        output = yield from self._forward(batch)
        padded: Tensor = output.logits if self._gives_logits else output[0]
        places = np.stack(batch.filled().nonzero())
        rows, columns = batch.tensor(places if kept is None else places[:, kept])
        return padded[rows, columns]

    def logits(self, batch: PackedBatch) -> Steps[Tensor]:
        output = yield from self._forward(batch)
        return output.logits  # type: ignore[no-any-return]

    def _forward(self, batch: PackedBatch) -> Steps[Any]:
        arguments = {
            "input_ids": batch.pad(batch.ids, padding_id(self._model)),
            "attention_mask": batch.pad(np.ones_like(batch.ids)),
        }
        if self._segments > 1:
            arguments["token_type_ids"] = batch.pad(batch.segments())
        return in_steps(lambda: self._model(**arguments))
