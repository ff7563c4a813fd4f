"""Repeats each RUN with TRL's own trainer, and prints a line of the figures that it should have logged.

A run has --no-shuffle, no warm-up and a last checkpoint; GRPO also has --save-rollouts and one batch a round. Where it
starts from random numbers, RUN-start is the same run with --lr 0. The line also says how far the run's mean gradient
(Adam's first moment) is from TRL's, and how far PEFT's logits with the run's adapter are from its merged model's.
"""

import json
import sys
import tempfile
import tomllib
from pathlib import Path
from typing import Any

import peft
import pyarrow.parquet as pq
import torch
from safetensors import safe_open

sys.path.append(str(Path(__file__).parents[2] / "benches/peers"))
import trainers


def starting_model(run: Path, settings: dict[str, Any]) -> Any:
    method, start = settings["method"], run.with_name(f"{run.name}-start")
    if settings.get("lora-rank"):
        return peft.PeftModel.from_pretrained(
            trainers.load(method, settings["model"]), start / "adapter", is_trainable=True
        )
    return trainers.load(method, str(start / "model") if start.exists() else settings["model"])


def disable_dropout(model: Any) -> None:
    """T5 and BART keep theirs as plain numbers."""
    for module in model.modules():
        for name in ("p", "dropout", "activation_dropout", "attention_dropout"):
            if isinstance(getattr(module, name, None), float):
                setattr(module, name, 0.0)


def replay_rollouts(run: Path, settings: dict[str, Any]) -> int:
    """Makes TRL take the run's responses and scores, and gives the number of rounds."""
    lines = [json.loads(line) for line in (run / "rollouts.jsonl").open()]
    count, size = settings["rollouts"], settings["group-size"]
    rounds = [lines[first : first + count] for first in range(0, len(lines), count)]
    drawn, scored = iter(rounds), iter(rounds)

    def rollout(*_: Any) -> dict[str, Any]:
        own = next(drawn)
        prompts, responses = ([line[name] for line in own] for name in ("prompt_ids", "response_ids"))
        return {"prompt_ids": prompts, "completion_ids": responses, "logprobs": None}

    def reward(**_: Any) -> list[float]:
        penalty = settings["truncation-penalty"] if settings["truncated"] == "penalize" else 0
        scores = torch.tensor([line["score"] - penalty * (not line["finished"]) for line in next(scored)]).view(
            -1, size
        )
        if settings["baseline"] == "rloo":
            # These sum to zero in each group, so TRL's own baseline leaves them as they are.
            scores = scores - (scores.sum(1, keepdim=True) - scores) / (size - 1)
        return scores.flatten().tolist()

    settings |= {"rollout": rollout, "reward": reward}
    return len(rounds)


def gradient_error(run: Path, trainer: Any) -> float:
    """The largest of any tensor, as a share of its norm or of a hundredth of the whole's."""
    moments = {}
    for name, parameter in trainer.model.named_parameters():
        if parameter.requires_grad:
            own = name.removeprefix("base_model.model.").replace(".modules_to_save", "").replace(".default", "")
            moments[f"mean:{own}"] = trainer.optimizer.state[parameter]["exp_avg"]
    floor = torch.stack([moment.norm() for moment in moments.values()]).norm() / 100
    with safe_open(max(run.glob("checkpoints/step-*")) / "training.safetensors", "pt") as ours:
        assert set(moments) == {name for name in ours.keys() if name.startswith("mean:")}
        errors = [
            (ours.get_tensor(name) - moment).norm() / moment.norm().clamp(min=floor) for name, moment in moments.items()
        ]
    return torch.stack(errors).max().item()


@torch.no_grad()
def adapter_error(run: Path, settings: dict[str, Any], ids: list[int]) -> float:
    """As a share of how far training moved the logits."""
    base, merged = (trainers.load(settings["method"], str(name)).eval() for name in (settings["model"], run / "model"))
    inputs = {"input_ids": torch.tensor([ids])}
    inputs |= {"decoder_input_ids": inputs["input_ids"]} if base.config.is_encoder_decoder else {}
    base.config.pad_token_id = merged.config.pad_token_id
    before, wanted = base(**inputs).logits, merged(**inputs).logits
    return (
        (peft.PeftModel.from_pretrained(base, run / "adapter")(**inputs).logits - wanted).norm()
        / (before - wanted).norm()
    ).item()


def replay(run: Path) -> dict[str, Any]:
    settings = tomllib.loads((run / "config.toml").read_text())
    assert settings["no-shuffle"] and settings["warmup"] == 0
    rows = pq.read_table(settings["data"]).to_pylist()
    ids = rows[0].get("input_ids") or rows[0]["prompt_ids"] + rows[0].get("chosen_ids", [])
    rounds = replay_rollouts(run, settings) if settings["method"] == "grpo" else 0
    count = settings["steps"] * settings["batch-size"]
    rows = [{"prompt": "replayed"}] * count if rounds else rows[:count]
    with tempfile.TemporaryDirectory() as folder:
        trainer = trainers.build(starting_model(run, settings), rows, settings, folder)
        disable_dropout(trainer.model)
        # transformers drops the gradient of the padding token's embedding, even where that token ends a turn.
        trainer.model.get_input_embeddings().padding_idx = None
        trainer.train()
    steps = [
        {name: line[name] for name in ("loss", "grad_norm")} for line in trainer.state.log_history if "loss" in line
    ]
    errors = {"gradient": gradient_error(run, trainer)}
    errors |= {"adapter": adapter_error(run, settings, ids)} if settings.get("lora-rank") else {}
    return {"step": steps, "round": [{}] * rounds, "errors": errors}


if __name__ == "__main__":
    for name in sys.argv[1:]:
        print(json.dumps(replay(Path(name))), flush=True)
