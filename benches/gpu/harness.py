"""Runs rlhf-train and the PyTorch scripts in one scratch folder, and keeps count of what fails."""

import contextlib
import gc
import gzip
import io
import json
import os
import runpy
import subprocess
import sys
import tempfile
import textwrap
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import random_models
import torch

BUNDLE = Path(__file__).resolve().parent
# Where pip puts the CUDA libraries that PyTorch uses. They serve if the machine has no others.
LIBRARIES = Path(torch.__file__).parent.parent / "nvidia/cu13/lib"
ENVIRONMENT = os.environ | {"LD_LIBRARY_PATH": ":".join(filter(None, [os.getenv("LD_LIBRARY_PATH"), str(LIBRARIES)]))}
PLAIN = "--no-shuffle --warmup 0 --eval-every 0 --save-every 0"


@dataclass
class Run:
    folder: Path
    messages: str

    def events(self, event: str) -> list[dict[str, Any]]:
        lines = map(json.loads, (self.folder / "metrics.jsonl").read_text().splitlines())
        return [line for line in lines if line["event"] == event]

    def figures(self, name: str) -> list[float]:
        return [step[name] for step in self.events("step")]


class Harness:
    def __init__(self, scratch: Path) -> None:
        self.scratch = scratch
        self.failures: list[str] = []
        self.program = BUNDLE / "rlhf-train"
        if not self.program.exists():
            self.program.write_bytes(gzip.decompress((BUNDLE / "rlhf-train.gz").read_bytes()))
            self.program.chmod(0o755)

    def report(self, title: str, is_met: bool, detail: str) -> None:
        print(f"  {title:<34}{'ok' if is_met else 'FAILED':<8}{detail}", flush=True)
        self.failures += [] if is_met else [title]

    @contextlib.contextmanager
    def attempt(self, title: str) -> Iterator[None]:
        """Whatever fails counts against one line, and the others still run."""
        try:
            yield
        except subprocess.CalledProcessError as error:
            self.report(title, False, textwrap.indent(f"\n{error.stderr}{error.stdout}"[:3000], "    "))
        except Exception:
            self.report(title, False, textwrap.indent(f"\n{traceback.format_exc(limit=-4)}", "    "))

    def model(self, name: str, for_steps: bool = False) -> Path:
        folder = self.scratch / f"{name}{'-steps' if for_steps else ''}"
        if not folder.exists():
            random_models.make(name, folder, for_steps)
        return folder

    def call(self, *command: str | Path) -> subprocess.CompletedProcess[str]:
        return subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, check=True, timeout=150)

    def train(self, rows: str, model: Path, flags: str, under: tuple[str, ...] = ()) -> Run:
        """`rows` ends in its method's name. `under` is a program to run it in."""
        folder = tempfile.mkdtemp(dir=self.scratch)
        places = ["--data", str(BUNDLE / f"rows/{rows}.parquet"), "--model", str(model), "--out", folder]
        done = self.call(*under, self.program, *places, *f"--method {rows[-3:]} --device cuda {PLAIN} {flags}".split())
        return Run(Path(folder), done.stdout + done.stderr)

    def peer(self, script: str, *arguments: object) -> Any:
        """What the script prints. It runs in this process, which has already paid for importing PyTorch."""
        sys.argv = [script, *map(str, arguments)]
        try:
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                runpy.run_path(str(BUNDLE / script), run_name="__main__")
        finally:
            release_memory()
        return json.loads(printed.getvalue().splitlines()[-1])


def release_memory() -> None:
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


def json_rows(rows: str) -> Path:
    return BUNDLE / f"rows/{rows}.json.gz"


def ppo_flags(judge: Path) -> str:
    return f"--reward classifier --reward-model {judge} --reward-label POSITIVE --kl-coef 0.05"
