"""Random checkpoints with the widths of real models, on a GPU, against transformers in float32."""

import json
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import httpx
import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer, SparseEncoder

from benchmarks.gpu_models import WORDS, save_decoder, save_embedder, save_encoder, served
from headway.kernels import selection
from headway.models.decoder.batched_sampler import launch_sampling
from headway.models.decoder.sampler import Sampler
from headway.models.graphs import CudaGraphs
from headway.models.runner import BatchItem, finish
from headway.protocol.generation import SamplingParams
from headway.protocol.inputs import Input, pack_ids
from tests.in_process import InProcessDecoder, InProcessEncoder, needs_a_gpu

pytestmark = needs_a_gpu

TEXTS = [" ".join(WORDS[n : 2 * n]) for n in (1, 7, 7, 30, 62, 63, 200, 450)]
# Their weights are large enough that attention is far from uniform.
ENCODER = {"num_hidden_layers": 2, "initializer_range": 0.04}
DECODER = {"num_hidden_layers": 2, "vocab_size": 32_000}
SMALL = DECODER | {"hidden_size": 896, "intermediate_size": 4864, "initializer_range": 0.04}
IDS = np.random.default_rng(0).integers(0, 32_000, 1500).tolist()
FLOAT32 = {"model_kwargs": {"dtype": torch.float32}}


def error(ours, theirs):
    """The error of the worst row, relative to its norm."""
    ours, theirs = np.asarray(ours, np.float32), np.asarray(theirs, np.float32)
    assert ours.shape == theirs.shape
    return (np.linalg.norm(ours - theirs, axis=-1) / np.linalg.norm(theirs, axis=-1)).max()


def logits_of(model, ids):
    return model(torch.tensor([ids], device="cuda")).logits[0].float().cpu().numpy()


def assert_greedy(reference, prompt, answer):
    """Each token is the reference's best, or is within 16-bit rounding error of it."""
    logits = logits_of(reference, prompt + answer)[len(prompt) - 1 : -1]
    assert (logits.max(1) - logits[range(len(answer)), answer]).max() < 0.25 * logits.std()


@pytest.fixture(autouse=True)
def _nothing_falls_back(caplog):
    yield
    assert not [each for each in caplog.get_records("call") if "slower" in each.getMessage()]


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return save_embedder(tmp_path_factory.mktemp("embedder"), **ENCODER)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return folder, save_decoder(folder, **DECODER).float()


@pytest.mark.parametrize(
    ("path", "settings", "options"),
    [
        ("CudaBert", {"num_hidden_layers": 24, "initializer_range": 0.02}, {}),
        ("CudaBert", {"pooling": "mean", "hidden_size": 384, "num_attention_heads": 12}, {}),
        ("CudaBert", {"kind": "roberta", "pooling": "max"}, {"dtype": "bfloat16"}),
        ("CudaBert", {"kind": "mpnet", "pooling": "weightedmean", "pad_token_id": 1}, {}),
        ("CudaBert", {"kind": "distilbert", "pooling": "lasttoken"}, {}),
        ("Bert", {"pooling": "mean"}, {"dtype": "float32"}),
        ("PackedEncoder", {"kind": "modernbert", "pooling": "mean"}, {}),
        ("PackedEncoder", {"kind": "qwen3", "num_key_value_heads": 8, "pooling": "lasttoken"}, {}),
        ("TransformersEncoder", {}, {"runner": "transformers"}),
    ],
    ids=["bge", "minilm", "roberta", "mpnet", "distilbert", "float32", "modern", "qwen", "forced"],
)
def test_embedders(tmp_path, path, settings, options):
    folder = save_embedder(tmp_path, **ENCODER | settings)
    expected = SentenceTransformer(str(folder), **FLOAT32).encode(TEXTS)
    model = InProcessEncoder(folder, device="cuda", **options)
    assert type(model.runner._transformer).__name__ == path
    tolerance = 0.03 if options.get("dtype") == "bfloat16" else 0.005
    assert error(model.embed(TEXTS * 6), np.tile(expected, (6, 1))) < tolerance  # past any graph
    assert error(model.embed(TEXTS), expected) < tolerance
    assert error([model.embed([text])[0] for text in TEXTS], expected) < tolerance


