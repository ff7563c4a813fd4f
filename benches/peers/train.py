"""Times TRL on a prepared file, in file order, at its fastest settings that keep the result.

Run `dpo` with the `trl` environment and `prm` with `trl-prm`. The first step is warm-up.
"""

import argparse
import json
import resource
import tempfile
import time
from typing import Any

import datasets
import torch
import transformers


class Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.ticks: list[float] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.ticks.append(time.perf_counter())


def dpo(name: str, rows: datasets.Dataset, tok: Any, common: dict[str, Any]) -> transformers.Trainer:
    import trl

    class Prepared(trl.DPOTrainer):
        def _prepare_dataset(self, dataset: datasets.Dataset, *args: Any, **kwargs: Any) -> datasets.Dataset:
            return dataset

    policy, reference = (transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32) for _ in range(2))
    config = trl.DPOConfig(beta=0.1, max_length=None, **common)
    return Prepared(policy, reference, args=config, train_dataset=rows, processing_class=tok)


def prm(name: str, rows: datasets.Dataset, tok: Any, common: dict[str, Any]) -> transformers.Trainer:
    from trl.experimental.prm import PRMConfig, PRMTrainer

    model = transformers.AutoModelForTokenClassification.from_pretrained(name, num_labels=2, dtype=torch.float32)
    return PRMTrainer(model, args=PRMConfig(**common), train_dataset=rows, processing_class=tok)


def main() -> None:
    methods = {"dpo": dpo, "prm": prm}
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("method", choices=methods)
    cli.add_argument("--data", required=True)
    cli.add_argument("--model", required=True)
    cli.add_argument("--batch-size", type=int, default=16)
    cli.add_argument("--steps", type=int, default=6)
    cli.add_argument("--bf16", action="store_true", help="mixed precision on a CPU; a GPU always uses it")
    args = cli.parse_args()
    tok = transformers.AutoTokenizer.from_pretrained(args.model)
    tok.pad_token = tok.pad_token or tok.eos_token
    gpu = torch.cuda.is_available()
    with tempfile.TemporaryDirectory() as scratch:
        rows = datasets.Dataset.from_parquet(args.data, cache_dir=scratch)
        wanted = ("prompt_ids", "chosen_ids", "rejected_ids", "input_ids", "labels")
        rows = rows.select_columns([c for c in rows.column_names if c in wanted])
        common = dict(
            output_dir=scratch, per_device_train_batch_size=args.batch_size, max_steps=args.steps,
            learning_rate=1e-5, lr_scheduler_type="constant", optim="adamw_torch_fused",
            activation_checkpointing=False, bf16=gpu or args.bf16, use_cpu=not gpu,
            train_sampling_strategy="sequential", logging_steps=1, save_strategy="no", report_to="none",
            disable_tqdm=True,
        )  # fmt: skip
        trainer, clock = methods[args.method](args.model, rows, tok, common), Clock()
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.add_callback(clock)
        trainer.train()
    print(json.dumps({
        "step_s": round((clock.ticks[-1] - clock.ticks[0]) / (len(clock.ticks) - 1), 3),
        "peak_rss_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
        "losses": [line["loss"] for line in trainer.state.log_history if "loss" in line],
    }))  # fmt: skip


if __name__ == "__main__":
    main()
