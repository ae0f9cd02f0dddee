"""What a bulk tenant sends in `neighbors`: known worst cases, and requests at each stated limit."""

import random
from typing import NamedTuple

from benchmarks.workload import prose

EMBED, SPEAK = "/v1/embeddings", "/v1/audio/speech"
CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
BODY_BYTES = 16 * 2**20 - 2**17  # leaves room for the rest of a body
FILLERS = ["1,", "a", " ", "你好。", "🙂", '"\\\n', "a.", "[*_", "<|im_end|>", "$5.50 on 3/4, "]


class Load(NamedTuple):
    path: str
    body: dict
    copies: int = 1  # sent at once, each on a new connection
    is_past_limit: bool = False


def said(content):
    return [{"role": "user", "content": content}]


def chat(**fields):
    return {"messages": said("Hello"), "max_tokens": 4} | fields


def schema(properties):
    shape = {"type": "object", "properties": properties}
    return {"type": "json_schema", "json_schema": {"name": "shape", "schema": shape}}


def one_of(values):
    return schema({"a": {"enum": values}})


def biased(count):
    return dict.fromkeys(map(str, range(count)), 1)


def strings(count, **more):
    return {f"field_{n}": {"type": "string", **more} for n in range(count)}


def tools(count, properties):
    function = {"parameters": {"type": "object", "properties": properties}}
    return [{"type": "function", "function": function | {"name": f"f{n}"}} for n in range(count)]


def known():
    """Each of these once stalled every other tenant. `neighbors` adds batch jobs and listings."""
    results = [{"role": "tool", "tool_call_id": "1", "content": prose()[:3800]}] * 4000
    described = tools(500, strings(30, description="word " * 200))
    many = {"n": 128, "max_tokens": 1}
    return {
        "5,000 optional strings": Load(CHAT, chat(response_format=schema(strings(5000)))),
        "4 million lists": Load(EMBED, {"input": [[5]] * 4_000_000}, is_past_limit=True),
        "3 chats with 16 MB of tools": Load(CHAT, chat(tools=described), 3),
        "/tokenize of 200,000 tokens": Load(
            "/tokenize", {"model": "embed", "inputs": "1," * 10**5}
        ),
        "200 speech requests": Load(SPEAK, {"input": prose()[:2000]}, 200),
        "16 × n = 128 of 40 KB": Load(COMPLETE, {"prompt": " information" * 3400, **many}, 16),
        "echo of 8,000 ids, n = 128": Load(
            COMPLETE, {"prompt": [500] * 8000, "echo": True, **many}
        ),
        "4,000 tool messages": Load(CHAT, chat(messages=said("Hello") + results)),
        "1,000 new connections": Load(EMBED, {"input": "Hello"}, 1000),
    }


def at_limits(seed):
    """For each limit, a request that reaches it and one that is past it. The seed picks texts."""
    rng = random.Random(seed)

    def text(chars):
        filler = rng.choice([prose()[:5000], *FILLERS])
        return "b" + (filler * (chars // len(filler) + 1))[: chars - 1]

    def words(count):
        return [f"word {rng.randrange(10**6)}" for _ in range(count)]

    def ids(count):
        return rng.choices(range(1000, 30_000), k=count)

    def documents(fields):
        names = words(fields)
        ranked = {"documents": [dict.fromkeys(names, "a")] * 1000, "rank_fields": names}
        return {"query": "q", "return_documents": True} | ranked

    def turns(count):
        return [{"role": ("user", "assistant")[n % 2], "content": "a"} for n in range(count)]

    def compared(count):
        return {"source_sentence": "a", "sentences": words(count - 1)}

    embed, many = {"model": "embed"}, {"prompt": "Once", "n": 128, "max_tokens": 8}
    long_stops = [f"{'a' * n}b".ljust(1024, "a") for n in range(99)]
    limits = {
        "body": (EMBED, BODY_BYTES, lambda n: {"input": [(prose() * 4)[: n // 2300]] * 2048}),
        "inputs": (EMBED, 2048, lambda n: {"input": words(n)}),
        "a text": (EMBED, 10**6, lambda n: {"input": text(n), "truncate": False}),
        "ids in a body": ("/embed", BODY_BYTES, lambda n: {"inputs": [ids(n // 12_000)] * 2048}),
        "ids in a list": ("/embed", 10**6, lambda n: {"inputs": ids(n)}),
        "keys": (EMBED, 2**18, lambda n: {"input": "a"} | biased(n - 1)),
        "token states": ("/embed_all", 2**15, lambda n: {"inputs": ["a " * 126] * -(-n // 128)}),
        "/tokenize": ("/tokenize", 10**6, lambda n: embed | {"inputs": text(n)}),
        "/decode": ("/decode", 10**6, lambda n: embed | {"ids": ids(n)}),
        "/similarity": ("/similarity", 2048, lambda n: {"inputs": compared(n)}),
        "/predict": ("/predict", 2048, lambda n: {"inputs": [[each] for each in words(n)]}),
        "/rerank": ("/rerank", 2048, lambda n: {"query": text(10**5), "texts": [text(600)] * n}),
        "rank_fields": ("/v2/rerank", 64, documents),
        "messages": (CHAT, 4096, lambda n: chat(messages=turns(n))),
        "a message": (CHAT, BODY_BYTES, lambda n: chat(messages=said(text(n // 4)))),
        "tools": (CHAT, 512, lambda n: chat(tools=tools(n, {}), tool_choice="required")),
        "values": (CHAT, 2**18, lambda n: chat(tools=tools(1, strings((n - 20) // 2)))),
        "a schema": (CHAT, 10**6, lambda n: chat(response_format=one_of(words(n // 16)))),
        "prompts": (COMPLETE, 128, lambda n: {"prompt": [text(2000) for _ in range(n)]}),
        "stops": (COMPLETE, 64, lambda n: many | {"stop": long_stops[:n]}),
        "logit_bias": (COMPLETE, 1024, lambda n: many | {"logit_bias": biased(n)}),
        "logprobs": (COMPLETE, 20, lambda n: many | {"logprobs": n, "stream": True}),
        "speech": (SPEAK, 10**6, lambda n: {"input": text(n)}),
    }
    loads = {}
    for name, (path, limit, body) in limits.items():
        loads[f"{name}, at {limit:,}"] = Load(path, body(limit))
        if name != "a text":  # the rest of a text is ignored
            loads[f"{name}, past it"] = Load(path, body(limit + limit // 4 + 1), is_past_limit=True)
    return loads
