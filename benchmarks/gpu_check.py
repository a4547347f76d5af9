"""Runs the tests marked `gpu`, then the main benchmarks on a GPU, within a time limit.

Each topic writes to docs/benchmarks-cuda.md as soon as it ends, so a run that is cut short keeps what it has found.
"""

import argparse
import subprocess
import sys
import time
from contextlib import suppress

import psutil

_TOPICS = ("fullsize", "head", "budget", "logits", "blocks", "host")  # the most telling first
_TESTS_SHARE = 0.4  # of the time, at most
_LEAST = 20  # seconds; no topic ends in less


def run_for(seconds: float, *arguments: str) -> int | None:
    """The exit code of Python with these arguments, or None if time ran out. Then it ends, with all its children."""
    with subprocess.Popen([sys.executable, *arguments]) as process:
        try:
            return process.wait(seconds)
        except subprocess.TimeoutExpired:
            children = psutil.Process(process.pid).children(recursive=True)
            process.kill()
            for child in children:
                with suppress(psutil.NoSuchProcess):
                    child.kill()
            return None


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("--minutes", type=float, default=8, help="the time limit (default: 8)")
    seconds = 60 * parser.parse_args().minutes
    end = time.monotonic() + seconds

    import torch  # slow, so not before --help

    if not torch.cuda.is_available():
        sys.exit("This build of torch finds no CUDA device.")
    codes = {"tests": run_for(_TESTS_SHARE * seconds, "-m", "pytest", "-m", "gpu", "-v", "-n", "2")}
    for topic in _TOPICS:
        left = end - time.monotonic()
        codes[topic] = run_for(left, "-m", "benchmarks", topic, "--device", "cuda") if left > _LEAST else None
    print()
    for name, code in codes.items():
        print(f"{name:12} {'out of time' if code is None else 'failed' if code else 'done'}")
    return int(codes["tests"] != 0 or any(codes.values()))


if __name__ == "__main__":
    sys.exit(main())
