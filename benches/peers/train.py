"""Times TRL on a prepared file, in file order, at its fastest settings that keep the result.

Run `prm` with the `trl-prm` environment and the others with `trl`. The first step is warm-up.
"""

import argparse
import json
import resource
import tempfile
import time
from typing import Any

import torch
import trainers
import transformers
from rows import read_rows

REWARD = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.ticks: list[float] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.ticks.append(time.perf_counter())


def for_grpo(rows: list[dict[str, Any]], settings: dict[str, Any]) -> list[dict[str, Any]]:
    """Adds the classifier as the reward, and gives the prompts as text. Every response has the full length."""
    tok = transformers.AutoTokenizer.from_pretrained(settings["model"])
    judge = transformers.pipeline("text-classification", REWARD, top_k=None, batch_size=settings["batch-size"])

    def positive(prompts: list[str], completions: list[str], **_: Any) -> list[float]:
        judged = judge([prompt + completion for prompt, completion in zip(prompts, completions)])
        return [next(label["score"] for label in labels if label["label"] == "POSITIVE") for labels in judged]

    settings |= {"reward": positive, "generation": {"min_new_tokens": settings["new-tokens"]}}
    return [{"prompt": tok.decode(row["prompt_ids"])} for row in rows]


def main() -> None:
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("method", choices=trainers.METHODS)
    cli.add_argument("--data", required=True)
    cli.add_argument("--model", required=True)
    cli.add_argument("--batch-size", type=int, default=16)
    cli.add_argument("--steps", type=int, default=6)
    cli.add_argument("--lr", type=float, default=1e-5)
    cli.add_argument("--lora-rank", type=int)
    cli.add_argument("--group-size", type=int, default=8)
    cli.add_argument("--new-tokens", type=int, default=32)
    cli.add_argument("--kl-coef", type=float, default=0.04)
    cli.add_argument("--bf16", action="store_true", help="mixed precision on a CPU; a GPU always uses it")
    settings = {name.replace("_", "-"): value for name, value in vars(cli.parse_args()).items()}
    settings["bf16"] |= torch.cuda.is_available()
    model = trainers.load(settings["method"], settings["model"])
    if rank := settings["lora-rank"]:
        import peft

        lora = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")
        model = peft.get_peft_model(model, lora)
    rows = read_rows(settings["data"], settings["steps"] * settings["batch-size"])
    rows = for_grpo(rows, settings) if settings["method"] == "grpo" else rows
    with tempfile.TemporaryDirectory() as scratch:
        trainer, clock = trainers.build(model, rows, settings, scratch), Clock()
        trainer.add_callback(clock)
        trainer.train()
    print(json.dumps({
        "step_s": round((clock.ticks[-1] - clock.ticks[0]) / (len(clock.ticks) - 1), 3),
        "peak_rss_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
        "losses": [line["loss"] for line in trainer.state.log_history if "loss" in line],
    }))  # fmt: skip


if __name__ == "__main__":
    main()
