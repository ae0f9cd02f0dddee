"""OpenVINO GenAI's continuous batching, in a process and an environment of its own.

Run as a script, it answers each line of prompts with a rate.
"""

import json
import subprocess
import sys
import time
from contextlib import contextmanager

PACKAGES = ["openvino-genai==2026.4.1.0"]


@contextmanager
def started(gguf):
    from benchmarks import servers

    def run(prompts, tokens):
        print(json.dumps([prompts, tokens]), file=process.stdin, flush=True)
        return float(next(line for line in process.stdout if line.startswith("rate "))[5:])

    command = [servers.install("openvino", PACKAGES) / "bin/python", "-P", __file__, gguf]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, env=servers.environment(), **pipes) as process:
        yield run


def main(gguf):
    import numpy as np
    import openvino
    import openvino_genai as genai

    settings = genai.SchedulerConfig()
    settings.cache_size, settings.enable_prefix_caching = 1, False
    settings.max_num_batched_tokens = 8192  # so that the first step takes every prompt
    pipeline = genai.ContinuousBatchingPipeline(gguf, settings, "CPU")

    def seconds(prompts, tokens, skipped_steps):
        config = genai.GenerationConfig(max_new_tokens=tokens, ignore_eos=True)
        inputs = [openvino.Tensor(np.array([ids])) for ids in prompts]
        handles = [pipeline.add_request(n, ids, config) for n, ids in enumerate(inputs)]
        for _ in range(skipped_steps):
            pipeline.step()
        began = time.perf_counter()
        while pipeline.has_non_finished_requests():
            pipeline.step()
        assert all(len(handle.read_all()[0].generated_ids) == tokens for handle in handles)
        return time.perf_counter() - began

    for prompts, tokens in map(json.loads, sys.stdin):
        if tokens == 1:
            rate = sum(map(len, prompts)) / sum(seconds([ids], 1, 0) for ids in prompts)
        else:
            rate = len(prompts) * (tokens - 1) / seconds(prompts, tokens, 1)
        print("rate", rate, flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
