"""The simulator against a real server on the same trace, and its advice, served for real."""

import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

import httpx

from benchmarks import servers, workload
from benchmarks.load import spread

CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"
LOADS, ROUNDS = (0.3, 0.6, 0.85), 3
SECONDS = {workload.MODEL: 20, CHAT: 40}
SAMPLE = Path(__file__).parent.parent / "examples/trace.csv"
SAMPLE_SPEED, SAMPLE_S = 2, 120


def headway(*arguments):
    command = [sys.executable, "-m", "headway", *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)


def write_trace(path, model, per_second, seconds, seed):
    """Embeddings are the mixed workload; chats have 50 to 200 tokens in, and 16 to 64 out."""
    rng, at_s, rows = random.Random(seed), 0, ["time_s,input_tokens,output_tokens"]
    for length in workload.mixed_lengths(100_000, seed):
        if (at_s := at_s + rng.expovariate(per_second)) > seconds:
            break
        sizes = (rng.randint(50, 200), rng.randint(16, 64)) if model == CHAT else (length, 0)
        rows.append(f"{at_s:.4f},{sizes[0]},{sizes[1]}")
    path.write_text("\n".join(rows))


def figures(summary):
    found = {"throughput": summary["tokens_per_second"]}
    for name in ("first_output_ms", "total_ms") if summary["gap_ms"] else ("total_ms",):
        found |= {f"{name} {part}": summary[name][part] for part in ("p50", "p95")}
    return found


def fidelity(model, folder):
    """Load is a fraction of 32 clients' throughput, measured each round since machines drift."""
    trace, measured, exported = (folder / name for name in ("trace.csv", "a.json", "b.json"))
    errors = {}
    for seed in range(ROUNDS):
        write_trace(trace, model, 10, 100, seed)
        headway("simulate", trace, "--model", model, "--save-profile", measured)
        with servers.headway(model, "--prefix-cache", "off") as server, server.awake() as url:
            bench = ("bench", "--url", url, "--model", model, "--trace", trace)
            most = headway(*bench, "--concurrency", 32, "--duration", 10)["requests_per_second"]
            for load in LOADS:
                write_trace(trace, model, load * most, SECONDS[model], seed)
                real = figures(headway(*bench))
                exported.write_bytes(httpx.get(f"{url}/admin/profile").content)
                for source, file in {"--model": measured, "exported": exported}.items():
                    ours = figures(
                        headway("simulate", trace, "--profile", file)["policies"]["Headway"]
                    )
                    for name, value in real.items():
                        error = 100 * (ours[name] / value - 1)
                        errors.setdefault((source, load), {}).setdefault(name, []).append(error)
                    pairs = (f"{ours[name]:,.1f} / {value:,.1f}" for name, value in real.items())
                    print(
                        f"  {source} at {load:.0%}, simulated / real:", *pairs, flush=True, sep="  "
                    )
    print(f"\n{model}: the simulator's error, %")
    for (source, load), by_name in sorted(errors.items()):
        listed = "; ".join(f"{name} {spread(each, '+.0f')}" for name, each in by_name.items())
        print(f"  {source}, {load:.0%} load: {listed}", flush=True)


def advised(folder):
    """The sample trace, sped up until it keeps one worker busy."""
    head, *rows = SAMPLE.read_text().splitlines()
    timed = [(float(row.partition(",")[0]) / SAMPLE_SPEED, row.partition(",")[2]) for row in rows]
    trace, config = folder / "trace.csv", folder / "advised.toml"
    trace.write_text("\n".join([head, *(f"{at},{rest}" for at, rest in timed if at < SAMPLE_S)]))
    models = ("--model", workload.MODEL, "--model", CHAT)
    advice = headway("advise", trace, *models, "--write-config", config)
    assert advice["setting"]["workers"] == 1, advice["findings"]
    with servers.headway(config=config.read_text()) as server, server.awake() as url:
        real = headway("bench", "--url", url, *models, "--trace", trace, "--config", config)
    print("\nThe advised configuration, ms")
    for name, each in advice["workloads"].items():
        served = real["workloads"][name]
        p95 = served["first_output_ms" if each["streaming"] else "total_ms"]["p95"]
        gaps = f", gaps {served['gap_ms']['p95']:.0f}" if each["streaming"] else ""
        print(
            f"  {name:<18}target {each['target_ms']:,.0f}; p95 foreseen {each['p95_ms']:,.0f}, "
            f"served {p95:,.0f}{gaps}; {served['answered']} of {served['requests']} answered"
        )


def main():
    with tempfile.TemporaryDirectory() as folder:
        for model in SECONDS:
            fidelity(model, Path(folder))
        advised(Path(folder))


if __name__ == "__main__":
    main()
