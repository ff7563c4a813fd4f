"""The PPO loop an expert would write on `transformers`: `generate`, one scoring pass, then four passes to learn.

Mixed precision on a GPU, fused AdamW, logits only where scored. Every response has exactly --new-tokens tokens.
"""

import argparse
import json
import time
from typing import Any

import torch
import transformers as hf
from rows import read_rows
from train_fast import DEVICE, load, peak_gpu_mb

PASSES, KL_COEF, LAMBDA, CLIP, VALUE_WEIGHT = 4, 0.05, 0.95, 0.2, 0.1


class Loop:
    def __init__(self, name: str, reward_name: str, new_tokens: int) -> None:
        self.tokenizer = hf.AutoTokenizer.from_pretrained(name, padding_side="left")
        self.tokenizer.pad_token = self.tokenizer.eos_token
        self.judge_tokenizer = hf.AutoTokenizer.from_pretrained(reward_name)
        frozen = torch.bfloat16 if DEVICE == "cuda" else torch.float32
        self.judge = hf.AutoModelForSequenceClassification.from_pretrained(reward_name).to(DEVICE, frozen).eval()
        self.policy, self.reference = load("ppo", name), load("ppo", name).to(frozen)
        self.value_head = torch.nn.Linear(self.policy.config.hidden_size, 1, device=DEVICE)
        self.trained = [*self.policy.parameters(), *self.value_head.parameters()]
        self.optimizer = torch.optim.AdamW(self.trained, lr=1e-5, weight_decay=0.0, fused=True)
        self.new_tokens = new_tokens

    def run(self, model: Any, ids: torch.Tensor, mask: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Each response token's log-probability and value."""
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        body = model.base_model(
            ids[:, :-1], attention_mask=mask[:, :-1], position_ids=positions[:, :-1], use_cache=False
        )
        hidden, targets = body[0][:, -self.new_tokens :], ids[:, -self.new_tokens :]
        logits = model.get_output_embeddings()(hidden).flatten(0, 1)
        log_probs = -torch.nn.functional.cross_entropy(logits, targets.flatten(), reduction="none")
        return log_probs.view(targets.shape), self.value_head(hidden)[..., 0].float()

    @torch.no_grad()
    def collect(self, prompts: list[list[int]]) -> list[torch.Tensor]:
        inputs = self.tokenizer.pad({"input_ids": prompts}, return_tensors="pt").to(DEVICE)
        sampling = {"do_sample": True, "top_k": 0, "eos_token_id": None, "pad_token_id": self.tokenizer.pad_token_id}
        ids = self.policy.generate(**inputs, **sampling, max_new_tokens=self.new_tokens)
        mask = torch.nn.functional.pad(inputs["attention_mask"], (0, self.new_tokens), value=1)
        texts = self.tokenizer.batch_decode(ids.tolist(), skip_special_tokens=True)
        judged = self.judge_tokenizer(texts, padding=True, return_token_type_ids=False, return_tensors="pt").to(DEVICE)
        log_probs, values = self.run(self.policy, ids, mask)
        rewards = -KL_COEF * (log_probs - self.run(self.reference, ids, mask)[0])
        rewards[:, -1] += self.judge(**judged).logits.float().softmax(1)[:, 1]
        errors = rewards + torch.nn.functional.pad(values[:, 1:], (0, 1)) - values
        steps = torch.arange(self.new_tokens, device=DEVICE)
        advantages = (errors[:, :, None] * (LAMBDA ** (steps[:, None] - steps)).tril()).sum(1)
        return [ids, mask, log_probs, values, (advantages - advantages.mean()) / advantages.std(), advantages + values]

    def loss(self, ids: torch.Tensor, mask: torch.Tensor, *drawn: torch.Tensor) -> torch.Tensor:
        old_log_probs, old_values, advantages, returns = drawn
        log_probs, values = self.run(self.policy, ids, mask)
        ratios = (log_probs - old_log_probs).exp()
        policy_loss = torch.max(-advantages * ratios, -advantages * ratios.clamp(1 - CLIP, 1 + CLIP))
        near = values.clamp(old_values - CLIP, old_values + CLIP)
        return (policy_loss + VALUE_WEIGHT / 2 * torch.max((values - returns) ** 2, (near - returns) ** 2)).mean()

    def round(self, prompts: list[list[int]], batch_size: int) -> float:
        mixed = torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda")
        with mixed:
            rollouts = self.collect(prompts)
        for start in [*range(0, len(prompts), batch_size)] * PASSES:
            with mixed:
                loss = self.loss(*(tensor[start : start + batch_size] for tensor in rollouts))
            self.optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(self.trained, 1.0)
            self.optimizer.step()
        return loss.item()


def main() -> None:
    cli = argparse.ArgumentParser(description=__doc__)
    for name in ("--data", "--model", "--reward-model"):
        cli.add_argument(name, required=True)
    for name in ("--rollouts", "--batch-size", "--new-tokens", "--rounds"):
        cli.add_argument(name, type=int, required=True)
    args = cli.parse_args()
    loop, ticks = Loop(args.model, args.reward_model, args.new_tokens), []
    prompts = [row["prompt_ids"] for row in read_rows(args.data, args.rounds * args.rollouts)]
    for start in range(0, len(prompts), args.rollouts):
        loop.round(prompts[start : start + args.rollouts], args.batch_size)
        ticks.append(time.perf_counter())
    print(json.dumps({"ticks": ticks, "peak_gpu_mb": peak_gpu_mb()}))


if __name__ == "__main__":
    main()
