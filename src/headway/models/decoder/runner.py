"""The decoder runner."""

import logging
import secrets
import time
from collections import abc
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from msgspec import structs

from headway.checkpoints.decoder import DecoderSpec
from headway.config import ModelConfig
from headway.kernels.operands import Rows
from headway.models.cuda_stream import paced, upload
from headway.models.decoder.batched_sampler import sample_batch
from headway.models.decoder.grammar_process import ForkServer
from headway.models.decoder.grammars import GrammarPool
from headway.models.decoder.model import PagedDecoder
from headway.models.decoder.parts import DecoderParts
from headway.models.decoder.paths import choose_path
from headway.models.decoder.sampler import SampledToken
from headway.models.decoder.sequence import Sequence, SharedPrompt
from headway.models.device import Device
from headway.models.runner import BatchItem, LoadContext, LoadedModel, Resume, Runner, Steps, finish
from headway.models.self_check import SelfCheck
from headway.models.weights import memory_bytes
from headway.protocol.generation import cache_owner
from headway.protocol.messages import Generate, KVBlocks
from headway.scheduling import Batch, Job, Result
from headway.scheduling.blocks import BLOCK, blocks_for

log = logging.getLogger(__name__)

DUMMY_IDS = 20_000
MAX_TRANSFER_BYTES = 8 * 2**20  # the scheduler waits while one message is copied in


class DecoderRunner(Runner):
    """The KV cache takes `memory_part` of the device's cache memory, unless its size is set."""

    def __init__(
        self,
        spec: DecoderSpec,
        config: ModelConfig,
        device: Device,
        memory_part: float = 1,
        check: SelfCheck | None = None,
    ) -> None:
        parts = DecoderParts(spec, config, device)
        self.path, self.model, self.blocks = choose_path(
            parts, check or SelfCheck(None), lambda: device.bytes_for_caches() * memory_part
        )
        self.backend, self.token_bytes = self.model.backend, self.model.token_bytes
        stored = str(self.backend.weight_dtype).removeprefix("torch.")
        self.dtype = config.quantization or parts.weights.quantization or stored
        held = (self.blocks - self.model.state_blocks) * BLOCK
        self.max_length = min(self.model.max_length, held)
        self.spec = spec
        [logits] = finish(self.dummy_run(1, 1, 0))
        self.spec = structs.replace(spec, max_length=self.max_length, vocabulary=len(logits))
        self._prefix_cache = config.prefix_cache
        self.fork_server = ForkServer(self.spec)
        self._grammars = GrammarPool(self.fork_server)

    def tokenizer(self) -> str:
        return Path(self.spec.folder, "tokenizer.json").read_text(encoding="utf-8")

    def make_jobs(self, command: Generate) -> dict[Job, Sequence]:
        routing, sampling, jobs = command.routing, command.sampling, dict[Job, Sequence]()
        owner = cache_owner(self._prefix_cache, routing.tenant)
        for prompt in command.prompts:
            # With the prefix cache off, a salt still lets the choices share their prompt's blocks.
            salt = prompt.salt or (secrets.token_hex(16) if sampling.n > 1 else None)
            cache = salt if owner is None else owner
            is_paged = isinstance(self.model, PagedDecoder)  # or blocks hold nothing to share
            shared = SharedPrompt(prompt, sampling, cache if is_paged else None, routing.adapter)
            for index in range(sampling.n):
                job = routing.job(command.first_job + len(jobs), len(prompt.ids))
                job.max_new_tokens, job.digests = prompt.max_tokens, shared.digests
                job.starts_parked = bool(sampling.grammar)
                jobs[job] = Sequence(prompt, shared, sampling, index)
        return jobs

    def prepare(self, command: Generate, jobs: Mapping[Job, Sequence], resume: Resume) -> None:
        if grammar := command.sampling.grammar:
            flow = (command.routing.tenant.name, command.routing.tier.name)
            matchers = {job.id: each.matcher for job, each in jobs.items() if each.matcher}
            self._grammars.open(flow, grammar, matchers, resume)

    def on_end(self, ids: abc.Sequence[int]) -> None:
        self._grammars.release(ids)

    def close(self) -> None:
        self._grammars.close()

    def run(self, items: abc.Sequence[BatchItem[Sequence]]) -> Steps[list[Result]]:
        return paced(self._run(items), self.backend.device)

    def dummy_run(self, rows: int, length: int, context: int) -> Steps[Rows]:
        table = tuple(block % self.blocks for block in range(blocks_for(context + length)))
        items = [BatchItem(None, context, length, table)] * rows
        wanted = list(range(length - 1, rows * length, length))
        spread = max(min(self.spec.vocabulary, DUMMY_IDS) - 5, 1)
        ids = [5 + 31 * at % spread for at in range(rows * length)]  # varied, to reach many experts
        return paced(self.model.logits(ids, items, wanted), self.backend.device)

    def export_blocks(
        self, batch: Batch, items: abc.Sequence[BatchItem[Sequence]], results: abc.Sequence[Result]
    ) -> Iterator[KVBlocks]:
        if not isinstance(self.model, PagedDecoder):
            return  # the other worker computes the prompt again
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
                yield KVBlocks(
                    job.id, sequence.prompt.digests[:end], first, dtype, data.numpy().tobytes()
                )

    def import_blocks(self, sent: KVBlocks, blocks: Mapping[int, int]) -> None:
        assert isinstance(self.model, PagedDecoder)
        rows = np.frombuffer(sent.data, np.uint8).reshape(len(sent.digests) - sent.first, -1)
        raw = torch.from_numpy(rows[[index - sent.first for index in blocks]])
        self.model.write_blocks(list(blocks.values()), raw.view(getattr(torch, sent.dtype)))

    def _run(self, items: abc.Sequence[BatchItem[Sequence]]) -> Steps[list[Result]]:
        ids: list[int] = []
        last_tokens: dict[int, int] = {}  # the last token of each item that samples one
        for index, (sequence, start, size, _) in enumerate(items):
            sequence.cached = start if sequence.cached is None else sequence.cached
            ids += sequence.ids(start, start + size)
            if start + size == sequence.length:
                last_tokens[index] = len(ids) - 1
        wanted = list(last_tokens.values())
        adapters = [(item.payload.prompt.adapter, item.tokens) for item in items]
        steps = self.model.logits(ids, items, wanted)
        logits = yield from self.model.adapters.applied(steps, adapters, wanted)
        sequences = [items[index].payload for index in last_tokens]
        if isinstance(logits, torch.Tensor) and logits.is_cuda:
            sampled = _sample_together(sequences, logits)
        else:
            sampled = yield from _sample_in_turn(sequences, logits)
        results = dict(zip(last_tokens, sampled, strict=True))
        return [results.get(index, Result()) for index in range(len(items))]