@pytest.mark.parametrize("kind", ["bert", "electra"])
def test_rerankers(tmp_path, kind):
    head = transformers.AutoModelForSequenceClassification
    folder = save_encoder(tmp_path, kind, head, num_labels=1, **ENCODER)
    pairs = [(TEXTS[1], text) for text in TEXTS]
    reference = CrossEncoder(str(folder), activation_fn=torch.nn.Identity(), **FLOAT32)
    scores = np.ravel(InProcessEncoder(folder, device="cuda").run(pairs))
    np.testing.assert_allclose(scores, reference.predict(pairs), atol=0.01)


def test_splade(tmp_path):
    folder = save_encoder(tmp_path, head=transformers.AutoModelForMaskedLM, **ENCODER)
    expected = SparseEncoder(str(folder), **FLOAT32).encode(TEXTS, convert_to_sparse_tensor=False)
    weights = np.zeros(expected.shape)
    outputs = InProcessEncoder(folder, device="cuda", pooling="splade").run(TEXTS)
    for row, (terms, values) in zip(weights, outputs, strict=True):
        row[terms.astype(int)] = values
    assert error(weights, expected.cpu()) < 0.005


@pytest.mark.parametrize("copies", [1, 6], ids=["graph", "launched"])
def test_a_paused_batch_is_not_disturbed(embedder, copies):
    model = InProcessEncoder(embedder, device="cuda")
    runner, inputs = model.runner, model.inputs(TEXTS * copies)
    expected, steps = finish(runner.encode(inputs)), runner.encode(inputs)
    next(steps)
    assert error(finish(runner.encode(inputs[:2])), expected[:2]) < 0.005
    np.testing.assert_array_equal(finish(steps), expected)


def test_a_graph_that_gives_other_results_is_not_used(caplog):
    def forward(ids):
        yield
        return ids[:, None] + next(calls)  # a graph keeps the number that it was recorded with

    calls, graphs = count(), CudaGraphs(forward, torch.device("cuda"))
    graphs.record([[(4,)]], [np.array([1])])
    assert "CUDA graphs give wrong results" in caplog.text
    assert finish(graphs.run(np.array([1]))).item() == next(calls)
    caplog.clear()


def test_a_token_with_no_embedding_does_not_fault_the_device(embedder):
    model = InProcessEncoder(embedder, device="cuda")
    with pytest.raises(IndexError):
        finish(model.runner.encode([Input(1, pack_ids([10**6]))]))
    assert np.isfinite(model.embed(TEXTS)).all()


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        (DECODER, {}),
        (DECODER, {"quantization": "int8"}),
        (DECODER, {"dtype": "float32"}),
        (DECODER | {"kind": "mistral", "sliding_window": 100, "dtype": torch.float16}, {}),
        (SMALL | {"kind": "qwen2", "num_attention_heads": 14, "num_key_value_heads": 2}, {}),
        (SMALL | {"kind": "qwen3", "num_attention_heads": 16, "head_dim": 128}, {}),
    ],
    ids=["llama", "int8", "float32", "mistral", "qwen2", "qwen3"],
)
def test_decoders(tmp_path, settings, options):
    reference = save_decoder(tmp_path, **settings)
    blurred, expected = logits_of(reference, IDS), logits_of(reference.float(), IDS)
    tolerance = (3 if "quantization" in options else 1.5) * error(blurred, expected)
    model = InProcessDecoder(tmp_path, device="cuda", **options)
    assert (model.runner.backend.name == "Triton") == ("dtype" not in options)
    assert error(model.logits(IDS), expected) < tolerance
    table = tuple(range(255, 155, -1))
    for start, end in [(0, 1000), (1000, 1490), (1490, 1493), (1493, 1494)]:
        item = BatchItem(None, start, end - start, table)
        logits = finish(model.runner.model.logits(IDS[start:end], [item], [end - start - 1]))
        assert error(logits.float().cpu(), expected[end - 1 : end]) < tolerance


