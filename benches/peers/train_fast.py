"""The loop an expert would write in PyTorch: logits only where scored, fused AdamW and GELU, no trainer.

Run with the `trl` environment, or any with torch and transformers. Causal models; the first step is warm-up.
"""

import argparse
import json
import resource
import time
from typing import Any, TypeAlias

import pyarrow.parquet as pq
import torch
import torch.nn.functional as F
import transformers as hf
from torch.nn.utils.rnn import pad_sequence

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
IGNORE = -100
Model: TypeAlias = hf.PreTrainedModel
Rows = list[dict[str, list[int]]]


def pad(rows: list[list[int]], value: int) -> torch.Tensor:
    """Right padding, which a causal model needs no mask for."""
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=value).to(DEVICE)


def log_probs(model: Model, rows: Rows, side: str) -> torch.Tensor:
    ids = pad([row["prompt_ids"] + row[side] for row in rows], 0)
    labels = pad([[IGNORE] * (len(row["prompt_ids"]) - 1) + row[side] for row in rows], IGNORE)
    scored = labels != IGNORE
    hidden = model.base_model(ids[:, :-1], use_cache=False)[0][scored]
    each = -F.cross_entropy(model.get_output_embeddings()(hidden), labels[scored], reduction="none")
    return torch.zeros(len(rows), device=DEVICE).index_add(0, scored.nonzero()[:, 0], each)


def dpo(model: Model, reference: Any, rows: Rows) -> torch.Tensor:
    def margin(m: Model) -> torch.Tensor:
        return log_probs(m, rows, "chosen_ids") - log_probs(m, rows, "rejected_ids")

    with torch.no_grad():
        base = margin(reference)
    return -F.logsigmoid(0.1 * (margin(model) - base)).mean()


def prm(model: Model, _: Any, rows: Rows) -> torch.Tensor:
    logits = model(pad([row["input_ids"] for row in rows], 0), use_cache=False).logits
    return F.cross_entropy(logits.flatten(0, 1), pad([row["labels"] for row in rows], IGNORE).flatten())


def load(method: str, name: str) -> Model:
    config = hf.AutoConfig.from_pretrained(name)
    if getattr(config, "activation_function", None) == "gelu_new":
        config.activation_function = "gelu_pytorch_tanh"
    kind = hf.AutoModelForTokenClassification if method == "prm" else hf.AutoModelForCausalLM
    return kind.from_pretrained(name, config=config, dtype=torch.float32).to(DEVICE).eval()


def main() -> None:
    methods: dict[str, Any] = {"dpo": dpo, "prm": prm}
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("method", choices=methods)
    cli.add_argument("--data", required=True)
    cli.add_argument("--model", required=True)
    cli.add_argument("--batch-size", type=int, default=16)
    cli.add_argument("--steps", type=int, default=6)
    cli.add_argument("--bf16", action="store_true", help="mixed precision on a CPU; a GPU always uses it")
    args = cli.parse_args()
    model = load(args.method, args.model)
    reference = load(args.method, args.model) if args.method == "dpo" else None
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, weight_decay=0.0, fused=True)
    rows = pq.read_table(args.data).slice(0, args.steps * args.batch_size).to_pylist()
    losses, ticks = [], []
    for start in range(0, len(rows), args.batch_size):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=args.bf16 or DEVICE == "cuda"):
            loss = methods[args.method](model, reference, rows[start : start + args.batch_size])
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
        ticks.append(time.perf_counter())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    step = round((ticks[-1] - ticks[0]) / (len(ticks) - 1), 3)
    print(json.dumps({"step_s": step, "peak_rss_mb": peak, "losses": losses}))


if __name__ == "__main__":
    main()
