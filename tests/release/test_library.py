"""The names in `headway.__all__`, and the contract of a custom runner."""

import asyncio
import dataclasses
import inspect

import numpy as np
import pytest

import headway
from tests.release.runners import Labelling

WHO = {"model": None, "tenant": None, "tier": None}
SAMPLING = {"max_tokens": None, "temperature": 1, "top_p": 1, "seed": None, "stop": ()}
# What each needs, in order, and its keywords with their defaults.
CALLS = {
    "embed": (["texts"], {"dimensions": None, "normalize": None, "prompt_name": None}),
    "rerank": (["query", "texts"], {"top_n": None, "raw_scores": False}),
    "classify": (["texts"], {"raw_scores": False}),
    "generate": (["prompt"], SAMPLING | {"json_schema": None, "chat": True}),
    "speak": (["text"], {"voice": None, "format": "wav", "speed": 1}),
}


def test_names():
    for name in ("Completion", "Engine", "Error", "Ranked", "__version__"):
        assert name in headway.__all__
        assert getattr(headway, name)


@pytest.mark.parametrize("prefix", ["", "a"])
@pytest.mark.parametrize("name", CALLS)
def test_signatures(name, prefix):
    method, (needed, keywords) = getattr(headway.Engine, prefix + name), CALLS[name]
    signature, given = inspect.signature(method), {name: name for name in needed}
    for bound in (signature.bind("self", *needed), signature.bind("self", **given)):
        bound.apply_defaults()
        assert bound.arguments.items() >= (given | keywords | WHO).items()
    signature.bind("self", *needed, **keywords, **WHO)
    assert inspect.iscoroutinefunction(method) == bool(prefix)


def test_an_engine_takes_any_number_of_sources():
    signature = inspect.signature(headway.Engine)
    assert signature.bind("a", "b", config={}).args == ("a", "b")
    assert signature.bind().args == ()
    assert signature.parameters["config"].default is None


def test_results():
    fields = {"text": "a", "finish_reason": "stop", "prompt_tokens": 1, "completion_tokens": 2}
    assert headway.Completion(*fields.values()).reasoning == ""
    for kind, given in (
        (headway.Completion, fields | {"reasoning": "b"}),
        (headway.Ranked, {"index": 1, "score": 0.5}),
    ):
        made = kind(*given.values())
        assert {made} == {kind(**given)}
        assert list(dataclasses.asdict(made).items())[: len(given)] == list(given.items())
        assert kind.__match_args__[: len(given)] == tuple(given)


def test_error():
    for error in (headway.Error("a", "b", 1), headway.Error("a", code="b", retry_after_s=1)):
        assert (str(error), error.code, error.retry_after_s) == ("a", "b", 1)
    assert isinstance(plain := headway.Error(message="a"), Exception)
    assert (plain.code, plain.retry_after_s) == ("", None)


@pytest.fixture(scope="module")
def notes(tmp_path_factory):
    return tmp_path_factory.mktemp("notes")


@pytest.fixture(scope="module")
def engine(notes, tiny):
    own = {"plain": "Plain", "rank": "Ranking", "label": "Labelling", "noting": "Noting"}
    models = {name: {"runner": f"tests.release.runners:{kind}"} for name, kind in own.items()}
    models["label"]["source"] = "as written"
    models["noting"]["source"] = str(notes)
    models["strict"] = {"source": str(tiny), "truncate": False}
    tenants = {"calls": {"requests_per_minute": 1}, "tokens": {"tokens_per_minute": 10}}
    config = {"models": models, "tenants": tenants, "workers": {"main": {"device": "cpu"}}}
    config["tiers"] = {"hasty": {"timeout_ms": 50, "weight": 1}}
    with headway.Engine(config=config) as engine:
        yield engine


def test_custom_runners(engine):
    vectors = engine.embed(["a b", "eel"], model="plain")
    assert (vectors.dtype, vectors.tolist()) == (np.float32, [[3, 1, 0], [3, 0, 2]])
    assert asyncio.run(engine.aembed("eel", model="plain")).tolist() == [3, 0, 2]
    ranks = engine.rerank("a b", ["a", "b a"], raw_scores=True)
    assert ranks == [headway.Ranked(1, 2), headway.Ranked(0, 1)]
    labels = engine.classify(["abc", ("a", "b")], model="label", raw_scores=True)
    assert labels == [{"length": 3, "pair": 0}, {"length": 2, "pair": 1}]
    assert Labelling.made == [("as written", "cpu")]


@pytest.mark.parametrize(
    ("code", "text", "options"),
    [
        ("invalid", "a", {"tier": "absent"}),
        ("empty", "", {}),
        ("unknown_model", "a", {"model": "absent"}),
        ("wrong_model", "a", {"model": "rank"}),
        ("past_context", "a " * 100, {"model": "strict"}),
        ("model_failed", "fail", {"model": "noting"}),
        ("request_rate", "a", {"tenant": "calls"}),
        ("token_rate", "a" * 32, {"tenant": "tokens"}),
    ],
    ids=lambda value: value[:16] if isinstance(value, str) else "",
)
def test_codes(engine, code, text, options):
    with pytest.raises(headway.Error) as raised:
        [engine.embed(text, **{"model": "plain"} | options) for _ in range(5)]
    assert raised.value.code == code
    assert bool(raised.value.retry_after_s) or not code.endswith("_rate")


def test_the_code_of_a_timeout(engine, notes):
    try:
        with pytest.raises(headway.Error) as raised:
            asyncio.run(asyncio.wait_for(engine.aembed("hold", model="noting", tier="hasty"), 30))
    finally:
        (notes / "go").touch()
    assert raised.value.code == "timeout"


def test_starting_and_closing(tmp_path):
    async def use():
        async with headway.Engine(config=file) as engine:
            await engine.aembed("a")
        return engine

    (file := tmp_path / "headway.toml").write_text("no_such_key = 1")
    with pytest.raises(headway.Error) as raised:
        headway.Engine(config=str(file))
    assert raised.value.code == "setup"
    file.write_text('models.plain.runner = "tests.release.runners:Plain"')
    engine = asyncio.run(use())
    engine.close()
    with pytest.raises(headway.Error) as raised:
        engine.embed("a")
    assert raised.value.code == "closed"
