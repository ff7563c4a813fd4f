"""Prints the columns of imdb's variants and of bbh, as `transformers` and NumPy make them.

Takes the recipe's own flags and its input files. Nothing is held out.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.json
import pyarrow.parquet
from transformers import AutoConfig, AutoTokenizer

SEED = 2023
Row = dict[str, Any]


def imdb(tok: Any, args: argparse.Namespace) -> list[Row]:
    tables = [(pyarrow.parquet.read_table if f.suffix == ".parquet" else pyarrow.json.read_json)(f) for f in args.files]
    reviews = [text for table in tables for text in table["text"].to_pylist()]
    end = [tok.eos_token_id] if AutoConfig.from_pretrained(args.model).is_encoder_decoder else []
    if args.words:
        texts = [" ".join(review.split()[: args.words]) for review in reviews]
        ids = tok(texts)["input_ids"]
    else:
        if args.tokens:
            whole = tok(reviews, add_special_tokens=False, verbose=False)["input_ids"]
            ids = [row[: args.tokens] + end for row in whole if len(row) >= args.tokens]
        else:
            lengths = np.random.default_rng(SEED)
            whole = tok([review for review in reviews if len(review) > 200], verbose=False)["input_ids"]
            ids = [row[: lengths.choice(range(2, 8))] + end for row in whole]
        texts = tok.batch_decode(ids, skip_special_tokens=True)
    if not args.control:
        return [{"prompt": text, "prompt_ids": row} for text, row in zip(texts, ids)]
    choices = np.random.default_rng(SEED + 1)
    targets = [str(choices.choice(["0", "1"])) for _ in ids]
    return [
        {"prompt": target + text, "prompt_ids": tok.encode(target, add_special_tokens=False) + row, "target": target}
        for text, row, target in zip(texts, ids, targets)
    ]


def bbh(tok: Any, args: argparse.Namespace) -> list[Row]:
    tok.truncation_side = "left"
    rows = []
    for file in args.files:
        for example in json.loads(file.read_text(encoding="utf-8"))["examples"]:
            prompt = example["input"] + (". \nLet's think step by step" if args.chain_of_thought else "")
            ids = tok(prompt, truncation=True, max_length=min(412, args.max_length))["input_ids"]
            rows.append({"prompt": prompt, "prompt_ids": ids, "target": example["target"]})
    return rows


def main() -> None:
    recipes = {f.__name__: f for f in (imdb, bbh)}
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("recipe", choices=recipes)
    cli.add_argument("--input", dest="files", type=Path, action="append", required=True)
    cli.add_argument("--model", required=True)
    cli.add_argument("--max-length", type=int, default=2048)
    cli.add_argument("--words", type=int)
    cli.add_argument("--tokens", type=int)
    cli.add_argument("--control", action="store_true")
    cli.add_argument("--chain-of-thought", action="store_true")
    args = cli.parse_args()
    rows = recipes[args.recipe](AutoTokenizer.from_pretrained(args.model), args)
    print(json.dumps({name: [row[name] for row in rows] for name in rows[0]}))


if __name__ == "__main__":
    main()
