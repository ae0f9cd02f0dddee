"""Large requests with no configuration, and memory over 100,000 requests."""

import time

from benchmarks import servers, workload
from benchmarks.load import drive, requests_of


def large_requests(server):
    requests = requests_of(1000, workload.mixed(16_000))
    began = time.perf_counter()
    rate = drive(server, lambda client: client.drain(requests, 16))  # raises on any refusal
    seconds = time.perf_counter() - began
    print(f"16 requests of 1,000 texts: all served in {seconds:.0f} s, at {rate:,.0f} tokens/s")
    print(f"  summed PSS afterwards: {server.pss_mb():.0f} MB", flush=True)


def memory(server):
    print(f"summed PSS at start: {server.pss_mb():.0f} MB")
    for step in range(10):
        # Mostly short texts, so that 100,000 requests take minutes.
        texts = workload.mixed(500, step) + workload.between((5, 12), 9_500, step)
        drive(server, lambda client, texts=texts: client.drain(requests_of(1, texts), 32))
        print(f"  after {(step + 1) * 10_000:>7,} requests: {server.pss_mb():.0f} MB", flush=True)


def main():
    for scenario in (large_requests, memory):
        with servers.headway() as server:
            scenario(server)


if __name__ == "__main__":
    main()
