"""The decoder's forward pass on the Triton kernels, from graphs where a step is small."""

import numpy as np
from torch import Tensor

from headway.kernels import gpu
from headway.models.cuda_stream import upload
from headway.models.decoder.llama import Llama
from headway.models.decoder.model import Items, positions_of
from headway.models.graphs import CudaGraphs
from headway.models.runner import BatchItem, Steps
from headway.protocol.inputs import Integers

GRAPH_TOKENS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 160, 192, 256, 320, 384, 448, 512)
GRAPH_BLOCKS = 2**20  # in all of a step's tables


class CudaLlama(Llama):
    def allocate(self, blocks: int) -> None:
        super().allocate(blocks)
        sizes = [[(n,), (n,), (n,), (n, 4), (GRAPH_BLOCKS,)] for n in GRAPH_TOKENS]
        self._graphs = CudaGraphs(self._forward, self.backend.device)
        self._graphs.record(sizes, self._inputs([5], [BatchItem(None, 0, 1, (0,))], [0]))

    def logits(self, ids: list[int], items: Items, wanted: list[int]) -> Steps[Tensor]:
        inputs = self._inputs(ids, items, wanted)
        if self.adapters.in_use:  # the graphs were recorded with the base alone
            x = yield from self._forward(*(upload(each, self.backend.device) for each in inputs))
        else:
            x = yield from self._graphs.run(*inputs)
        logits: Tensor = self._head(x)
        return logits

    def _inputs(self, ids: list[int], items: Items, wanted: list[int]) -> list[Integers]:
        _, starts, sizes, tables = zip(*items, strict=True)
        tiled = gpu.paged_tiles(self.layers[0].heads, starts, sizes, tables)
        return [np.array(wanted), np.array(ids), positions_of(items), *tiled]

    def _forward(
        self, wanted: Tensor, ids: Tensor, positions: Tensor, tiles: Tensor, tables: Tensor
    ) -> Steps[Tensor]:
        step = gpu.TiledBatch(tiles, tables, self._rotation(positions))
        return self._states(self._embedded(ids), step, wanted)
