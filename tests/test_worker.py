"""The worker's loop and its calibration, with runners that do as the test says."""

import json
import queue
import threading
from dataclasses import astuple, replace
from functools import partial
from itertools import islice

import numpy as np
import pytest
import torch

from headway.config import BUILT_IN_TIERS
from headway.models.encoder.stage import EncoderStage
from headway.models.runner import Launched
from headway.protocol.inputs import Input, pack_ids
from headway.protocol.messages import (
    Ack,
    BatchStats,
    Cancel,
    Heartbeat,
    ImportBlocks,
    KVBlocks,
    Ping,
    Routing,
    Started,
    Submit,
)
from headway.scheduling import Cancelled, CostModel, Failed, Finished, ModelPlan, Tenant
from headway.worker import calibration
from headway.worker.loop import Worker
from tests.in_process import InstantStream

BAD, HELD = 13, 14


class Echo(EncoderStage):
    """Returns each input's first id. It raises on BAD, and stops at a pause point on HELD."""

    max_length = 256

    def __init__(self):
        self.seen, self.holding, self.release = [], threading.Event(), threading.Event()

    def sample(self, tokens):
        return Input(tokens)

    def encode(self, inputs):
        firsts = [int(item.array()[0]) for item in inputs]
        self.seen += firsts
        if HELD in firsts:
            self.holding.set()
            assert self.release.wait(60)
        yield
        if BAD in firsts:
            raise ValueError("unlucky")
        return [np.float32([first]) for first in firsts]


ECHO = Echo()


class Harness:
    def __init__(self):
        self.runner, self._reports = Echo(), queue.Queue()
        self.worker = Worker(1, lambda reports: [self._reports.put(r) for r in reports])
        # The cost model is so slow that the test's real duration does not matter.
        self.worker.add_model(ModelPlan("m", CostModel(1, 100, 1e-9), 1024), self.runner)
        threading.Thread(target=self.worker.run_lane, daemon=True).start()

    def submit(self, first_job, ids, tokens=1, tier="bulk"):
        tier = replace(BUILT_IN_TIERS[tier], first_output_ms=1e9)
        inputs = [Input(tokens, pack_ids([first] * tokens)) for first in ids]
        self.worker.handle(Submit(first_job, Routing(Tenant("t"), tier, "m"), inputs))

    def events(self, count):
        reports = iter(lambda: self._reports.get(timeout=60), None)
        return list(
            islice(
                (report for report in reports if not isinstance(report, Started | BatchStats)),
                count,
            )
        )


def test_an_input_that_raises_fails_alone():
    harness = Harness()
    harness.submit(0, [1, 2, BAD, 4, 5])
    events = harness.events(5)
    assert [type(event) for event in events] == [Finished, Finished, Failed, Finished, Finished]
    assert events[2].error == "ValueError: unlucky"
    assert np.frombuffer(events[3].output, np.float32) == [4]


def test_a_fault_of_the_device_ends_the_lane_and_blames_no_input(monkeypatch):
    def fault(*_):
        raise torch.AcceleratorError("an illegal memory access was encountered")

    monkeypatch.setattr(Echo, "encode", fault)
    worker = Worker(1, lambda _: None)
    worker.add_model(ModelPlan("m", CostModel(1, 100, 1e-9), 1024), ECHO)
    routing = Routing(Tenant("t"), BUILT_IN_TIERS["interactive"], "m")
    worker.handle(Submit(0, routing, [Input(1, pack_ids([1]))]))
    with pytest.raises(torch.AcceleratorError):
        worker.run_lane()


@pytest.mark.parametrize("tier", BUILT_IN_TIERS)
def test_the_next_batch_is_begun_before_a_launched_one_is_waited_for(tier):
    def run(inputs):
        steps.append(("begun", first := int(inputs[0].array()[0])))
        yield
        yield Launched(lambda: 100.0 * first)
        steps.append(("awaited", first))
        return [np.float32([first])]

    def publish(more):
        reports.extend(more)
        if sum(isinstance(each, Finished) for each in reports) == 3:
            worker.stop()

    steps, reports, runner, worker = [], [], Echo(), Worker(1, publish)
    runner.encode, runner.stream = run, InstantStream()
    worker.add_model(ModelPlan("m", CostModel(1, 100, 1e-9), 1, 1), runner)
    routing = Routing(Tenant("t"), BUILT_IN_TIERS[tier], "m")
    worker.handle(Submit(0, routing, [Input(1, pack_ids([first])) for first in (1, 2, 3)]))
    worker.run_lane()
    assert steps == [
        *(("begun", 1), ("begun", 2), ("awaited", 1)),
        *(("begun", 3), ("awaited", 2), ("awaited", 3)),
    ]
    charged = [
        share.ms for each in reports if isinstance(each, BatchStats) for share in each.shares
    ]
    assert charged == pytest.approx([100, 200, 300])


