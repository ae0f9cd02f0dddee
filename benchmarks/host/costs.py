"""The processor time of a request and of a streamed token, against a bare route's."""

import uvloop

from benchmarks.host import server
from benchmarks.host.clients import Flood
from benchmarks.host.profile import profiled
from benchmarks.host.scenarios import (
    DECODER,
    ENCODER,
    PATIENT,
    decoding,
    flooded,
    one_text_requests,
)
from benchmarks.load import spread

SHORT_PROMPT = 16  # tokens


def requests(options):
    def measure():
        usage, count = uvloop.run(flooded(ours, flood, options.clients, seconds))
        rates.append(count / usage.seconds)
        batches.append(usage.rows / usage.passes)
        roles = {"All processes": None, "The front": "front", "The worker": "worker"}
        return {name: 1e6 * usage.of(role) / count for name, role in roles.items()}

    flood, seconds, rates, batches = Flood(one_text_requests()), options.seconds or 2, [], []
    with server.headway(ENCODER + PATIENT) as ours, server.bare_route() as bare:
        print(f"\nProcessor time for a request of one short text, from {options.clients} clients")
        _against_bare_route(measure, ours, bare, options)
    print(
        f"  {spread(rates[1:], ',.0f')} requests a second; batches of {spread(batches[1:], '.0f')}"
    )


def tokens(options):
    def measure():
        usage, got = uvloop.run(decoding(ours, streams, SHORT_PROMPT, options.seconds or 1.5))
        rates.append(got / usage.seconds)
        per_token = {
            "The front": usage.of("front") / got,
            "The worker": usage.of("worker") / usage.rows,
        }
        return {name: 1e6 * seconds for name, seconds in per_token.items()}

    with server.headway(DECODER + PATIENT) as ours, server.bare_route() as bare:
        for streams in options.streams or (32, 256):
            print(f"\nProcessor time for a streamed token, with {streams} chat streams")
            rates = []
            _against_bare_route(measure, ours, bare, options)
            print(f"  {spread(rates[1:], ',.0f')} tokens a second")


def _against_bare_route(measure, ours, bare, options):
    """Takes turns with the bare route. Each ratio is within a round."""

    def route():
        usage, count = uvloop.run(flooded(bare, flood, options.clients, options.seconds or 1))
        return 1e6 * usage.of() / count

    flood, rounds = Flood(one_text_requests()), []
    measure()  # to warm up
    for number in range(options.rounds):
        rounds.append((route(), measure()) if number % 2 else (measure(), route())[::-1])
    print(f"  {'The bare route':<18}{spread([us for us, _ in rounds], '.0f')} µs a request")
    for name in rounds[0][1]:
        times = spread([own[name] for _, own in rounds], ".0f")
        ratios = spread([own[name] / us for us, own in rounds], ".2f")
        print(f"  {name:<18}{times + ' µs':<24}ratio {ratios}", flush=True)
    if options.profile:
        profiled(ours, options.profile, measure)
