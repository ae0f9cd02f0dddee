"""The sampler against transformers' logits processors."""

import numpy as np
import pytest
import torch
import transformers

from headway.runners.decoder.sampling import Sampler
from headway.runners.generation import Sampling

LOGITS = np.random.default_rng(0).normal(0, 3, 700).astype(np.float32)
PROMPT = np.argsort(-LOGITS)[:3].tolist()


def sampler(index=0, **settings):
    return Sampler(Sampling(**settings), PROMPT, index, None)


@pytest.mark.parametrize(
    ("settings", "processors"),
    [
        ({}, []),
        ({"temperature": 0.5}, [transformers.TemperatureLogitsWarper(0.5)]),
        ({"top_k": 4}, [transformers.TopKLogitsWarper(4)]),
        ({"top_p": 0.6}, [transformers.TopPLogitsWarper(0.6)]),
        ({"top_p": 0}, [transformers.TopKLogitsWarper(1)]),
        ({"min_p": 0.2}, [transformers.MinPLogitsWarper(0.2)]),
        ({"repetition_penalty": 1.3}, [transformers.RepetitionPenaltyLogitsProcessor(1.3)]),
        (
            {"temperature": 2, "top_k": 20, "top_p": 0.7},
            [
                transformers.TemperatureLogitsWarper(2.0),
                transformers.TopKLogitsWarper(20),
                transformers.TopPLogitsWarper(0.7),
            ],
        ),
    ],
)
def test_draws_follow_the_distribution(settings, processors):
    scores = transformers.LogitsProcessorList(processors)(
        torch.tensor([PROMPT]), torch.tensor(LOGITS[None])
    )
    expected = scores[0].softmax(0).numpy()
    draws = [sampler(seed=seed, **settings).choose(LOGITS.copy()) for seed in range(4000)]
    seen = np.bincount(draws, minlength=len(LOGITS)) / len(draws)
    assert expected[seen > 0].all()
    assert seen[expected > 0.005].all()
    np.testing.assert_allclose(seen, expected, atol=0.025)


def test_penalties_count_the_answer_and_not_the_prompt():
    def run(**settings):
        chooser = Sampler(Sampling(temperature=0, **settings), [0, 0], 0, None)
        return [chooser.choose(np.float32([3, 1.8, 0])) for _ in range(5)]

    assert run() == [0, 0, 0, 0, 0]
    assert run(presence_penalty=1.5) == [0, 1, 0, 0, 0]
    assert run(frequency_penalty=1) == [0, 0, 1, 0, 1]
    assert run(logit_bias={2: 4}) == [2, 2, 2, 2, 2]


def test_each_answer_has_its_own_random_stream():
    def run(chooser):
        return [chooser.choose(LOGITS.copy()) for _ in range(30)]

    assert run(sampler(seed=1)) == run(sampler(seed=1))
    assert run(sampler(seed=1)) != run(sampler(1, seed=1))
    assert run(sampler()) != run(sampler())


def test_nan_is_an_error():
    with pytest.raises(ValueError, match="NaN"):
        sampler().choose(np.float32([1, np.nan, 2]))
