"""Grammars in a worker: compiled once, beside the steps, with the same outputs as in the step."""

import hashlib
import json
import queue
import sys
import threading
from array import array
from collections import defaultdict
from contextlib import closing
from itertools import count

import numpy as np
import psutil
import pytest
from llguidance import LLMatcher

from headway.models.decoder import grammars, runner
from headway.models.decoder.grammar_process import ForkServer
from headway.models.decoder.round_robin import RoundRobinExecutor
from headway.models.decoder.sampler import Sampler
from headway.protocol.generation import Prompt, SamplingParams, decode_token, guide_tokenizer
from headway.protocol.messages import Cancel, Generate, Routing
from headway.scheduling import CostModel, Event, Finished, ModelPlan, Output, Tenant, Tier
from headway.worker.loop import Worker
from tests.checkpoints import save_decoder
from tests.in_process import InProcessDecoder, InstantStream
from tests.server_process import TIMEOUT_S, eventually, frozen

PROMPT, EOS = list(range(100, 130)), 2
DIGITS = "start: /[0-9]{99}/"
SLOW = "start: %json " + json.dumps(
    {"properties": {f"p{n}": {"type": "null"} for n in range(9000)}}
)


class Harness:
    """A real worker, with its lane on a thread."""

    def __init__(self, decoder):
        self.decoder, self._ids = decoder, count(step=1000)
        self.tokens, self.ends = defaultdict(list), {}
        self.worker = Worker(1, self._note)
        plan = ModelPlan("m", CostModel(1e3, 1e-3, 1e-9), 512, divisible=True, blocks=256)
        self.worker.add_model(plan, decoder.runner)
        self.pool = decoder.runner._grammars
        threading.Thread(target=self.worker.run_lane, daemon=True).start()

    def submit(self, grammar, max_tokens=8, tenant="a", **settings):
        sampling = SamplingParams(grammar=grammar, seed=1, stop_ids=frozenset([EOS]), **settings)
        routing, first = Routing(Tenant(tenant), Tier("t", max_queue_ms=1e12), "m"), next(self._ids)
        self.worker.handle(
            Generate(first, routing, [Prompt(array("i", PROMPT), max_tokens)], sampling)
        )
        return list(range(first, first + sampling.n))

    def wait(self, jobs):
        eventually(lambda: all(job in self.ends for job in jobs))
        return [self.tokens[job] for job in jobs]

    def processes(self):
        return set(psutil.Process(self.decoder.runner.fork_server._running[0].pid).children())

    def process_after(self, action):
        """The grammar process that the action starts."""
        self.wait(self.submit('start: "x"'))
        before = self.processes()
        action()
        [process] = eventually(lambda: self.processes() - before)
        return process

    def compiled(self, grammar):
        return self.process_after(lambda: self.wait(self.submit(grammar, 1)))

    def _note(self, reports):
        for report in reports:
            if isinstance(report, Output | Finished):
                self.tokens[report.job].append(decode_token(report.output))
            if isinstance(report, Event) and not isinstance(report, Output):
                self.ends[report.job] = report


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_decoder(tmp_path_factory.mktemp("decoder"))


@pytest.fixture(scope="module")
def harness(folder):
    harness = Harness(InProcessDecoder(folder))
    yield harness
    family = [*harness.processes(), psutil.Process(harness.pool._server._running[0].pid)]
    harness.worker.stop()
    eventually(lambda: not any(map(is_alive, family)))


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture(scope="module")
def reference(folder):
    """Samples with the grammar inside each step."""
    decoder = InProcessDecoder(folder)
    tokenizer = guide_tokenizer(decoder.runner.tokenizer(), decoder.runner.spec)

    def generate(grammar, max_tokens, index):
        matcher, ids = LLMatcher(tokenizer, grammar), []
        sampler = Sampler(SamplingParams(seed=1), PROMPT, index)
        while len(ids) < max_tokens:
            logits = decoder.logits(PROMPT + ids)[-1]
            logits[np.frombuffer(matcher.compute_logit_bias(), np.uint8) == 0] = -np.inf
            ids.append(sampler.sample(logits).token)
            assert matcher.consume_token(ids[-1])
            if ids[-1] == EOS or matcher.is_stopped():
                return ids, "stop"
        return ids, "length"

    return generate


@pytest.mark.parametrize("overlapped", [False, True])
@pytest.mark.parametrize(
    ("grammar", "max_tokens"),
    [
        ("start: /[0-9]{5}/", 9),
        ("start: /[0-9]{5}/", 5),
        ("start: /[0-9]{5}/", 4),
        ("start: /[0-9]/", 1),
        ("start: /[0-9]{1,3}/", 9),
        ('start: %json {"type": "array", "items": {"type": "string", "maxLength": 9}}', 20),
    ],
)
def test_outputs_are_as_with_the_grammar_in_the_step(
    harness, reference, monkeypatch, grammar, max_tokens, overlapped
):
    if overlapped:
        monkeypatch.setattr(harness.decoder.runner, "stream", InstantStream())
    for index, tokens in enumerate(harness.wait(harness.submit(grammar, max_tokens, n=3))):
        got = [token.id for token in tokens], tokens[-1].finish
        assert got == reference(grammar, max_tokens, index)


