"""The recipes on datasets + transformers, batched and multi-threaded: the usual peer, and the oracle.

Run with the `trl` environment. Rows keep the input's order; nothing is held out.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable, Iterable
from typing import Any

import datasets
import numpy as np
from transformers import AutoConfig, AutoTokenizer

IGNORE = -100
Batch = dict[str, list[Any]]
Recipe = tuple[datasets.Dataset, Callable[[Batch], Batch]]


def imdb(rows: datasets.Dataset, tok: Any, args: argparse.Namespace) -> Recipe:
    """Reviews of over 200 characters, cut to 2..7 tokens; encoder-decoder prompts end in EOS."""
    rng = np.random.default_rng(2023)
    end = [tok.eos_token_id] if AutoConfig.from_pretrained(args.model).is_encoder_decoder else []

    def cut(batch: Batch) -> Batch:
        ids = [t[: rng.choice(range(2, 8))] + end for t in tok(batch["text"], verbose=False)["input_ids"]]
        return {"prompt_ids": ids}

    return rows.filter(lambda b: [len(t) > 200 for t in b["text"]], batched=True), cut


def sql(rows: datasets.Dataset, tok: Any, args: argparse.Namespace) -> Recipe:
    """Prompts of 25..=65 tokens with answers of 10..=35; the rejected answer is empty."""

    def pair(batch: Batch) -> Batch:
        text = [f"context:{c} question:{q} answer:" for c, q in zip(batch["context"], batch["question"])]
        both = zip(encode(tok, text), encode(tok, batch["answer"]))
        kept = [(p, a) for p, a in both if 25 <= len(p) <= 65 and 10 <= len(a) <= 35]
        return {
            "prompt_ids": [p for p, _ in kept],
            "chosen_ids": [a + [tok.eos_token_id] for _, a in kept],
            "rejected_ids": [[tok.eos_token_id]] * len(kept),
        }

    return rows, pair


def stepwise(rows: datasets.Dataset, tok: Any, args: argparse.Namespace) -> Recipe:
    """Each step is followed by the separator, whose last token carries the step's label."""
    separator = encode(tok, ["\n"])[0]
    start = [] if tok.bos_token_id is None else [tok.bos_token_id]

    def join(batch: Batch) -> Batch:
        steps = iter(encode(tok, [step for row in batch["completions"] for step in row]))
        out: Batch = {"input_ids": [], "labels": [], "attention_mask": []}
        for prompt, verdicts in zip(encode(tok, batch["prompt"]), batch["labels"]):
            ids = start + prompt
            labels = [IGNORE] * len(ids)
            for verdict in verdicts:
                step = next(steps) + separator
                ids += step
                labels += [IGNORE] * (len(step) - 1) + [int(verdict)]
            ids, labels = ids[: args.max_length], labels[: args.max_length]
            if any(label != IGNORE for label in labels):
                out["input_ids"].append(ids)
                out["labels"].append(labels)
                out["attention_mask"].append([1] * len(ids))
        return out

    return rows, join


def encode(tok: Any, texts: Iterable[str]) -> list[list[int]]:
    return list(tok(list(texts), add_special_tokens=False, verbose=False)["input_ids"])


def main() -> None:
    recipes = {f.__name__: f for f in (imdb, sql, stepwise)}
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("recipe", choices=recipes)
    cli.add_argument("--input", required=True)
    cli.add_argument("--out", required=True)
    cli.add_argument("--model", default="openai-community/gpt2")
    cli.add_argument("--max-length", type=int, default=2048)
    args = cli.parse_args()
    datasets.disable_progress_bars()
    tok = AutoTokenizer.from_pretrained(args.model)
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as cache:
        read = datasets.Dataset.from_parquet if args.input.endswith(".parquet") else datasets.Dataset.from_json
        rows, transform = recipes[args.recipe](read(args.input, cache_dir=cache), tok, args)
        ids = datasets.List(datasets.Value("int32"))
        columns = {"imdb": ["prompt_ids"], "sql": ["prompt_ids", "chosen_ids", "rejected_ids"]}
        names = columns.get(args.recipe, ["input_ids", "labels", "attention_mask"])
        features = datasets.Features(dict.fromkeys(names, ids))
        done = rows.map(transform, batched=True, remove_columns=rows.column_names, features=features)
        done.to_parquet(args.out)
    print(json.dumps({"rows": len(done), "work_s": round(time.perf_counter() - started, 3)}))


if __name__ == "__main__":
    main()
