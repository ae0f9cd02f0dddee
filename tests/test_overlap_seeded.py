"""The real loop, scheduler and runner, under seeded arrivals, cancels, pauses, masks and imports.

The model is replaced by one that keeps token ids in the KV cache, and hashes what it reads there.
So a wrong id, or a block that two jobs write, changes the tokens.
"""

import random
from array import array
from collections import Counter, defaultdict
from functools import partial
from zlib import crc32

import numpy as np
import pytest
import torch

from headway.config.schema import BUILT_IN_TIERS
from headway.models.decoder.grammar_process import MatcherState
from headway.protocol.generation import Prompt, SamplingParams, decode_token
from headway.protocol.messages import Cancel, Generate, Routing
from headway.scheduling import (
    Cancelled,
    CostModel,
    Event,
    Failed,
    Finished,
    ModelPlan,
    Output,
    Rejected,
    Tenant,
)
from headway.scheduling.blocks import BLOCK
from headway.worker import loop
from tests.checkpoints import link_decoder
from tests.in_process import InProcessDecoder, InstantStream
from tests.sweeps import sampled

WORDS, STOP, POISON = 64, 0, 1
REQUESTS, LAYERS, SAMPLED = 20, 4, 6


def scores(context):
    return np.random.default_rng(crc32(array("i", context))).random(WORDS, np.float32)


def allowed(generated):
    """The grammar: no token has the parity of the one before."""
    return np.arange(WORDS) % 2 != (generated[-1] % 2 if generated else 2)


def is_poisoned(context):
    return context[-1] == POISON and len(context) % 2


def expected(prompt, max_tokens, has_grammar):
    generated = []
    while len(generated) < max_tokens and STOP not in generated:
        if is_poisoned(prompt + generated):
            return generated[: -1 if has_grammar else None], Failed
        row = scores(prompt + generated)
        generated.append(int(np.argmax(row * allowed(generated) if has_grammar else row)))
    return generated, Finished


class Masks:
    """Stands in for the grammar pool, and computes a mask when the test says so."""

    def __init__(self):
        self.asked = []

    def open(self, flow, text, matchers, resume):
        for job, matcher in matchers.items():
            matcher.submit = partial(self._ask, job, matcher, resume)
            self._ask(job, matcher, resume)

    def _ask(self, job, matcher, resume, *generated):
        self.asked.append((job, matcher, resume, generated))

    def answer(self, pick):
        job, matcher, resume, generated = self.asked.pop(pick.randrange(len(self.asked)))
        matcher.state = MatcherState(np.packbits(allowed(generated), bitorder="little").tobytes())
        resume([job], None)

    def release(self, jobs):
        pass

    def close(self):
        pass


