"""Whether training on this GPU gives the right numbers."""

import shutil
import subprocess
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from harness import Harness, Run, json_rows, ppo_flags, release_memory
from random_models import FAMILIES

POOL = ThreadPoolExecutor(8)
SMALL_PPO = "--rounds 2 --rollouts 8 --batch-size 4 --ppo-epochs 2 --new-tokens 12 --top-k 50 --lr 1e-4 --save-rollouts"


def small_cases() -> list[tuple[str, str]]:
    """`transformers` has no BART with a head for each token."""
    return [(name, method) for name in FAMILIES for method in ("dpo", "prm") if (name, method) != ("small-bart", "prm")]


def largest_error(ours: list[float], theirs: list[float], floor: float) -> float:
    """As a share of the expected figure, or of `floor` if that is larger."""
    errors = [abs(mine - other) / max(abs(other), floor) for mine, other in zip(ours, theirs, strict=True)]
    return torch.tensor(errors).max().item()


def doctor(harness: Harness) -> None:
    for dtype in ("f32", "bf16"):
        with harness.attempt(f"doctor in {dtype}"):
            print(
                harness.call(harness.program, "doctor", "--device", "cuda", "--dtype", dtype).stdout, end="", flush=True
            )


def parity(harness: Harness) -> None:
    """In f32, each step's loss and gradient norm within 1e-3 of PyTorch's on the CPU."""

    def compare(title: str, start: Callable[[], Run], expect: Callable[[Run], list[float]]) -> None:
        with harness.attempt(title):
            run = start()
            error = largest_error(run.figures("loss") + run.figures("grad_norm"), expect(run), 1e-2)
            harness.report(title, error <= 1e-3, f"within {error:.1e}")

    def by_oracle(method: str, model: object, _: Run) -> list[float]:
        flags = [
            "--data",
            json_rows(f"small-{method}"),
            "--model",
            model,
            "--batch-size",
            4,
            "--steps",
            4,
            "--lr",
            1e-4,
        ]
        printed = harness.peer("oracle.py", method, *flags)
        return printed["losses"] + printed["grad_norms"]

    def by_replay(run: Run) -> list[float]:
        steps = harness.peer("replay_ppo.py", run.folder)["step"]
        return [step[name] for name in ("loss", "grad_norm") for step in steps]

    def by_cpu(start: Callable[[], Run], _: Run) -> list[float]:
        return start().figures("loss") + start().figures("grad_norm")

    comparisons = []
    for name, method in small_cases():
        model = harness.model(name, for_steps=method == "prm")
        run = POOL.submit(harness.train, f"small-{method}", model, "--dtype f32 --batch-size 4 --steps 4 --lr 1e-4")
        comparisons.append((f"{name} {method}", run.result, partial(by_oracle, method, model)))
    flags = f"--dtype f32 {SMALL_PPO} {ppo_flags(harness.model('small-judge'))}"
    for name, top in [("small-gpt2", "all"), ("small-gpt2", "1"), ("small-llama", "all")]:
        run = POOL.submit(harness.train, "small-ppo", harness.model(name), f"{flags} --unfrozen-layers {top}")
        comparisons.append((f"{name} ppo, {top} layers", run.result, partial(by_replay)))
    for name, top in [("small-qwen3", "1"), ("small-t5", "all"), ("small-bart", "1")]:
        run, on_cpu = (
            POOL.submit(harness.train, "small-ppo", harness.model(name), f"{flags} --unfrozen-layers {top} {device}")
            for device in ("", "--device cpu")
        )
        comparisons.append((f"{name} ppo, beside a CPU", run.result, partial(by_cpu, on_cpu.result)))
    for comparison in comparisons:
        compare(*comparison)


def precision(harness: Harness) -> None:
    """Over 50 steps every loss in bf16 within 2%, or 0.01, of f32's, and the same weights from a second run."""
    cases = [(f"small-{method}", name, 4) for name, method in small_cases()]
    started = []
    for rows, name, batch in [*cases, ("gpt2-dpo", "gpt2", 16), ("gpt2-prm", "gpt2", 8)]:
        model, flags = harness.model(name), f"--batch-size {batch} --steps 50 --lr 1e-5 --dtype"
        runs = [POOL.submit(harness.train, rows, model, f"{flags} {dtype}") for dtype in ("f32", "bf16", "bf16")]
        started.append((f"{name} {rows[-3:]}", runs))
    for title, runs in started:
        with harness.attempt(title):
            wide, narrow, again = (run.result() for run in runs)
            losses = wide.figures("loss")
            error = largest_error(narrow.figures("loss"), losses, 0.5) / 0.02
            repeats = len({(run.folder / "model/model.safetensors").read_bytes() for run in (narrow, again)}) == 1
            detail = f"within {error:.0%} of the tolerance as the loss goes from {losses[0]:.3f} to {losses[-1]:.3f}"
            harness.report(title, error <= 1 and repeats, detail + ("" if repeats else "; a second run differs"))
            for run in (wide, narrow, again):
                shutil.rmtree(run.folder)


def memory(harness: Harness) -> None:
    """With most of the GPU taken: smaller pieces and the same losses, or else a message."""
    # The plan is told that there is room, so that the driver's refusal is what splits the batch.
    flags = "--batch-size 32 --steps 3 --lr 1e-5 --dtype f32 --memory-gb 1000"
    train = partial(harness.train, "gpt2-prm", harness.model("gpt2"), flags)
    roomy, taken = train(), []
    with harness.attempt("memory"):
        taken.append(torch.empty(torch.cuda.mem_get_info()[0] - (5 << 30), dtype=torch.uint8, device="cuda"))
        tight = train()
        error = largest_error(tight.figures("grad_norm"), roomy.figures("grad_norm"), 1e-2)
        is_split = "ran out of memory" in tight.messages
        harness.report(
            "with 5 GB free", is_split and error <= 1e-3, f"within {error:.1e}; {tight.messages.splitlines()[-1]}"
        )
        taken.append(torch.empty(7 << 29, dtype=torch.uint8, device="cuda"))
        try:
            harness.report("with 1.5 GB free", False, train().messages)
        except subprocess.CalledProcessError as refusal:
            harness.report("with 1.5 GB free", "needs about" in refusal.stderr, refusal.stderr.strip())
    taken.clear()
    release_memory()


def sanitizer(harness: Harness) -> None:
    """NVIDIA's checks of addresses, races and barriers, on every kernel. cuBLAS's own are left out of the last two."""
    if not shutil.which("compute-sanitizer"):
        print("  skipped: compute-sanitizer is not installed")
        return
    ours_only = ("--kernel-name-exclude", "regex=nvjet|cutlass|xmma|gem[mv]|cublas|splitK")
    tools = {"memcheck": (), "racecheck": ours_only, "synccheck": ours_only}
    ppo = f"--steps 1 --rollouts 2 --new-tokens 6 --top-p 0.9 {ppo_flags(harness.model('small-judge'))}"
    cases = [("small-t5", ppo), ("small-qwen3", f"{ppo} --kl-penalty full"), ("small-gpt2", f"{ppo} --dtype f32")]
    started = []
    for tool, options in tools.items():
        under = ("compute-sanitizer", "--tool", tool, "--error-exitcode", "1", *options)
        for name, flags in cases:
            started.append(
                (f"{tool} {name}", POOL.submit(harness.train, "small-ppo", harness.model(name), flags, under))
            )
    for title, run in started:
        with harness.attempt(title):
            summary = [line for line in run.result().messages.splitlines() if "SUMMARY" in line]
            harness.report(title, len(summary) == 1, " ".join(summary).strip("= "))