def test_kv_blocks_are_copied_in_while_the_scheduler_is_free():
    def import_blocks(_, blocks):
        other = threading.Thread(target=worker.handle, args=[Ping()])
        other.start()
        other.join(60)
        seen.extend([list(blocks), pool.find(digests)])

    seen, digests, runner = [], [b"a", b"b"], Echo()
    worker, runner.import_blocks = Worker(1, seen.extend), import_blocks
    worker.add_model(ModelPlan("m", CostModel(1, 1, 1), 64, divisible=True, blocks=8), runner)
    pool = worker._scheduler._kv_caches["m"].pool
    worker.handle(ImportBlocks(9, "m", KVBlocks(0, digests, 0, "float16", b"")))
    assert seen == [Heartbeat(0, {}, {"m": 0.25}), [0, 1], [], Ack(9, None)]
    assert (len(pool.find(digests)), pool.available) == (2, 8)


def test_a_query_interrupts_a_batch_and_cancelled_work_never_runs():
    harness = Harness()
    harness.submit(0, [HELD] * 4, tokens=256)
    assert harness.runner.holding.wait(60)
    harness.submit(4, [7], tokens=256)
    harness.submit(5, [8], tier="interactive")
    harness.worker.handle(Cancel([4, 3]))
    harness.runner.release.set()
    ends = [(event.job, type(event)) for event in harness.events(6)]
    assert ends[:2] == [(4, Cancelled), (5, Finished)]
    assert ends[2:] == [(0, Finished), (1, Finished), (2, Finished), (3, Cancelled)]
    assert 7 not in harness.runner.seen
    assert not harness.worker._payloads


@pytest.fixture
def device(monkeypatch):
    """A device whose true cost the test sets."""
    true = CostModel(4, 0.25, 1e-4)
    monkeypatch.setattr(
        calibration, "_time_ms", lambda _, rows, n, context: true.predict_ms(rows * n, rows * n * n)
    )
    return true


def test_a_cost_is_fitted_stored_and_measured_again_when_stale(tmp_path, device):
    fitted = calibration.cost_of(ECHO, "setting", tmp_path)
    assert astuple(fitted) == pytest.approx(astuple(device))
    device.token_ms *= 1.2
    assert calibration.cost_of(ECHO, "setting", tmp_path) == fitted
    assert calibration.cost_of(ECHO, "another setting", tmp_path) != fitted
    device.token_ms *= 2
    assert calibration.cost_of(ECHO, "setting", tmp_path).token_ms == pytest.approx(0.6)


def test_warming_up_stops_at_a_size_that_stays_slow(monkeypatch):
    def time_ms(_, rows, length, context):
        sizes.append(rows * length)
        return rows * length if sizes.count(rows * length) > 1 else 5000

    sizes = []
    monkeypatch.setattr(calibration, "_time_ms", time_ms)
    calibration.warm_up(ECHO)
    assert sorted(set(sizes)) == [16, 32, 64, 128]


def test_the_stored_format(tmp_path, device):
    calibration.cost_of(ECHO, "setting", tmp_path)
    [path] = tmp_path.glob("costs/*")
    cost = {"fixed_ms": 4.5, "token_ms": 0.26, "pair_ms": 0.0001}
    path.write_text(json.dumps({"version": 1, "setting": "setting", "cost": cost}))
    assert calibration.cost_of(ECHO, "setting", tmp_path) == CostModel(**cost)
    path.write_text('{"version": 2, "cost": "in a newer form"}')
    assert calibration.cost_of(ECHO, "setting", tmp_path).fixed_ms == pytest.approx(4)
    assert "newer form" in path.read_text()
    path.write_text("{damaged")
    calibration.cost_of(ECHO, "setting", tmp_path)
    assert json.loads(path.read_text())["version"] == 1


def test_a_decoders_stored_cost_gains_the_price_of_a_streams_context(tmp_path, monkeypatch):
    def time_ms(_, rows, length, context):
        pairs = rows * length * (context + length)
        return true.predict_ms(rows * length, pairs, pairs if length == 1 else 0)

    true, old = CostModel(4, 0.25, 1e-4, 3e-3), {"fixed_ms": 4.5, "token_ms": 0.26, "pair_ms": 2e-4}
    monkeypatch.setattr(calibration, "_time_ms", time_ms)
    cost_of = partial(calibration.cost_of, ECHO, "setting", tmp_path, divisible=True)
    assert astuple(cost_of()) == pytest.approx(astuple(true))
    [path] = tmp_path.glob("costs/*")
    path.write_text(json.dumps({"version": 1, "setting": "setting", "cost": old}))
    assert astuple(cost_of()) == pytest.approx((*old.values(), 3e-3))
    assert json.loads(path.read_text())["cost"] == pytest.approx(old | {"context_ms": 3e-3})


def test_a_state_folder_that_cannot_be_written_is_no_obstacle(tmp_path, device, caplog):
    (tmp_path / "file").touch()
    assert calibration.cost_of(ECHO, "setting", tmp_path / "file").fixed_ms == pytest.approx(4)
    assert "cannot keep" in caplog.text