class Run:
    """Stands in for the other threads too: they act at pause points, and while the lane waits."""

    def __init__(self, runner, seed, patch):
        self.pick = pick = random.Random(seed)
        self.now, self.blocks, self.seen = 0.0, pick.choice([10, 16, 60]), Counter()
        self.kv, self.masks, self.importing = np.zeros((self.blocks, BLOCK), int), Masks(), None
        self.wanted, self.tokens, self.ends, self.sent = [], defaultdict(list), {}, 0
        self.common = pick.choices(range(2, WORDS), k=50)
        patch.setattr(loop, "now_ms", lambda: self.now)
        patch.setattr("tests.in_process.now_ms", lambda: self.now)
        patch.setattr(runner, "stream", InstantStream())
        patch.setattr(runner, "_grammars", self.masks)
        patch.setattr(runner.model, "logits", self.logits)
        self.worker = loop.Worker(1, self.note)
        patch.setattr(self.worker._lock, "wait", self.wait)
        cost, budget = CostModel(1, 2, 1e-4), pick.choice([19, 64, 64])
        plan = ModelPlan("m", cost, budget, divisible=True, step_ms=200, blocks=self.blocks)
        self.worker.add_model(plan, runner)
        self.worker.run_lane()

    def logits(self, ids, items, wanted):
        self.seen["fed"] += isinstance(ids, torch.Tensor)
        self.seen["paused"] += self.seen["open"] > 0
        self.seen["open"] += 1
        ids, contexts, first = [*map(int, ids)], {}, 0
        for _ in range(LAYERS):
            self.now += (1 + 2 * len(ids)) / LAYERS
            self.act(min(len(ids) / 50, 0.6))
            yield
        self.seen["open"] -= 1
        for _, start, size, table in items:
            places = np.arange(start + size)
            slots = np.array(table)[places // BLOCK], places % BLOCK
            self.kv[slots[0][start:], slots[1][start:]] = ids[first : first + size]
            first += size
            contexts[first - 1] = self.kv[slots].tolist()
        rows = [
            np.full(WORDS, np.nan) if is_poisoned(contexts[at]) else scores(contexts[at])
            for at in wanted
        ]
        return np.array(rows, np.float32).reshape(-1, WORDS)

    def wait(self, timeout_s):
        self.now += 1
        assert self.now < 1e5, "the worker has stalled"
        if self.sent == REQUESTS and len(self.ends) == len(self.wanted) and not self.importing:
            self.worker.stop()
        else:
            self.act(0.5)

    def act(self, chance):
        pick = self.pick
        while self.masks.asked and pick.random() < 0.5:
            self.masks.answer(pick)
        if self.sent < REQUESTS and pick.random() < chance / 2:
            self.submit()
        if self.wanted and pick.random() < chance / 6:
            self.worker.handle(Cancel([pick.randrange(len(self.wanted))]))
        if pick.random() < (0.5 if self.importing else chance / 4):
            self.import_blocks()

    def submit(self):
        pick, self.sent = self.pick, self.sent + 1
        ids = self.common[: pick.choice([0, 33, 50])]
        ids += pick.choices(range(2, WORDS), k=pick.choice([1, 5, 15, 60]))
        most, grammar, n = map(pick.choice, ([1, 2, 20, 30], [None, None, "g"], [1, 1, 3]))
        sampling = SamplingParams(temperature=0, n=n, stop_ids=frozenset([STOP]), grammar=grammar)
        routing = Routing(Tenant(pick.choice("abc")), pick.choice([*BUILT_IN_TIERS.values()]), "m")
        first = len(self.wanted)
        self.wanted += [expected(ids, most, bool(grammar))] * n
        self.worker.handle(Generate(first, routing, [Prompt(array("i", ids), most)], sampling))

    def import_blocks(self):
        scheduler = self.worker._scheduler
        if self.importing:
            self.kv[list(self.importing[1].values())] = -1
            scheduler.end_import("m", *self.importing, self.now)
            self.importing = None
        else:
            digests = [self.pick.randbytes(8) for _ in range(3)]
            self.importing = digests, scheduler.begin_import("m", digests, 0)

    def note(self, reports):
        for report in reports:
            if isinstance(report, Event):
                assert report.job not in self.ends
            if isinstance(report, Output | Finished):
                self.tokens[report.job].append(decode_token(report.output).id)
            if isinstance(report, Event) and not isinstance(report, Output):
                self.ends[report.job] = type(report)


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    return InProcessDecoder(link_decoder(tmp_path_factory.mktemp("decoder") / "llm")).runner


@pytest.mark.parametrize("seed", sampled(range(100), SAMPLED))
def test_every_job_gets_its_own_tokens_and_every_block_comes_back(runner, monkeypatch, seed):
    run = Run(runner, seed, monkeypatch)
    for job, (tokens, end) in enumerate(run.wanted):
        if run.ends[job] in (Cancelled, Rejected):
            assert run.tokens[job] == tokens[: len(run.tokens[job])]
        else:
            assert (run.tokens[job], run.ends[job]) == (tokens, end)
    assert Counter(run.ends.values())[Finished] > len(run.ends) / 4
    assert run.seen["fed"]
    assert run.seen["paused"] or seed >= SAMPLED  # a few seeds have no pause
    assert run.worker._scheduler.kv_use() == {"m": 0}
    assert not run.worker.open_ids()
