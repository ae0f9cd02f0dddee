import random
from dataclasses import astuple, replace

import pytest

from headway.scheduling import CostModel, Job, ModelPlan, Scheduler, Tenant, Tier
from headway.scheduling.plan import default_budget

TRUE = CostModel(4, 0.25, 2e-4)
SHAPES = [(8, 64), (64, 512), (256, 4096), (256, 65_536), (1024, 16_384), (1024, 262_144)]


def worst_error(model):
    return max(abs(model.predict_ms(*shape) / TRUE.predict_ms(*shape) - 1) for shape in SHAPES)


@pytest.mark.parametrize("seed", range(5))
def test_a_fit_to_noisy_samples_predicts_well(seed):
    noise = random.Random(seed).lognormvariate
    samples = [(*shape, TRUE.predict_ms(*shape) * noise(0, 0.03)) for shape in SHAPES * 3]
    assert worst_error(CostModel.fit(samples)) < 0.05


def test_no_term_is_fitted_at_or_below_zero():
    model = CostModel.fit([(tokens, pairs, 5 + tokens - pairs / 1000) for tokens, pairs in SHAPES])
    assert min(model.fixed_ms, model.token_ms, model.pair_ms) > 0


def test_a_wrong_model_is_corrected():
    model, pick = CostModel(10, 0.1, 1e-4), random.Random(0).choice
    for shape in (pick(SHAPES) for _ in range(400)):
        model.learn(*shape, TRUE.predict_ms(*shape))
    assert worst_error(model) < 0.1


def test_one_stall_moves_it_little():
    model = CostModel(4, 0.25, 2e-4)
    model.learn(1024, 16_384, 60_000)
    assert worst_error(model) < 0.11


def test_tokens_within_inverts_the_cost():
    tokens = TRUE.tokens_within(100, context=500)
    assert TRUE.marginal_ms(tokens, tokens * (500 + tokens)) == pytest.approx(100)


@pytest.mark.parametrize(
    ("fixed_ms", "token_ms", "budget"), [(4, 0.25, 768), (100, 7, 256), (3, 0.002, 16_384)]
)
def test_the_default_budget_follows_the_cost(fixed_ms, token_ms, budget):
    assert default_budget(CostModel(fixed_ms, token_ms, 1e-6)) == budget


STEPS = [(1, 1, 1), (16, 16, 16), (16, 64_000, 64_000), (64, 32_000, 32_000), (528, 270_000, 8000)]


def test_a_streams_context_has_its_own_price():
    true, pick = CostModel(7, 0.02, 1e-6, 4e-5), random.Random(0).choice
    shapes = [*STEPS, (2048, 2048**2, 0), (16, 64_000, 0), (4096, 65_536, 0)]
    fitted = CostModel.fit([(t, a, true.predict_ms(t, a, c), c) for t, a, c in shapes])
    assert astuple(fitted) == pytest.approx(astuple(true))
    learned = replace(true, context_ms=2e-5)
    for tokens, attention, context in (pick(shapes) for _ in range(4000)):
        learned.learn(tokens, attention, true.predict_ms(tokens, attention, context), context)
    assert astuple(learned) == pytest.approx(astuple(true), rel=0.15)


def test_a_step_is_planned_and_charged_with_that_price():
    scheduler, cost = Scheduler(), CostModel(1, 0.02, 1e-6, 1e-3)
    scheduler.add_model(ModelPlan("m", cost, 4096, divisible=True))
    stream, prompt = (Job(n, Tenant("t"), Tier("any"), "m", 1000, n) for n in (999, 0))
    scheduler.submit([stream, prompt], 0)
    batch = scheduler.next_batch(0)
    assert (batch.stream_context, batch.predicted_ms) == (1000, pytest.approx(1 + 1.02 + 21))
    charges_ms = scheduler.charges_ms(batch, batch.predicted_ms)
    assert charges_ms[0] / charges_ms[1] == pytest.approx(1.02 / 21)
