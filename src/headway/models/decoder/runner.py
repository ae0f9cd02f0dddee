"""The decoder runner, and the state of each sequence that it generates."""

import hashlib
from array import array
from collections import abc
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from itertools import product
from pathlib import Path

import numpy as np
import torch
from llguidance import LLMatcher
from msgspec import structs

from headway.checkpoints.decoder import DecoderSpec
from headway.checkpoints.files import read_json
from headway.checkpoints.registry import DECODERS
from headway.config import ModelConfig
from headway.errors import SetupError
from headway.kernels import KernelBackend
from headway.kernels.operands import Heads
from headway.models.cuda_stream import paced
from headway.models.decoder.batched_sampler import sample_batch
from headway.models.decoder.llama import Llama
from headway.models.decoder.sampler import GrammarError, SampledToken, Sampler
from headway.models.device import Device
from headway.models.runner import BatchItem, LoadContext, LoadedModel, Runner, Steps, finish
from headway.models.weights import Weights, count_parameters
from headway.protocol import generation
from headway.protocol.generation import Prompt, SamplingParams, Token, encode_token
from headway.protocol.messages import Generate, KVBlocks
from headway.scheduling import Batch, Job, Result
from headway.scheduling.blocks import BLOCK, blocks_for

CACHED_GRAMMARS = 32
MAX_TRANSFER_BYTES = 8 * 2**20  # the scheduler waits while one message is copied in


class Sequence:
    """A prompt and its generated tokens. `owner` names the prefix cache that it uses, if any."""

    def __init__(
        self, prompt: Prompt, sampling: SamplingParams, sampler: Sampler, owner: str | None
    ) -> None:
        self.ids = array("i", prompt.ids)
        self.cached = prompt.cached  # prompt tokens skipped before the first slice
        self.exported = prompt.export_from  # the next KV block to export
        self._end = len(prompt.ids) + prompt.max_tokens
        self._sampling, self.sampler = sampling, sampler
        # A strong hash, since a collision would give one tenant another's state.
        self._chain = None if owner is None else hashlib.sha256(repr(owner).encode())
        ends = range(BLOCK, len(self.ids) + 1, BLOCK)
        self.digests = [digest for end in ends if (digest := self._digest(end))]

    def extend(self, sampled: SampledToken) -> Result:
        chosen, logprob, others = sampled
        try:
            self.sampler.accept(chosen)
        except GrammarError as error:
            return Result(encode_token(Token(0, "stop", 0, error=str(error)[:1000])))
        self.ids.append(chosen)
        finish = None
        if chosen in self._sampling.stop_ids or self.sampler.is_complete:
            finish = "stop"
        elif len(self.ids) == self._end:
            finish = "length"
        token = encode_token(Token(chosen, finish, self.cached or 0, logprob, others))
        digest = None if len(self.ids) % BLOCK else self._digest(len(self.ids))
        return Result(token, new_tokens=0 if finish else 1, digest=digest)

    def _digest(self, end: int) -> bytes | None:
        if self._chain is None:
            return None
        self._chain.update(self.ids[end - BLOCK : end])
        return self._chain.digest()


