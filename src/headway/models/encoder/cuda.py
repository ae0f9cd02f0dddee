"""The tuned path on the Triton kernels, from graphs where a batch is small."""

from functools import partial

import numpy as np
from torch import Tensor

from headway.checkpoints.encoder import EncoderSpec, Json
from headway.kernels import Linear, Norm, gpu
from headway.models.encoder.bert import Bert
from headway.models.encoder.packed_batch import PackedBatch
from headway.models.graphs import CudaGraphs
from headway.models.runner import Steps
from headway.models.weights import Weights
from headway.protocol.inputs import Input, Integers, pack_ids

GRAPH_TOKENS = (16, 32, 64, 128, 256, 384, 512, 768, 1024, 1280, 1536, 2048, 2560, 3072, 3584, 4096)
SHORT_TEXT = 8  # tokens; a graph has a tile for each so many


class CudaBert(Bert):
    def __init__(self, spec: EncoderSpec, config: Json, weights: Weights) -> None:
        super().__init__(spec, config, weights)
        sizes = [[(n,), (n // SHORT_TEXT, 3), (n,), (n,), (n,)] for n in GRAPH_TOKENS]
        sample = PackedBatch([Input(3, pack_ids([5, 6, 7]))], self._words.device)
        self._graphs = CudaGraphs(self._forward, sample.device)
        self._graphs.record(sizes, self._inputs(sample, None))

    def states(self, batch: PackedBatch, kept: Integers | None = None) -> Steps[Tensor]:
        return self._graphs.run(*self._inputs(batch, kept))

    def _inputs(self, batch: PackedBatch, kept: Integers | None) -> list[Integers]:
        kept = np.arange(len(batch.ids)) if kept is None else kept
        return [kept, gpu.packed_tiles(batch.bounds), *self._indices(batch)]

    def _forward(self, kept: Tensor, tiles: Tensor, *indices: Tensor) -> Steps[Tensor]:
        attend = partial(gpu.attention, tiles=tiles, relative=self._relative)
        return self._transform(self._embed(*indices), attend, kept)

    def _add(self, linear: Linear, x: Tensor, residual: Tensor, norm: Norm) -> Tensor:
        return gpu.add_and_norm(linear(x), residual, norm)
