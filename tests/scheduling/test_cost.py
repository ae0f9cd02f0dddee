import random

import pytest

from headway.scheduling import CostModel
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
