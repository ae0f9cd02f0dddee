"""Steps that overlap, forced on the CPU, give the same outputs as steps that do not."""

import random
from array import array
from collections import defaultdict
from itertools import pairwise

import pytest
import torch

from headway.models.runner import AfterPrevious
from headway.protocol.generation import Prompt, SamplingParams, decode_token
from headway.protocol.messages import BatchStats, Cancel, Generate, Routing
from headway.scheduling import (
    Batch,
    Cancelled,
    CostModel,
    Event,
    Failed,
    Finished,
    ModelPlan,
    Output,
    Tenant,
    Tier,
)
from headway.worker.loop import Worker
from headway.worker.pacing import AHEAD_MS, MIN_POINTS_AHEAD, Pacer
from tests.checkpoints import link_decoder
from tests.in_process import InProcessDecoder, InstantStream

SETTINGS = [
    {"temperature": 0},
    {"temperature": 0, "repetition_penalty": 1.5, "logprobs": 3},
    {"presence_penalty": 2, "frequency_penalty": 1, "top_k": 4},
    {"top_p": 0.8, "n": 3, "logprobs": 0},
    {"temperature": 0.7, "logit_bias": {7: 4.0}, "stop_ids": frozenset([7])},
    {"stop_ids": frozenset(range(0, 50_000, 5))},
]


class Run:
    """Serves requests on this thread. `on_output` may send more commands."""

    def __init__(self, runner, requests, overlaps, *, budget=512, blocks=256, on_output=None):
        self.tokens, self.ends, self.computed = defaultdict(list), {}, 0
        self.fed, self._on_output = [], on_output  # whether each step's ids came from the device
        self.worker, self._jobs = Worker(1, self._note), 0
        cache = {"blocks": blocks, "state_blocks": runner.model.state_blocks}
        plan = ModelPlan("m", CostModel(1e3, 1e-3, 1e-9), budget, divisible=True, **cache)
        self.worker.add_model(plan, runner)
        self.cache = self.worker._scheduler._kv_caches["m"]

        def logits(ids, *others, real=runner.model.logits):
            self.fed.append(isinstance(ids, torch.Tensor))
            return real(ids, *others)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(runner, "stream", InstantStream() if overlaps else None)
            patch.setattr(runner, "close", lambda: None)
            patch.setattr(runner.model, "logits", logits)
            self.submit(*requests)
            self.worker.run_lane()
        assert (self.cache.pool.available, self.cache._unallocated) == (blocks, 0)
        assert not self.worker.open_ids()
        assert not self.worker._payloads

    def submit(self, *requests):
        commands = []
        for tenant, ids, max_tokens, settings in requests:
            routing = Routing(Tenant(tenant), Tier("any", max_queue_ms=1e12), "m")
            sampling = SamplingParams(seed=self._jobs, **settings)
            prompts = [Prompt(array("i", ids), max_tokens)]
            commands.append(Generate(self._jobs, routing, prompts, sampling))
            self._jobs += sampling.n
        self.worker.handle(*commands)

    def texts(self):
        return {job: [(t.id, t.finish) for t in tokens] for job, tokens in self.tokens.items()}

    def scores(self):
        tokens = [token for _, own in sorted(self.tokens.items()) for token in own]
        return [x for t in tokens for x in (t.logprob, *(top for _, top in t.top_logprobs))]

    def _note(self, reports):
        for report in reports:
            if isinstance(report, BatchStats):
                self.computed += report.tokens
            if isinstance(report, Event):
                assert report.job not in self.ends
            if isinstance(report, Output | Finished):
                self.tokens[report.job].append(decode_token(report.output))
            if isinstance(report, Event) and not isinstance(report, Output):
                self.ends[report.job] = report
        if self._on_output:
            self._on_output(self)
        if len(self.ends) == self._jobs:
            self.worker.stop()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return link_decoder(tmp_path_factory.mktemp("decoder") / "llm")


@pytest.fixture(scope="module")
def runner(folder):
    return InProcessDecoder(folder).runner


def requests(seed):
    pick = random.Random(seed)
    common = pick.choices(range(5, 200), k=40)
    prompts = [
        common[: pick.choice([0, 40])] + pick.choices(range(5, 200), k=n) for n in range(1, 37, 3)
    ]
    return [
        (pick.choice("ab"), ids, [24, 1, 17, 2, 24, 24, 17][at % 7], SETTINGS[at % len(SETTINGS)])
        for at, ids in enumerate(prompts)
    ]


