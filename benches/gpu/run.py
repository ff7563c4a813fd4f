#!/usr/bin/env python3
"""Checks and times rlhf-train on this machine's GPU. Needs CUDA 13's libraries, PyTorch and `transformers`."""

import argparse
import sys
import tempfile
import time
from pathlib import Path

import checks
import timing
import transformers as hf
from harness import Harness

STAGES = [checks.doctor, checks.parity, checks.precision, timing.benchmark, checks.memory, checks.sanitizer]


def main() -> None:
    stages = {stage.__name__: stage for stage in STAGES}
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("--only", nargs="+", choices=stages, default=stages, help="the stages to run")
    wanted = cli.parse_args().only
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as scratch:
        harness = Harness(Path(scratch))
        for name in wanted:
            print(f"{name}:", flush=True)
            started = time.perf_counter()
            with harness.attempt(name):
                stages[name](harness)
            print(f"  ({time.perf_counter() - started:.0f} s)", flush=True)
    sys.exit(f"failed: {', '.join(harness.failures)}" if harness.failures else 0)


if __name__ == "__main__":
    main()