def _sample_in_turn(sequences: list[Sequence], logits: Rows) -> Steps[list[Result]]:
    results = []
    for sequence, row in zip(sequences, logits, strict=True):
        started, sample = time.thread_time(), partial(sequence.sampler.sample, np.asarray(row))
        result = sequence.apply_grammar() or _extend(sequence, sample)
        # A mask is computed on the cores that the step runs on, so it lengthens the step too.
        took_ms = 1000 * (time.thread_time() - started) + sequence.mask_ms
        results.append(result._replace(sampling_ms=took_ms))
        yield  # with top_p or logprobs, a step's sampling can take as long as its layers
    return results


def _sample_together(sequences: list[Sequence], logits: torch.Tensor) -> list[Result]:
    if logits.is_cuda and any(each.matcher and not each.matcher.state for each in sequences):
        torch.cuda.current_stream().synchronize()  # a mask is not late while the device still works
    results = [sequence.apply_grammar() for sequence in sequences]
    rows = [row for row, result in enumerate(results) if result is None]
    if len(rows) < len(sequences):
        logits = logits[upload(rows, logits.device)]
    tokens = iter(sample_batch([sequences[row].sampler for row in rows], logits))
    pairs = zip(sequences, results, strict=True)
    return [result or _extend(sequence, tokens.__next__) for sequence, result in pairs]


def _extend(sequence: Sequence, sample: Callable[[], SampledToken]) -> Result:
    try:
        return sequence.extend(sample())
    except Exception as error:  # caught here, since the other rows have already sampled
        return Result(error=str(error).partition("\n")[0])


def weight_bytes(spec: DecoderSpec, config: ModelConfig, device: Device) -> int:
    base = memory_bytes(spec.folder, config.dtype, bool(config.quantization), on_gpu=device.is_gpu)
    return base + sum(each.bytes for each in spec.adapters.values())


def load(spec: DecoderSpec, context: LoadContext) -> LoadedModel:
    config, device = context.config, context.device
    runner = DecoderRunner(spec, config, device, context.kv_share, context.self_check)
    traits = [spec.folder, runner.backend.name, runner.dtype]
    if runner.path != "tuned":
        log.info("%s runs on the %s path", context.name or spec.folder, runner.path)
        traits.append(runner.path)
    plan = context.calibrate(runner, *traits, divisible=True)
    plan = replace(plan, step_ms=context.step_ms, state_blocks=runner.model.state_blocks)
    try:
        runner.fork_server.fork().close()  # or the first schema would wait for it to start
    except OSError as error:
        log.warning("the process that compiles schemas did not start: %s", error)
    stages = [(replace(plan, blocks=runner.blocks), runner)]
    return LoadedModel(runner.spec, stages, runner.dtype, runner.tokenizer(), 0, runner.token_bytes)