class DecoderRunner(Runner):
    """The KV cache takes `memory_part` of the device's cache memory, unless its size is set."""

    def __init__(
        self, spec: DecoderSpec, config: ModelConfig, device: Device, memory_part: float = 1
    ) -> None:
        folder, int8 = Path(spec.folder), config.quantization == "int8"
        settings = read_json(folder / "config.json")
        weights = Weights(folder, device.torch_device, torch.float32, int8=int8)
        architecture = DECODERS[settings["model_type"]]
        model_class = architecture.model_class()  # any class with Llama's public members
        dtype = _dtype(config.dtype, weights.stored(model_class.embedding).dtype, device)
        heads = model_class.read_heads(settings, weights, 0)
        self.backend = KernelBackend(device.torch_device, dtype, heads)
        weights.dtype = self.backend.weight_dtype
        self.dtype = config.quantization or str(weights.dtype).removeprefix("torch.")
        model_class = architecture.model_class(on_triton=self.backend.on_triton)
        self.model: Llama = model_class(settings, weights, self.backend)
        layers = [layer.heads for layer in self.model.layers]
        self.token_bytes = sum(2 * 2 * each.keys * each.size for each in layers)
        self.blocks = _pool_size(layers, config, device.bytes_for_caches() * memory_part)
        self.model.allocate(self.blocks)
        self.spec = structs.replace(spec, max_length=min(spec.max_length, self.blocks * BLOCK))
        self.max_length = self.spec.max_length
        self._prefix_cache = config.prefix_cache
        vocabulary = generation.guide_tokenizer(self.tokenizer(), spec)
        self._compiled = lru_cache(CACHED_GRAMMARS)(partial(LLMatcher, vocabulary, log_level=0))

    def tokenizer(self) -> str:
        return Path(self.spec.folder, "tokenizer.json").read_text(encoding="utf-8")

    def make_jobs(self, command: Generate) -> dict[Job, Sequence]:
        routing, sampling, jobs = command.routing, command.sampling, {}
        shared_owner = generation.cache_owner(self._prefix_cache, routing.tenant)
        samples = product(command.prompts, range(sampling.n))
        for id_, (prompt, index) in enumerate(samples, command.first_job):
            sampler = Sampler(sampling, prompt.ids, index, lambda g: self._compiled(g).deep_copy())
            owner = (prompt.salt or None) if shared_owner is None else shared_owner
            sequence = Sequence(prompt, sampling, sampler, owner)
            job = routing.job(id_, len(prompt.ids), max_new_tokens=prompt.max_tokens)
            job.digests, jobs[job] = sequence.digests, sequence
        return jobs

    def run(self, items: abc.Sequence[BatchItem[Sequence]]) -> Steps[list[Result]]:
        return paced(self._run(items), self.backend.device)

    def dummy_run(self, rows: int, length: int, context: int) -> Steps[object]:
        table = tuple(block % self.blocks for block in range(blocks_for(context + length)))
        items = [BatchItem(None, context, length, table)] * rows
        wanted = list(range(length - 1, rows * length, length))
        return paced(self.model.logits([5] * (rows * length), items, wanted), self.backend.device)

    def export_blocks(
        self, batch: Batch, items: abc.Sequence[BatchItem[Sequence]], results: abc.Sequence[Result]
    ) -> Iterator[KVBlocks]:
        most = max(MAX_TRANSFER_BYTES // (self.token_bytes * BLOCK), 1)
        for (job, _, _), item, result in zip(batch.slices, items, results, strict=True):
            sequence, filled = item.payload, (item.start + item.tokens) // BLOCK
            if sequence.exported is None or result.error is not None:
                continue
            for first in range(sequence.exported, filled, most):
                sequence.exported = end = min(first + most, filled)
                # This layout is the same for every kernel back end.
                kv = self.model.read_blocks(list(item.table[first:end])).cpu()
                dtype, data = str(kv.dtype).removeprefix("torch."), kv.view(torch.uint8)
                yield KVBlocks(job.id, sequence.digests[:end], first, dtype, data.numpy().tobytes())

    def import_blocks(self, sent: KVBlocks, blocks: Mapping[int, int]) -> None:
        rows = np.frombuffer(sent.data, np.uint8).reshape(len(sent.digests) - sent.first, -1)
        raw = torch.from_numpy(rows[[index - sent.first for index in blocks]])
        self.model.write_blocks(list(blocks.values()), raw.view(getattr(torch, sent.dtype)))

    def _run(self, items: abc.Sequence[BatchItem[Sequence]]) -> Steps[list[Result]]:
        ids: list[int] = []
        last_tokens: dict[int, int] = {}  # the last token of each item that samples one
        for index, (sequence, start, size, _) in enumerate(items):
            sequence.cached = start if sequence.cached is None else sequence.cached
            ids += sequence.ids[start : start + size]
            if start + size == len(sequence.ids):
                last_tokens[index] = len(ids) - 1
        logits = yield from self.model.logits(ids, items, list(last_tokens.values()))
        sequences = [items[index].payload for index in last_tokens]
        batched = None
        if self.backend.device.type == "cuda":
            batched = sample_batch([sequence.sampler for sequence in sequences], logits)
        results = [Result()] * len(items)
        for row, (index, sequence) in enumerate(zip(last_tokens, sequences, strict=True)):
            try:
                sampler = sequence.sampler
                sampled = batched[row] if batched else sampler.sample(np.asarray(logits[row]))
                results[index] = sequence.extend(sampled)
            except Exception as error:  # caught here, since the other rows have already sampled
                results[index] = Result(error=str(error).partition("\n")[0])
        return results


def weight_bytes(spec: DecoderSpec, config: ModelConfig, device: Device) -> int:
    size = 1 if config.quantization else 4 if config.dtype == "float32" else 2
    return size * count_parameters(spec.folder)


def load(spec: DecoderSpec, context: LoadContext) -> LoadedModel:
    runner = DecoderRunner(spec, context.config, context.device, context.kv_share)
    finish(runner.dummy_run(1, 1, 0))
    plan = context.calibrate(runner, spec.folder, runner.backend.name, runner.dtype, divisible=True)
    stages = [(replace(plan, step_ms=context.step_ms, blocks=runner.blocks), runner)]
    return LoadedModel(runner.spec, stages, runner.dtype, runner.tokenizer(), 0, runner.token_bytes)


def _dtype(configured: str, stored: torch.dtype, device: Device) -> torch.dtype:
    """Weights stay as they were saved, except that a GPU does not compute in float32."""
    if configured == "auto" and (device.torch_device.type == "cpu" or stored == torch.bfloat16):
        return stored
    return device.dtype(configured)


def _pool_size(layers: list[Heads], config: ModelConfig, room_bytes: float) -> int:
    token_bytes = sum(2 * 2 * each.keys * (each.size + -each.size % 32) for each in layers)
    blocks = (config.kv_cache_tokens or int(room_bytes / token_bytes)) // BLOCK
    if blocks * BLOCK < (config.max_context_tokens or 2 * BLOCK):
        raise SetupError(
            f"a KV cache of {blocks * BLOCK} tokens cannot hold one context; "
            "raise kv_cache_tokens, free some memory, or lower max_context_tokens"
        )
    return blocks