@pytest.mark.parametrize(
    ("seed", "limits"), [(0, {}), (1, {"budget": 23}), (3, {"budget": 37, "blocks": 9})]
)
def test_outputs_are_the_same(runner, seed, limits):
    plain, overlapped = (Run(runner, requests(seed), each, **limits) for each in (False, True))
    assert overlapped.texts() == plain.texts()
    assert overlapped.scores() == pytest.approx(plain.scores(), abs=0.01)
    assert {tokens[-1].finish for tokens in plain.tokens.values()} == {"stop", "length"}
    assert not any(plain.fed)
    assert sum(overlapped.fed) > 0.7 * len(overlapped.fed)


def test_the_general_path_overlaps_too(folder):
    runner = InProcessDecoder(folder, runner="transformers").runner
    plain, overlapped = (Run(runner, requests(0)[:6], each) for each in (False, True))
    assert runner.path == "general"
    assert overlapped.texts() == plain.texts()
    assert any(overlapped.fed)


def test_a_running_stream_is_preempted_for_another_tenant(runner):
    def arrive(run):
        if len(run.tokens[0]) == 3 and run._jobs == 4:
            run.submit(("b", range(50, 80), 2, {}))
        if 4 in run.ends:
            ended_before.append(len(run.ends) - 1)

    first, ended_before = [("a", range(n, n + 33), 14, {}) for n in range(5, 9)], []
    overlapped = Run(runner, first, True, blocks=16, on_output=arrive)
    assert ended_before[0] == 0
    assert overlapped.texts() == Run(runner, [*first, ("b", range(50, 80), 2, {})], False).texts()


def test_a_cancelled_stream_ends_once_and_disturbs_no_other(runner):
    def cancel(run):
        if len(run.tokens[1]) == 5 and 1 not in run.ends:
            run.worker.handle(Cancel([1]))

    sent = [("a", range(5, 5 + n), 20, {}) for n in (3, 10, 30)]
    whole, cut = Run(runner, sent, False).texts(), Run(runner, sent, True, on_output=cancel)
    assert cut.ends[1] == Cancelled(1)
    assert cut.texts() == whole | {1: whole[1][:5]}


def test_a_known_end_costs_no_step_and_a_shared_prompt_no_chunk(runner):
    sent = [("a", range(5, 133), 4, {"n": 4})]
    plain, overlapped = (Run(runner, sent, each, budget=32) for each in (False, True))
    assert overlapped.computed == plain.computed


@pytest.mark.parametrize("raises", [False, True])
def test_a_stream_that_fails_fails_alone(runner, monkeypatch, raises):
    def logits(ids, items, wanted, real=runner.model.logits):
        rows = yield from real(ids, items, wanted)
        for row, item in zip(rows, items, strict=True):
            if len(item.payload.prompt.ids) == 10 and item.start >= 15:
                if raises:
                    raise ValueError("unlucky")
                row[:] = float("nan")
        return rows

    sent = [("a", range(5, 5 + n), 20, {}) for n in (3, 10, 4)]
    whole = Run(runner, sent, False).texts()
    monkeypatch.setattr(runner.model, "logits", logits)
    run = Run(runner, sent, True)
    assert isinstance(run.ends[1], Failed)
    assert run.texts() == whole | {1: whole[1][:6]}
    assert len(run.cache.pool._evictable) == 2  # the block that the failed step filled is not one


def test_a_step_is_launched_before_the_last_ones_tokens_are_read(runner, monkeypatch):
    def run(items, real=runner.run):
        steps = real(items)
        while True:
            try:
                point = next(steps)
            except StopIteration as end:
                return end.value
            if isinstance(point, AfterPrevious):
                known.append(items[0].payload.length)
            yield point

    known = []  # the sequence's length on the host, when each forward pass has been launched
    monkeypatch.setattr(runner, "run", run)
    Run(runner, [("a", range(5, 15), 5, {})], True)
    assert known == [10, 10, 11, 12, 13]


def test_launches_stay_a_fixed_time_ahead():
    def ahead(predicted_ms, points):
        pacer = Pacer(InstantStream(), Batch("m", (), 5000, 0, predicted_ms), counts)
        waits = [pacer.at_pause_point() for _ in range(points)]
        pacer.on_launched()
        assert all(a._at_ms <= b._at_ms for a, b in pairwise(filter(None, waits)))
        return waits.count(None)

    counts = {}
    assert ahead(4 * AHEAD_MS, 40) == MIN_POINTS_AHEAD
    assert ahead(4 * AHEAD_MS, 40) == 10
    assert ahead(AHEAD_MS, 40) == 40
