"""The example's traffic, on Headway and on Infinity, llama-server and Piper sharing the machine.

`--alone` leaves out the peers.
"""

import argparse
import tomllib
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path

import uvloop

from benchmarks import llama_cpp, servers
from examples.everything.traffic import Tally, Traffic, client
from headway.checkpoints.voice import read_voice

CONFIG = (Path(__file__).parent.parent / "examples/everything/headway.toml").read_text()
SOURCES = {name: model["source"] for name, model in tomllib.loads(CONFIG)["models"].items()}
ROUNDS, SECONDS = 3, 60


class ToPeers(Traffic):
    """Sends the traffic to the peers. `url` maps each model to its server."""

    sample_rate = 22_050

    def post(self, tenant, path, body):
        url = self.url[body["model"]]
        if body["model"] == "voice":
            path, body = "/synthesize", {"text": body["input"]}
        else:
            body = body | {"model": SOURCES[body["model"]]}
        # llama-server closes a connection after a stream, and does not say that it will.
        headers = {"connection": "close"} if body.get("stream") else {}
        return self.session.post(url + path, json=body, headers=headers, raise_for_status=True)


async def measure(ours, peers, rounds):
    for seed in range(rounds):
        with ours.awake() as url:
            async with client() as session:
                rates, traffic = await Traffic(session, url).rates(), Traffic(session, url, seed)
                print("\nA second:", ", ".join(f"{name} {r:.2f}" for name, r in rates.items()))
                used = await traffic.run_watched(rates, SECONDS)
                print(f"\nHeadway\n{traffic.report()}\n{used}", flush=True)
        if not peers:
            continue
        with ExitStack() as stack:
            urls = {name: stack.enter_context(peer.awake()) for name, peer in peers.items()}
            async with client() as session:
                for ask in 3 * [*ToPeers(session, urls).live.values()]:
                    await ask(Tally())  # warms up the peers, and lets the last round end
                traffic = ToPeers(session, urls, seed)
                await traffic.run(rates, SECONDS)
                print(f"\nThe peers\n{traffic.report()}", flush=True)


@contextmanager
def start_peers():
    with (
        servers.infinity(tuned=True) as embed,
        servers.infinity_of(SOURCES["rerank"]) as rerank,
        llama_cpp.server(SOURCES["chat"], "f16", 4, 512) as chat,
        servers.piper(read_voice(SOURCES["voice"]).file) as voice,
    ):
        yield {"embed": embed, "rerank": rerank, "chat": chat, "voice": voice}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--alone", action="store_true")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    given = parser.parse_args()
    peers = nullcontext({}) if given.alone else start_peers()
    with servers.headway(config=CONFIG) as ours, peers as started:
        uvloop.run(measure(ours, started, given.rounds))


if __name__ == "__main__":
    main()
