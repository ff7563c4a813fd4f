"""Trains in plain PyTorch, one unpadded sequence at a time, and prints each step's loss and gradient norm.

Run with the `trl` environment. It matches
`rlhf-train --no-shuffle --schedule constant --warmup 0 --weight-decay 0 --max-grad-norm 1` in float32.
For `prm` and `reward`, pass a --model folder that already has its head, so both sides start equal.
"""

import argparse
import json
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
import transformers as hf
from rows import read_rows

Model: TypeAlias = hf.PreTrainedModel
Row = dict[str, list[int]]
# A summed loss, and how many terms it is to be averaged over.
Term = tuple[torch.Tensor, int]


def log_prob(model: Model, prompt: list[int], completion: list[int]) -> torch.Tensor:
    target = torch.tensor(completion)
    if model.config.is_encoder_decoder:
        logits = model(input_ids=torch.tensor([prompt]), labels=target[None]).logits[0]
    else:
        logits = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
    return -F.cross_entropy(logits, target, reduction="sum")


def dpo(model: Model, reference: Any, row: Row) -> Term:
    def margin(m: Model) -> torch.Tensor:
        return log_prob(m, row["prompt_ids"], row["chosen_ids"]) - log_prob(m, row["prompt_ids"], row["rejected_ids"])

    with torch.no_grad():
        base = margin(reference)
    return -F.logsigmoid(0.1 * (margin(model) - base)), 1


def token_loss(logits: torch.Tensor, wanted: list[int]) -> Term:
    labels = torch.tensor(wanted)
    return F.cross_entropy(logits, labels, reduction="sum"), int((labels != -100).sum())


def prm(model: Model, _: Any, row: Row) -> Term:
    return token_loss(model(torch.tensor([row["input_ids"]])).logits[0], row["labels"])


def sft(model: Model, _: Any, row: Row) -> Term:
    if model.config.is_encoder_decoder:
        start = row["labels"].count(-100)
        return -log_prob(model, row["input_ids"][:start], row["labels"][start:]), len(row["labels"]) - start
    return token_loss(model(torch.tensor([row["input_ids"]])).logits[0, :-1], row["labels"][1:])


def reward(model: Model, _: Any, row: Row) -> Term:
    def score(side: str) -> torch.Tensor:
        return model.score(model.base_model(torch.tensor([row["prompt_ids"] + row[side]]))[0][0, -1])[0]

    return -F.logsigmoid(score("chosen_ids") - score("rejected_ids")), 1


def load(method: str, name: str) -> Model:
    seq2seq = hf.AutoConfig.from_pretrained(name).is_encoder_decoder
    heads = {"prm": hf.AutoModelForTokenClassification, "reward": hf.AutoModelForSequenceClassification}
    kind = heads.get(method, hf.AutoModelForSeq2SeqLM if seq2seq else hf.AutoModelForCausalLM)
    return kind.from_pretrained(name, dtype=torch.float32).eval()


def main() -> None:
    methods: dict[str, Any] = {f.__name__: f for f in (dpo, prm, sft, reward)}
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("method", choices=methods)
    cli.add_argument("--data", required=True)
    cli.add_argument("--model", required=True)
    cli.add_argument("--batch-size", type=int, default=4)
    cli.add_argument("--steps", type=int, default=4)
    cli.add_argument("--lr", type=float, default=1e-5)
    args = cli.parse_args()
    model = load(args.method, args.model)
    reference = load(args.method, args.model) if args.method == "dpo" else None
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, weight_decay=0.0, fused=True)
    rows = read_rows(args.data, args.steps * args.batch_size)
    losses, norms = [], []
    for start in range(0, len(rows), args.batch_size):
        terms = [methods[args.method](model, reference, row) for row in rows[start : start + args.batch_size]]
        loss: Any = sum(total for total, _ in terms) / sum(count for _, count in terms)
        optimizer.zero_grad()
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        optimizer.step()
        losses.append(loss.item())
    print(json.dumps({"losses": losses, "grad_norms": norms}))


if __name__ == "__main__":
    main()
