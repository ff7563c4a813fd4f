"""Replays a PPO run in plain PyTorch, one sequence at a time, and prints the figures that it should have logged.

Takes a run folder made with --save-rollouts, --no-shuffle and no warm-up. A two-layer value head must start from
weights in the model's own file. Only the settings and the token ids come from the run: scores, values, KL, advantages
and updates are all computed here.
"""

import copy
import gzip
import json
import sys
import tomllib
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from rewards import Rewards, language_model, predict
from safetensors.torch import load_file


@dataclass
class Rollout:
    prompt: list[int]
    response: list[int]
    score: float
    finished: bool
    figures: dict[str, float]
    rewarded_token: int | None
    log_probs: Any = None
    entropies: Any = None
    values: Any = None
    kl: Any = None
    advantages: Any = None
    returns: Any = None


class Replay:
    def __init__(self, config: dict[str, Any], has_control: bool) -> None:
        assert config["no-shuffle"] and config["warmup"] == 0 and config["top-p"] == 1
        self.config, self.kl_coef = config, config["kl-coef"]
        self.scaling_scores: list[float] = []
        self.all_scores: list[float] = []
        self.placed_scores: list[float] = []
        self.policy, self.rewards = language_model(config["model"]), Rewards(config, has_control)
        self.reference = copy.deepcopy(self.policy)
        self.value_head = value_head(config, self.policy.config.hidden_size)
        if (top := config["unfrozen-layers"]) != "all":
            self.policy.requires_grad_(False)
            for module in top_modules(self.policy, top):
                module.requires_grad_(True)
        self.trained = [p for p in [*self.policy.parameters(), *self.value_head.parameters()] if p.requires_grad]
        kind = {"adamw": torch.optim.AdamW, "adam": torch.optim.Adam}[config["optimizer"]]
        betas = (config["adam-beta1"], config["adam-beta2"])
        self.optimizer = kind(self.trained, config["lr"], betas, config["adam-epsilon"], config["weight-decay"])
        self.schedule = {
            "constant": lambda: torch.optim.lr_scheduler.ConstantLR(self.optimizer, 1.0),
            "cosine": lambda: torch.optim.lr_scheduler.CosineAnnealingLR(
                self.optimizer, config["schedule-steps"], config["final-lr"]
            ),
        }[config["schedule"]]()
        self.skipped = 0

    def run(self, model: Any, rollout: Rollout) -> tuple[torch.Tensor, torch.Tensor]:
        """At each response token: log-probabilities over the vocabulary, and the value."""
        logits, hidden = predict(model, rollout.prompt, rollout.response)
        return (logits / self.config["temperature"]).log_softmax(-1), self.value_head(hidden)[:, 0]

    @torch.no_grad()
    def measure(self, row: dict[str, Any], response: list[int]) -> Rollout:
        score, figures = self.rewards.score(row, response)
        finished = response[-1] == self.rewards.tokenizer.eos_token_id and not self.config["ignore-eos"]
        rollout = Rollout(row["prompt_ids"], response, score, finished, figures, self.rewards.rewarded_token(response))

        ours, rollout.values = self.run(self.policy, rollout)
        theirs, _ = self.run(self.reference, rollout)
        rollout.log_probs, rollout.entropies = pick(ours, response), -(ours.exp() * ours).sum(-1)
        kept = self.config["top-k"] or ours.shape[1]
        [mine, other] = [pick(side, response) - side.topk(kept).values.logsumexp(-1) for side in (ours, theirs)]
        rollout.kl = {
            "difference": mine - other,
            "absolute": (mine - other).abs(),
            "squared": (mine - other) ** 2 / 2,
            "full": (ours.exp() * (ours - theirs)).sum(-1),
        }[self.config["kl-penalty"]]
        return rollout

    def is_learned(self, rollout: Rollout) -> bool:
        return rollout.finished or self.config["truncated"] != "mask"

    def estimate(self, rollouts: list[Rollout]) -> None:
        config = self.config
        penalty = config["truncation-penalty"] if config["truncated"] == "penalize" else 0
        scores = torch.tensor([rollout.score - (0 if rollout.finished else penalty) for rollout in rollouts])
        self.all_scores += scores.tolist()
        self.placed_scores += [rollout.score for rollout in rollouts if rollout.rewarded_token is not None]
        is_centered = config.get("center-scores", config.get("reward") in ("model", "prm"))
        center, of_placed = (
            fmean(seen) if is_centered and seen else 0 for seen in (self.all_scores, self.placed_scores)
        )
        deviation = 1.0
        if config["score-scaling"] != "none":
            if config["score-scaling"] == "running" or not self.scaling_scores:
                self.scaling_scores += scores.tolist()
            deviation = torch.tensor(self.scaling_scores).std().item()
        scores = (scores - center) / deviation
        if config["score-clip"]:
            scores = scores.clamp(-config["score-clip"], config["score-clip"])
        for rollout, score in zip(rollouts, scores):
            rewards = -self.kl_coef * rollout.kl
            placed = 0 if rollout.rewarded_token is None else (rollout.score - of_placed) / deviation
            rewards[rollout.rewarded_token or 0] += placed
            rewards[-1] += score - placed
            errors = rewards + config["gamma"] * torch.cat([rollout.values[1:], torch.zeros(1)]) - rollout.values
            decay = (config["gamma"] * config["lambda"]) ** torch.arange(len(errors))
            rollout.advantages = torch.stack([errors[at:] @ decay[: len(errors) - at] for at in range(len(errors))])
            rollout.returns = rollout.advantages + rollout.values
        everything = torch.cat([rollout.advantages for rollout in rollouts])
        for rollout in rollouts:
            rollout.advantages = (rollout.advantages - everything.mean()) / (everything.var() + 1e-8).sqrt()

    def update(self, batch: list[Rollout]) -> tuple[float, float, list[bool]]:
        """The loss, the gradient's norm, and for each token whether it was clipped."""
        config, losses, ratios, clipped = self.config, [], [], []
        if not batch:
            return 0.0, 0.0, []
        for rollout in batch:
            log_probs, values = self.run(self.policy, rollout)
            ratio = (pick(log_probs, rollout.response) - rollout.log_probs).exp()
            ratios.append(ratio)
            free = -rollout.advantages * ratio
            held = -rollout.advantages * ratio.clamp(1 - config["clip"], 1 + config["clip"])
            near = values.clamp(rollout.values - config["value-clip"], rollout.values + config["value-clip"])
            value_loss = torch.max((values - rollout.returns) ** 2, (near - rollout.returns) ** 2) / 2
            losses.append(torch.max(free, held) + config["value-weight"] * value_loss)
            clipped += (held > free).tolist()
        loss = torch.cat(losses).mean()
        self.optimizer.zero_grad()
        loss.backward()
        norm = torch.cat([parameter.grad.flatten() for parameter in self.trained]).double().norm()
        if config["max-grad-norm"]:
            torch.nn.utils.clip_grads_with_norm_(self.trained, config["max-grad-norm"], norm.float())
        if config["max-ratio"] and torch.cat(ratios).mean() > config["max-ratio"]:
            self.skipped += 1
        else:
            self.optimizer.step()
        return loss.item(), norm.item(), clipped


