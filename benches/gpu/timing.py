"""Times training in bf16 beside tuned PyTorch: the mean of a step or a round, after a fifth of them as warm-up."""

import shutil
from dataclasses import dataclass

import torch
from harness import Harness, json_rows, ppo_flags, release_memory


@dataclass
class Case:
    rows: str
    flags: str
    # How many times faster than the peer we aim to be.
    target: float | None
    # Or the share of the card's matrix rate.
    share: float | None = None
    peer_flags: str = ""


CASES = [
    Case("gpt2-dpo", "--batch-size 16 --steps 100", 2),
    Case("gpt2-prm", "--batch-size 8 --steps 100", 2),
    Case("gpt2-ppo", "--rollouts 32 --batch-size 16 --new-tokens 32 --rounds 10", 5),
    Case("llama-dpo", "--batch-size 16 --steps 10", None, 0.4, "--pieces 2"),
]


def mean_gap(ticks: list[float]) -> float:
    timed = ticks[len(ticks) // 5 - 1 :]
    return (timed[-1] - timed[0]) / (len(timed) - 1)


def matrix_rate() -> float:
    """PyTorch's, in a short burst, which is the highest figure that the card gives."""
    left, right = torch.randn(2, 8192, 8192, dtype=torch.bfloat16, device="cuda")
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for index in range(13):
        if index == 3:
            start.record()
        left @ right.T
    end.record()
    end.synchronize()
    return 10 * 2 * 8192**3 / (start.elapsed_time(end) / 1e3)


def benchmark(harness: Harness) -> None:
    rate = matrix_rate()
    print(
        f"  PyTorch {torch.__version__} multiplies at {rate / 1e12:.0f} TFLOP/s on the {torch.cuda.get_device_name()}"
    )
    for case in CASES:
        name, method = case.rows.split("-")
        model, judge = harness.model(name), harness.model("judge")
        release_memory()
        with harness.attempt(case.rows):
            own_flags = f"--ignore-eos {ppo_flags(judge)}" if method == "ppo" else ""
            run = harness.train(case.rows, model, f"{case.flags} --lr 1e-5 {own_flags}")
            units = run.events("round" if method == "ppo" else "step")
            seconds, steps = mean_gap([unit["elapsed_s"] for unit in units]), run.events("step")
            flops, tokens = (sum(step[name] for step in steps) / len(units) for name in ("flops", "tokens"))
            share = flops / seconds / rate
            detail = f"{1e3 * seconds:.1f} ms, {tokens:.0f} tokens, {flops / seconds / 1e12:.0f} TFLOP/s ({share:.0%})"
            harness.report(case.rows, share >= (case.share or 0), f"{detail}, {steps[-1]['gpu_bytes'] / 1e9:.1f} GB")
            shutil.rmtree(run.folder)

            script = ["ppo_fast.py", "--reward-model", str(judge)] if method == "ppo" else ["train_fast.py", method]
            flags = f"{case.flags} {case.peer_flags}".split()
            printed = harness.peer(*script, "--data", json_rows(case.rows), "--model", model, *flags)
            theirs, peak = mean_gap(printed["ticks"]), printed["peak_gpu_mb"] / 1e3
            detail = f"{1e3 * theirs:.1f} ms, {peak:.1f} GB: we are {theirs / seconds:.1f} times as fast"
            harness.report("  tuned PyTorch", theirs / seconds >= (case.target or 0), detail)
