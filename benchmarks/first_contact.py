"""Everything that a new GPU should be asked, in eight minutes, with what is already installed.

`python -m benchmarks.first_contact` leaves one file, which holds each step's status, time and
output. It is rewritten after every step, so a run that is cut short still leaves what it found.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
TAIL = 6000  # characters of a step's output


class Step(NamedTuple):
    name: str
    seconds: float  # its share of the time; what it leaves goes to the next
    words: list[str]


def steps(folder):
    bench = ["benchmarks", "--device", "cuda", "--out", folder, "--rows", "8_000_000", "--only"]
    return [
        Step("The kernels against the CPU's", 40, ["gpuprior", "doctor"]),
        Step("Scoring beside XGBoost and nvForest", 130, [*bench, "forests"]),
        Step("The demo on LocalCUDACluster", 80, ["gpuprior", "demo", f"{folder}/demo", "--cluster", "cuda"]),
        Step("The GPU tests", 160, ["pytest", "-q", "-m", "gpu", "--tb=short", "-p", "no:cacheprovider"]),
        Step("Variants, inputs and calibration", 60, [*bench, "variants", "inputs", "calibration"]),
    ]


def carry_out(step, seconds):
    """Its status and its output. A step that runs out of time is ended with all that it started."""
    command = [sys.executable, "-u", "-m", *step.words]
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, cwd=ROOT, start_new_session=True, **output) as process:
        try:
            text = process.communicate(timeout=seconds)[0]
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            return "out of time", process.communicate()[0]
    return f"failed with {process.returncode}" if process.returncode else "passed", text


def run(steps, results):
    """Whether every step passed."""
    deadline, sections, statuses = time.monotonic(), [], []
    for step in steps:
        began, deadline = time.monotonic(), deadline + step.seconds
        status, output = carry_out(step, deadline - began)
        heading = f"{step.name}: {status}, in {time.monotonic() - began:.0f} s"
        print(heading, flush=True)
        statuses.append(status)
        sections.append(f"## {heading}\n\n```\n{output[-TAIL:].strip()}\n```\n")
        results.write_text("\n".join(sections))
    return set(statuses) == {"passed"}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.first_contact", description=__doc__)
    parser.add_argument("results", nargs="?", type=Path, default=ROOT / "benchmarks/out/first-contact.md")
    results = parser.parse_args().results
    results.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        passed = run(steps(folder), results)
    print(f"Written to {results}")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
