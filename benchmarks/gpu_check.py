"""`make gpu-check`: runs the GPU tests and benchmarks, and prints a report to paste in a bug."""

import os
import platform
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path
from typing import NamedTuple

import torch

PACKAGES = ("headway", "torch", "triton", "transformers", "onnxruntime", "onnxruntime-gpu")
LAST_LINES = 150  # of each part's output


class Part(NamedTuple):
    title: str
    arguments: list[str]  # of Python
    needs_gib: int  # of the card's memory


PARTS = [
    Part("Tests", ["-m", "pytest", "-m", "gpu", "-q", "-rfEs", "--tb=line", "--color=no"], 0),
    Part("Kernels", ["-m", "benchmarks.gpu_kernels"], 0),
    Part("Server", ["-m", "benchmarks.gpu"], 60),
]


def output_of(*command):
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


def machine(card):
    driver = output_of("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")
    versions = {each.name.lower(): each.version for each in distributions()}
    return [
        f"{card.name}, sm_{card.major}{card.minor}, {card.total_memory / 2**30:.0f} GiB",
        f"driver {driver.splitlines()[0]}, CUDA {torch.version.cuda}",
        f"{platform.platform()}, {os.cpu_count()} cores, Python {platform.python_version()}",
        ", ".join(f"{name} {versions[name]}" for name in PACKAGES if name in versions),
        f"commit {output_of('git', 'describe', '--always', '--dirty')}",
    ]


def run(part):
    """Shows progress on stderr, so that stdout holds only the report."""
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command, lines = [sys.executable, "-u", *part.arguments], []
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, env=env, text=True, errors="replace", **pipes) as process:
        for line in process.stdout:
            sys.stderr.write(line)
            lines.append(line)
    output = "".join(lines[-LAST_LINES:]).strip()
    if Path.home().name:  # it holds the user's name
        output = output.replace(str(Path.home()), "~")
    return process.returncode, output


def main():
    if not torch.cuda.is_available():
        reason = "sees no card: check nvidia-smi" if torch.version.cuda else "is not a CUDA build"
        print(f"No CUDA device, so nothing was checked: torch {torch.__version__} {reason}.")
        return 1
    card, has_failed = torch.cuda.get_device_properties(), False
    report = ["## Headway GPU check", "\n".join(f"- {line}" for line in machine(card))]
    if card.major < 8:
        report.append("The Triton kernels need sm_80, so the tests that expect them will fail.")
    for part in PARTS:
        if card.total_memory < part.needs_gib * 2**30:
            report.append(f"### {part.title}: NOT RUN, since it needs {part.needs_gib} GiB")
            continue
        code, output = run(part)
        has_failed |= code != 0
        verdict = f"FAILED (exit status {code})" if code else "passed"
        report += [f"### {part.title}: {verdict}", f"```\n{output}\n```"]
    print("", *report, sep="\n\n")
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