def test_a_grammar_is_compiled_once(harness, monkeypatch):
    forks, server = [], harness.pool._server
    monkeypatch.setattr(server, "fork", lambda fork=server.fork: forks.append(1) or fork())
    harness.wait([job for _ in range(3) for job in harness.submit("start: /a{9}/", n=32)])
    harness.wait(harness.submit("start: /a{9}/"))
    assert len(forks) == 1


def test_a_late_mask_holds_up_only_its_own_sequence(harness):
    with frozen(harness.compiled(DIGITS)):
        [job] = harness.submit(DIGITS, 30)
        others = [*harness.submit(None, 30), *harness.submit(DIGITS, 30, tenant="b")]
        assert [len(tokens) for tokens in harness.wait(others)] == [30, 30]
        assert job not in harness.ends
    resumed, undisturbed = ([t.id for t in each] for each in harness.wait([job, others[1]]))
    assert resumed == undisturbed


def test_a_slow_compile_holds_up_no_other_tenant_and_ends_with_its_request(harness):
    slow = []
    process = harness.process_after(lambda: slow.extend(harness.submit(SLOW)))
    eventually(lambda: process.num_threads() == 2)  # it is compiling
    with frozen(process):
        queued = [job for n in range(8) for job in harness.submit(f"start: /b{{{n + 1}}}/")]
        harness.wait([*harness.submit(None), *harness.submit("start: /c/", tenant="b")])
        assert not harness.ends.keys() & {*slow, *queued}
        harness.worker.handle(Cancel(slow))
        harness.wait(queued)
    eventually(lambda: not is_alive(process))


def test_a_compile_has_a_time_limit(harness, monkeypatch):
    monkeypatch.setattr(grammars, "MAX_COMPILE_S", 0.01)
    for [token] in harness.wait(harness.submit(SLOW, n=2)):
        assert "of processor time" in token.error


def test_a_flow_leaves_room_for_other_grammars(harness, monkeypatch):
    monkeypatch.setattr(grammars, "MAX_GRAMMARS", 4)
    with frozen(harness.compiled(grammar := "start: /[0-8]{99}/")):
        [job] = harness.submit(grammar)
        eventually(lambda: harness.pool._of_job[job].tokens)  # the flow's masks now wait for this
        jobs = [job for n in range(5) for job in harness.submit(f"start: /d{{{n + 1}}}/")]
        harness.wait(harness.submit("start: /e/", tenant="b"))
        assert harness.pool._held == {("a", "t"): 2}
        harness.worker.handle(Cancel([job, jobs.pop()]))
    assert all(tokens[-1].finish == "stop" for tokens in harness.wait(jobs))
    eventually(lambda: not any([harness.pool._held, harness.pool._waiting, harness.pool._of_job]))


def test_killed_processes_fail_their_jobs_and_are_replaced(harness):
    (process := harness.compiled(grammar := "start: /[0-7]{99}/")).suspend()
    [job] = harness.submit(grammar)
    server = harness.pool._server._running[0]
    for each in (process, *(family := harness.processes() - {process}), server):
        each.kill()
    server.wait()
    harness.wait([job])
    assert "has ended" in harness.ends[job].error
    eventually(lambda: not any(map(is_alive, family)))
    jobs = [*harness.submit(grammar), *harness.submit('start: "x"')]
    assert [tokens[-1].finish for tokens in harness.wait(jobs)] == ["length", "stop"]


def test_the_fork_server_starts_whatever_is_on_its_host_s_path(folder, monkeypatch, tmp_path):
    spec = InProcessDecoder(folder).runner.spec
    (tmp_path / "llguidance.py").write_text("raise ImportError")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", ["", *sys.path, tmp_path / "lib"])
    with closing(ForkServer(spec)) as server:
        server.fork().close()


def test_owners_take_turns():
    executor, order, gate = RoundRobinExecutor(1, "test"), queue.Queue(), threading.Event()
    executor.submit("a", gate.wait)
    for owner in "aaabbc":
        executor.submit(owner, lambda owner=owner: order.put(owner))
    gate.set()
    assert "".join(order.get(timeout=TIMEOUT_S) for _ in range(6)) == "bcabaa"
    executor.close()


@pytest.mark.parametrize("prefix_cache", ["tenant", "off"])
def test_choices_share_their_prompt_and_each_is_a_pause_point(folder, monkeypatch, prefix_cache):
    decoder, hashes = InProcessDecoder(folder, prefix_cache=prefix_cache), []
    monkeypatch.setattr(
        hashlib, "sha256", lambda x, real=hashlib.sha256: hashes.append(x) or real(x)
    )
    prompts, sampling = [Prompt(array("i", PROMPT), 1)], SamplingParams(128, repetition_penalty=2)
    jobs = decoder.runner.make_jobs(
        Generate(0, Routing(Tenant("a"), Tier("t"), "m"), prompts, sampling)
    )
    assert len(hashes) == 1
    assert len({(id(job.digests), id(each.sampler._prompt)) for job, each in jobs.items()}) == 1
    steps = runner._sample_in_turn(list(jobs.values()), np.zeros((128, 200), np.float32))
    assert sum(1 for _ in steps) == 128