def value_head(config: dict[str, Any], width: int) -> torch.nn.Module:
    is_linear = config["value-head"] == "linear"
    output = torch.nn.Linear(width if is_linear else 2 * width, 1)
    for parameter in output.parameters():
        parameter.data.zero_()
    if is_linear:
        return output
    hidden, stored = torch.nn.Linear(width, 2 * width), load_file(Path(config["model"]) / "model.safetensors")
    hidden.load_state_dict({name: stored[f"value_head.hidden.{name}"] for name in ["weight", "bias"]})
    return torch.nn.Sequential(hidden, torch.nn.ReLU(), output)


def top_modules(model: Any, layers: int) -> list[torch.nn.Module]:
    """Of GPT-2 or T5."""
    is_tied = model.lm_head.weight is model.get_input_embeddings().weight
    head = [] if is_tied else [model.lm_head]
    if model.config.is_encoder_decoder:
        return [*model.decoder.block[-layers:], model.decoder.final_layer_norm, *head]
    return [*model.transformer.h[-layers:], model.transformer.ln_f, *head]


def mean_figures(rollouts: list[Rollout]) -> dict[str, float]:
    names = sorted({name for rollout in rollouts for name in rollout.figures})
    return {name: fmean(rollout.figures[name] for rollout in rollouts if name in rollout.figures) for name in names}


def pick(log_probs: torch.Tensor, tokens: list[int]) -> torch.Tensor:
    return log_probs[range(len(tokens)), tokens]


def read_prompts(path: Path) -> tuple[list[dict[str, Any]], bool]:
    """And whether they start with control tokens. The GPU bundle has them as JSON too, and needs no pyarrow."""
    if (twin := path.with_suffix(".json.gz")).exists():
        return json.loads(gzip.decompress(twin.read_bytes())), False
    import pyarrow.parquet as pq

    manifest = json.loads(pq.read_metadata(path).metadata.get(b"rlhf", "{}"))
    return pq.read_table(path).to_pylist(), manifest.get("recipe", {}).get("options", {}).get("control", False)


def main() -> None:
    run = Path(sys.argv[1])
    config = tomllib.loads((run / "config.toml").read_text())
    lines = [json.loads(line) for line in (run / "rollouts.jsonl").open()]
    rows, has_control = read_prompts(Path(config["data"]))
    replay, steps, rounds = Replay(config, has_control), [], []
    count, size = config["rollouts"], config["batch-size"]
    for first in range(0, len(lines), count):
        rollouts = [
            replay.measure(rows[place // config["group-size"] % len(rows)], lines[place]["response_ids"])
            for place in range(first, first + count)
        ]
        replay.estimate(list(filter(replay.is_learned, rollouts)))
        clipped, replay.skipped = [], 0
        for start in [*range(0, count, size)] * config["ppo-epochs"]:
            loss, norm, flags = replay.update(list(filter(replay.is_learned, rollouts[start : start + size])))
            steps.append({"loss": loss, "grad_norm": norm})
            replay.schedule.step()
            clipped += flags
        kl = sum(rollout.kl.sum().item() for rollout in rollouts) / count
        rounds.append(
            {
                "reward": sum(rollout.score for rollout in rollouts) / count,
                "kl": kl,
                "kl_coef": replay.kl_coef,
                "entropy": torch.cat([rollout.entropies for rollout in rollouts]).mean().item(),
                "clip_fraction": sum(clipped) / len(clipped),
                "response_length": sum(len(rollout.response) for rollout in rollouts) / count,
                "cut_off": sum(not rollout.finished for rollout in rollouts) / count,
                "skipped_batches": replay.skipped,
                **mean_figures(rollouts),
            }
        )
        if config["kl-target"]:
            replay.kl_coef *= 1 + min(max(kl / config["kl-target"] - 1, -0.2), 0.2) * count / config["kl-horizon"]
    print(json.dumps({"step": steps, "round": rounds}))


if __name__ == "__main__":
    main()