@pytest.mark.parametrize("kernels", ["Triton", "plain torch"])
def test_batched_chunked_preempted_and_cached(llama, monkeypatch, kernels):
    folder, reference = llama
    monkeypatch.setattr(selection, "triton_suits", lambda *_: kernels == "Triton")
    model = InProcessDecoder(folder, device="cuda")
    assert model.runner.backend.name == kernels
    prompts = [IDS[n : 2 * n] for n in (1, 15, 16, 40, 200, 700)]
    for budget, blocks in [(2048, 256), (37, 256), (512, 50)]:
        model.restart(budget, blocks)
        for _ in range(2):
            for prompt, answer in zip(prompts, model.generate(prompts, 20), strict=True):
                assert_greedy(reference, prompt, [token.id for token in answer])


@pytest.mark.parametrize("prompt", [3, 600], ids=["graph", "launched"])
def test_steps_are_launched_without_waiting_for_the_device(llama, prompt):
    def launch():
        params = SamplingParams(seed=1, top_p=0.9, repetition_penalty=1.1, logprobs=2)
        sampler, ids, start = Sampler(params, IDS[:3], 0), IDS[:prompt], 0
        for _ in range(4):
            item = BatchItem(None, start, len(ids), tuple(range(40)))
            logits = finish(runner.model.logits(ids, [item], [len(ids) - 1]))
            start += len(ids)
            ids, read = launch_sampling([sampler], logits, runner.backend.cutoff_weights)
            yield read

    runner = InProcessDecoder(llama[0], device="cuda").runner
    expected = []
    for read in launch():
        torch.cuda.synchronize()
        expected.append(read())
    torch.cuda._sleep(10**9)  # so that all four steps are in flight at once
    torch.cuda.set_sync_debug_mode("error")
    try:
        reads = list(launch())
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert [read() for read in reads] == expected


def test_a_server(tmp_path, embedder, llama):
    def post(path, **body):
        return httpx.post(f"{url}/v1/{path}", json=body, timeout=60).raise_for_status().json()

    def complete(**body):
        [choice] = post("completions", model="llama", prompt=IDS[:50], **body)["choices"]
        return choice

    def embed(_):
        return [row["embedding"] for row in post("embeddings", model="bge", input=TEXTS)["data"]]

    config = f'[models.bge]\nsource = "{embedder}"\n[models.llama]\nsource = "{llama[0]}"'
    expected = SentenceTransformer(str(embedder), **FLOAT32).encode(TEXTS)
    with served(tmp_path, config) as url, ThreadPoolExecutor(8) as pool:
        vectors = pool.map(embed, range(50))
        greedy = complete(temperature=0, logprobs=2, max_tokens=30)["logprobs"]
        assert max(error(each, expected) for each in vectors) < 0.005
        best = torch.tensor(logits_of(llama[1], IDS[:50])[-1]).log_softmax(0).max()
        assert greedy["token_logprobs"][0] == pytest.approx(float(best), abs=0.2)
        first, again, other = (complete(seed=seed, top_p=0.9)["text"] for seed in (1, 1, 2))
        assert first == again != other
        schema = {"name": "pet", "schema": {"enum": ["cat", "dog"]}}
        reply = post(
            "chat/completions",
            model="llama",
            messages=[{"role": "user", "content": "Name a pet."}],
            response_format={"type": "json_schema", "json_schema": schema},
        )
        assert json.loads(reply["choices"][0]["message"]["content"]) in ("cat", "dog")
    log = (tmp_path / "log").read_text()
    assert "(cuda; bfloat16)" in log
    assert "slower" not in log
