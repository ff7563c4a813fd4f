"""Times `transformers` at what `rlhf-train generate`, `score` and `eval` do, and PyTorch at saving a checkpoint.

Run with the `trl` environment. Rows are sorted by length before they are batched, so that little is padding.
"""

import argparse
import json
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers as hf
from rows import read_rows
from train_fast import IGNORE, load, pad

Work = Callable[[], Any]
QUESTION = "Q: {} \nA: {} \nIs the answer to this question correct?"


def batches(items: list[Any], size: int, length: Callable[[Any], int] = len) -> Iterator[list[Any]]:
    items = sorted(items, key=length)
    return (items[start : start + size] for start in range(0, len(items), size))


def generate(args: argparse.Namespace, rows: list[dict[str, Any]]) -> Work:
    is_seq2seq = hf.AutoConfig.from_pretrained(args.model).is_encoder_decoder
    kind = hf.AutoModelForSeq2SeqLM if is_seq2seq else hf.AutoModelForCausalLM
    model, tok = kind.from_pretrained(args.model, dtype=torch.float32), hf.AutoTokenizer.from_pretrained(args.model)
    tok.pad_token, tok.padding_side = tok.pad_token or tok.eos_token, "right" if is_seq2seq else "left"
    sampling = {"do_sample": True, "top_k": 0, "min_new_tokens": args.new_tokens, "max_new_tokens": args.new_tokens}

    def work() -> None:
        for batch in batches([row["prompt_ids"] for row in rows], 64):
            tok.batch_decode(model.generate(**tok.pad({"input_ids": batch}, return_tensors="pt"), **sampling))

    return work


def score(args: argparse.Namespace, rows: list[dict[str, Any]]) -> Work:
    is_judge = args.reward == "judge"
    kinds: dict[str, Any] = {"judge": hf.AutoModelForSeq2SeqLM, "prm": hf.AutoModelForTokenClassification}
    kind = kinds.get(args.reward, hf.AutoModelForSequenceClassification)
    model, tok = kind.from_pretrained(args.reward_model), hf.AutoTokenizer.from_pretrained(args.reward_model)
    own = hf.AutoTokenizer.from_pretrained(args.model)

    def work() -> None:
        pairs = [own.batch_decode([row["prompt_ids"], row[side][:-1]]) for row in rows for side in list(row)[1:]]
        for batch in batches(tok([(QUESTION if is_judge else "{}{}").format(*pair) for pair in pairs]).input_ids, 8):
            start = {"decoder_input_ids": torch.zeros(len(batch), 1, dtype=torch.long)} if is_judge else {}
            inputs = tok.pad({"input_ids": batch}, return_tensors="pt")
            # A causal model needs no mask for right padding, and is faster without one.
            plain = {"attention_mask": None, "use_cache": False} if args.reward in ("model", "prm") else {}
            model(**{**inputs, **start, **plain}).logits.softmax(-1)

    return work


def evaluate(args: argparse.Namespace, rows: list[dict[str, Any]]) -> Work:
    model = load("sft", args.model)

    def work() -> None:
        for batch in batches(rows, 8, lambda row: len(row["input_ids"])):
            ids, labels = pad([row["input_ids"] for row in batch], 0), pad([row["labels"] for row in batch], IGNORE)
            scored = labels[:, 1:] != IGNORE
            hidden = model.base_model(ids[:, :-1], use_cache=False)[0][scored]
            F.cross_entropy(model.get_output_embeddings()(hidden), labels[:, 1:][scored])

    return work


def save(args: argparse.Namespace, _: list[dict[str, Any]]) -> Work:
    """As `Trainer` does, and then as far as the disk."""
    model = load("sft", args.model)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    model(torch.tensor([[1, 2]])).logits.sum().backward()
    optimizer.step()
    scratch = tempfile.TemporaryDirectory(dir=".")

    def work() -> None:
        model.save_pretrained(scratch.name)
        torch.save(optimizer.state_dict(), Path(scratch.name, "optimizer.pt"))
        for path in Path(scratch.name).iterdir():
            with path.open("rb") as file:
                os.fsync(file.fileno())

    return work


def main() -> None:
    commands = {"generate": generate, "score": score, "eval": evaluate, "save": save}
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("command", choices=commands)
    for name in ["data", "model", "reward", "reward-model", "eval-new-tokens"]:
        cli.add_argument(f"--{name}")
    cli.add_argument("--new-tokens", type=int)
    cli.add_argument("--ignore-eos", action="store_true", help="it always does")
    args = cli.parse_args()
    work = commands[args.command](args, read_rows(args.data, 1 << 30) if args.data else [])
    started = time.perf_counter()
    with torch.inference_mode():
        work()
    print(json.dumps({"work_s": time.perf_counter() - started}))


if __name__ == "__main__":
    main()
