"""The loop an expert would write in PyTorch: logits only where scored, fused AdamW and GELU, no trainer.

Run with the `trl` environment, or any with torch and transformers. Causal models; the first step is warm-up.
"""

import argparse
import json
import resource
import time
from typing import Any, TypeAlias

import torch
import torch.nn.functional as F
import transformers as hf
from rows import read_rows
from torch.nn.utils.rnn import pad_sequence

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
IGNORE = -100
Model: TypeAlias = hf.PreTrainedModel
Rows = list[dict[str, list[int]]]


def pad(rows: list[list[int]], value: int) -> torch.Tensor:
    """Right padding, which a causal model needs no mask for."""
    return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_value=value)


def log_probs(model: Model, rows: Rows, sides: list[str]) -> torch.Tensor:
    """Indices are worked out on the host, so that nothing waits for a GPU."""
    ids = pad([row["prompt_ids"] + row[side] for side in sides for row in rows], 0)
    labels = pad([[IGNORE] * (len(row["prompt_ids"]) - 1) + row[side] for side in sides for row in rows], IGNORE)
    scored = (labels != IGNORE).nonzero(as_tuple=True)
    ids, targets, owners, places = (part.to(DEVICE, non_blocking=True) for part in (ids, labels[scored], *scored))
    hidden = model.base_model(ids[:, :-1], use_cache=False)[0][owners, places]
    each = -F.cross_entropy(model.get_output_embeddings()(hidden), targets, reduction="none")
    return torch.zeros(len(ids), device=DEVICE).index_add(0, owners, each).view(len(sides), -1)


def dpo(model: Model, reference: Any, rows: Rows) -> torch.Tensor:
    # A GPU gains more from one pass than it loses to the padding, and a CPU does not.
    passes = [["chosen_ids", "rejected_ids"]] if DEVICE == "cuda" else [["chosen_ids"], ["rejected_ids"]]

    def margin(m: Model) -> torch.Tensor:
        chosen, rejected = torch.cat([log_probs(m, rows, sides) for sides in passes])
        return chosen - rejected

    with torch.no_grad():
        base = margin(reference)
    return -F.logsigmoid(0.1 * (margin(model) - base)).mean()


def prm(model: Model, _: Any, rows: Rows) -> torch.Tensor:
    ids, labels = (
        pad([row[name] for row in rows], value).to(DEVICE) for name, value in [("input_ids", 0), ("labels", IGNORE)]
    )
    return F.cross_entropy(model(ids, use_cache=False).logits.flatten(0, 1), labels.flatten())


def load(method: str, name: str) -> Model:
    config = hf.AutoConfig.from_pretrained(name)
    if getattr(config, "activation_function", None) == "gelu_new":
        config.activation_function = "gelu_pytorch_tanh"
    kind = hf.AutoModelForTokenClassification if method == "prm" else hf.AutoModelForCausalLM
    return kind.from_pretrained(name, config=config, dtype=torch.float32).to(DEVICE).eval()


def peak_gpu_mb() -> float:
    return torch.cuda.max_memory_allocated() / 1e6 if DEVICE == "cuda" else 0.0


def main() -> None:
    methods: dict[str, Any] = {"dpo": dpo, "prm": prm}
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("method", choices=methods)
    cli.add_argument("--data", required=True)
    cli.add_argument("--model", required=True)
    cli.add_argument("--batch-size", type=int, default=16)
    cli.add_argument("--steps", type=int, default=6)
    cli.add_argument("--pieces", type=int, default=1, help="accumulate the gradient over this many parts of a batch")
    cli.add_argument("--bf16", action="store_true", help="mixed precision on a CPU; a GPU always uses it")
    args = cli.parse_args()
    model = load(args.method, args.model)
    reference = load(args.method, args.model) if args.method == "dpo" else None
    if reference is not None and DEVICE == "cuda":
        reference.to(torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, weight_decay=0.0, fused=True)
    rows = read_rows(args.data, args.steps * args.batch_size)
    losses, ticks = [], []
    for start in range(0, len(rows), args.batch_size):
        optimizer.zero_grad()
        loss: Any = 0
        for piece in range(args.pieces):
            with torch.autocast(DEVICE, torch.bfloat16, enabled=args.bf16 or DEVICE == "cuda"):
                part = methods[args.method](
                    model, reference, rows[start + piece : start + args.batch_size : args.pieces]
                )
            (part / args.pieces).backward()
            loss += part.detach() / args.pieces
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
        ticks.append(time.perf_counter())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    step = round((ticks[-1] - ticks[0]) / (len(ticks) - 1), 3)
    print(
        json.dumps(
            {"step_s": step, "peak_rss_mb": peak, "peak_gpu_mb": peak_gpu_mb(), "losses": losses, "ticks": ticks}
        )
    )


if __name__ == "__main__":
    main()
