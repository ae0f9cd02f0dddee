"""The decoder runner."""

from collections import abc
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from llguidance import LLMatcher, LLTokenizer
from msgspec import structs

from headway.checkpoints.decoder import DecoderSpec
from headway.checkpoints.files import read_json
from headway.config import ModelConfig
from headway.errors import SetupError
from headway.kernels import Backend
from headway.kernels.operands import Rows
from headway.models.decoder.batched_sampler import propose_together
from headway.models.decoder.llama import EMBEDDING, Llama, read_heads
from headway.models.decoder.sampling import Sampler
from headway.models.decoder.sequence import Sequence
from headway.models.device import Device
from headway.models.launching import paced
from headway.models.runner import Piece, Steps
from headway.models.weights import Weights
from headway.protocol.generation import Prompt, Sampling, cache_owner, guide_tokenizer
from headway.scheduling import Result, Tenant
from headway.scheduling.blocks import BLOCK, blocks_for

KEPT_GRAMMARS = 32


class DecoderRunner:
    """Its KV cache takes `memory_part` of what the device offers, unless its size is set."""

    def __init__(
        self, spec: DecoderSpec, config: ModelConfig, device: Device, memory_part: float = 1
    ) -> None:
        folder = Path(spec.folder)
        settings = read_json(folder / "config.json")
        weights = Weights(folder, device.torch_device, torch.float32)
        dtype = _dtype(config.dtype, weights.stored_dtype(f"{EMBEDDING}.weight"), device)
        self.backend = Backend(device.torch_device, dtype, read_heads(settings, weights, 0))
        weights.dtype = self.backend.weight_dtype
        self.dtype = config.quantization or str(weights.dtype).removeprefix("torch.")
        int8 = config.quantization == "int8"
        self._model = _model_class(self.backend)(settings, weights, self.backend, int8=int8)
        self.blocks = self._pool_size(config, device.bytes_for_caches() * memory_part)
        self._model.allocate(self.blocks)
        self.token_bytes = sum(
            2 * 2 * each.heads.keys * each.heads.size for each in self._model.layers
        )
        self.spec = structs.replace(spec, max_length=min(spec.max_length, self.blocks * BLOCK))
        self.max_length = self.spec.max_length
        self._prefix_cache = config.prefix_cache
        self._guide: LLTokenizer = guide_tokenizer(self.tokenizer(), spec)
        self._compiled = lru_cache(KEPT_GRAMMARS)(self._compile)

    def tokenizer(self) -> str:
        return Path(self.spec.folder, "tokenizer.json").read_text(encoding="utf-8")

    def begin(self, prompt: Prompt, sampling: Sampling, index: int, tenant: Tenant) -> Sequence:
        sampler = Sampler(sampling, prompt.ids, index, lambda g: self._compiled(g).deep_copy())
        owner = cache_owner(self._prefix_cache, tenant)
        owner = (prompt.salt or None) if owner is None else owner
        return Sequence(prompt, sampling, sampler, owner)

    def run(self, pieces: abc.Sequence[Piece[Sequence]]) -> Steps[list[Result]]:
        return paced(self._run(pieces), self.backend.device)

    def dummy_run(self, rows: int, length: int, context: int) -> Steps[object]:
        table = tuple(block % self.blocks for block in range(blocks_for(context + length)))
        pieces = [Piece(None, context, length, table)] * rows
        wanted = list(range(length - 1, rows * length, length))
        return paced(self.logits([5] * (rows * length), pieces, wanted), self.backend.device)

    def logits(
        self, ids: list[int], pieces: abc.Sequence[Piece[object]], wanted: list[int]
    ) -> Steps[Rows]:
        return self._model.logits(ids, pieces, wanted)

    def export(self, blocks: abc.Sequence[int]) -> tuple[str, bytes]:
        """Their type and their contents, in a layout that is every kernel's to read."""
        pages = self._model.read_pages(list(blocks)).cpu()
        return str(pages.dtype).removeprefix("torch."), pages.view(torch.uint8).numpy().tobytes()

    def take_in(self, dtype: str, data: bytes, count: int, places: Mapping[int, int]) -> None:
        """`data` holds `count` blocks, some of which go to `places`."""
        raw = torch.from_numpy(np.frombuffer(data, np.uint8).reshape(count, -1)[list(places)])
        self._model.write_pages(list(places.values()), raw.view(getattr(torch, dtype)))

    def _run(self, pieces: abc.Sequence[Piece[Sequence]]) -> Steps[list[Result]]:
        ids: list[int] = []
        lasts: dict[int, int] = {}  # of the pieces that catch up, and so get a token
        for index, (answer, start, size, _) in enumerate(pieces):
            answer.cached = start if answer.cached is None else answer.cached
            ids += answer.ids[start : start + size]
            if start + size == len(answer.ids):
                lasts[index] = len(ids) - 1
        logits = yield from self.logits(ids, pieces, list(lasts.values()))
        answers = [pieces[index].payload for index in lasts]
        together = None
        if self.backend.device.type == "cuda":
            together = propose_together([answer.sampler for answer in answers], logits)
        results = [Result()] * len(pieces)
        for row, (index, answer) in enumerate(zip(lasts, answers, strict=True)):
            try:
                choice = (
                    together[row] if together else answer.sampler.propose(np.asarray(logits[row]))
                )
                results[index] = answer.extend(choice)
            except Exception as error:  # caught here: its batchmates have already drawn tokens
                results[index] = Result(error=str(error).partition("\n")[0])
        return results

    def _compile(self, grammar: str) -> LLMatcher:
        return LLMatcher(self._guide, grammar, log_level=0)

    def _pool_size(self, config: ModelConfig, room_bytes: float) -> int:
        heads = [layer.heads for layer in self._model.layers]
        token_bytes = sum(2 * 2 * each.keys * (each.size + -each.size % 32) for each in heads)
        blocks = (config.kv_cache_tokens or int(room_bytes / token_bytes)) // BLOCK
        if blocks * BLOCK < (config.max_context_tokens or 2 * BLOCK):
            raise SetupError(
                f"a KV cache of {blocks * BLOCK} tokens cannot hold one context; "
                "raise kv_cache_tokens, free some memory, or lower max_context_tokens"
            )
        return blocks


def _model_class(backend: Backend) -> type[Llama]:
    if not backend.on_triton:
        return Llama
    from headway.models.decoder.cuda import CudaLlama  # it imports Triton

    return CudaLlama


def _dtype(asked: str, stored: torch.dtype, device: Device) -> torch.dtype:
    """Weights stay as they were saved, except that a GPU does not compute in float32."""
    if asked == "auto" and (device.torch_device.type == "cpu" or stored == torch.bfloat16):
        return stored
    return device.dtype(asked)
