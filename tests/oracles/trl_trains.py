"""Trains TRL twice on the first rows of a prepared file, and prints its losses: sft|dpo FILE MODEL."""

import json
import math
import sys
from typing import Any

import datasets
import torch
import transformers as hf
import trl


class PreparedDPOTrainer(trl.DPOTrainer):
    def _prepare_dataset(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        return dataset


def main() -> None:
    method, path, name = sys.argv[1:]
    rows = datasets.Dataset.from_parquet(path, cache_dir="cache").select(range(2))
    model, reference = (hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32) for _ in range(2))
    settings = {"max_steps": 2, "per_device_train_batch_size": 2, "learning_rate": 1e-5, "logging_steps": 1}
    settings |= {"use_cpu": True, "bf16": False, "save_strategy": "no", "report_to": "none", "max_length": None}
    if method == "dpo":
        expected = math.log(2)
        trainer = PreparedDPOTrainer(model, reference, args=trl.DPOConfig("run", **settings), train_dataset=rows)
    else:
        # Over just the file's labels, so that a trainer that learned other tokens would differ.
        counts = [sum(label != -100 for label in row["labels"]) for row in rows]
        losses = [reference(**{key: torch.tensor([ids]) for key, ids in row.items()}).loss.item() for row in rows]
        expected = sum(loss * count for loss, count in zip(losses, counts, strict=True)) / sum(counts)
        trainer = trl.SFTTrainer(model, args=trl.SFTConfig("run", **settings), train_dataset=rows)
    trainer.train()
    logged = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    print(json.dumps({"losses": logged, "expected_first_loss": expected}))


if __name__ == "__main__":
    main()
