"""Samples one process with py-spy during an extra round, which is not counted."""

import signal
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

SAMPLES_PER_S, SHOWN = 500, 45


def profiled(server, role, load):
    """Prints the functions that took most time. The file of stacks suits any flame graph tool."""
    file = Path(tempfile.mkdtemp(), f"{role}.stacks")
    command = [Path(sys.executable).with_name("py-spy"), "record", "--format", "raw", "--function"]
    command += ["--rate", str(SAMPLES_PER_S), "--output", file, "--nonblocking"]
    command += ["--pid", str(server.processes(role)[0].pid)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as sampler:
        try:
            load()
        finally:
            sampler.send_signal(signal.SIGINT)
    own, within = Counter(), Counter()
    for line in file.read_text().splitlines():
        stack, _, count = line.rpartition(" ")
        own[stack.rpartition(";")[2]] += int(count)
        within.update(dict.fromkeys(stack.split(";"), int(count)))
    print(f"\n  {own.total():,} samples of the {role}, in {file}")
    for title, counts in (("In the function itself", own), ("With its callees", within)):
        print(f"\n  {title}")
        for name, count in counts.most_common(SHOWN):
            print(f"  {count / own.total():6.1%}  {name}")
