"""The fastest pipeline an expert can put together in Python: polars + gigatoken + pyarrow.

Run with the `fast` environment. Byte-level BPE only; writes the same ids as prepare.py.
"""

import argparse
import json
import time
from typing import Any

import awkward as ak
import gigatoken
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
from huggingface_hub import hf_hub_download


def encode(tok: Any, column: pl.Series) -> ak.Array:
    return ak.values_astype(tok.encode_batch(column.to_list()), np.int32)


def repeat(values: list[int], rows: int) -> ak.Array:
    return ak.from_regular(ak.Array(np.tile(np.array(values, np.int32), (rows, 1))))


def imdb(frame: pl.LazyFrame, tok: Any, args: argparse.Namespace) -> dict[str, ak.Array]:
    heads = frame.filter(pl.col("text").str.len_chars() > 200).select(pl.col("text").str.head(200)).collect()
    ids = encode(tok, heads["text"])
    lengths = np.random.default_rng(2023).integers(2, 8, len(ids))
    return {"prompt_ids": ids[ak.local_index(ids) < lengths]}


def sql(frame: pl.LazyFrame, tok: Any, args: argparse.Namespace) -> dict[str, ak.Array]:
    text = frame.select(
        pl.format("context:{} question:{} answer:", "context", "question").alias("p"), "answer"
    ).collect()
    prompt, answer = encode(tok, text["p"]), encode(tok, text["answer"])
    p, a = ak.num(prompt), ak.num(answer)
    keep = (p >= 25) & (p <= 65) & (a >= 10) & (a <= 35)
    eos = repeat([args.eos], int(ak.sum(keep)))
    return {"prompt_ids": prompt[keep], "chosen_ids": ak.concatenate([answer[keep], eos], axis=1), "rejected_ids": eos}


def stepwise(frame: pl.LazyFrame, tok: Any, args: argparse.Namespace) -> dict[str, ak.Array]:
    rows = frame.collect()
    prompt, steps = encode(tok, rows["prompt"]), encode(tok, rows["completions"].explode())
    counts = rows["completions"].list.len().to_numpy().astype(np.int64)
    steps = ak.concatenate([steps, repeat(tok.encode("\n"), len(steps))], axis=1)
    marks = np.full(int(ak.sum(ak.num(steps))), -100, np.int32)
    marks[np.cumsum(ak.to_numpy(ak.num(steps))) - 1] = rows["labels"].explode().to_numpy()
    body = ak.flatten(ak.unflatten(steps, counts), axis=2)
    head = ak.concatenate([repeat([args.bos], len(prompt)), prompt], axis=1)
    ids = ak.concatenate([head, body], axis=1)[:, : args.max_length]
    labels = ak.concatenate([ak.full_like(head, -100), ak.unflatten(marks, ak.num(body))], axis=1)[:, : args.max_length]
    keep = ak.any(labels != -100, axis=1)
    return {"input_ids": ids[keep], "labels": labels[keep], "attention_mask": ak.ones_like(ids[keep])}


def as_list(column: ak.Array) -> pa.ListArray:
    offsets = np.concatenate([[0], np.cumsum(ak.to_numpy(ak.num(column)))]).astype(np.int32)
    return pa.ListArray.from_arrays(offsets, ak.to_numpy(ak.flatten(column)))


def main() -> None:
    recipes = {f.__name__: f for f in (imdb, sql, stepwise)}
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("recipe", choices=recipes)
    cli.add_argument("--input", required=True)
    cli.add_argument("--out", required=True)
    cli.add_argument("--model", default="openai-community/gpt2")
    cli.add_argument("--max-length", type=int, default=2048)
    cli.add_argument("--bos", type=int, default=50256)
    cli.add_argument("--eos", type=int, default=50256)
    args = cli.parse_args()
    with open(hf_hub_download(args.model, "tokenizer.json"), "rb") as file:
        tok = gigatoken.Tokenizer.from_json(file.read())
    started = time.perf_counter()
    scan = pl.scan_parquet if args.input.endswith(".parquet") else pl.scan_ndjson
    table = pa.table({name: as_list(ids) for name, ids in recipes[args.recipe](scan(args.input), tok, args).items()})
    pq.write_table(table, args.out)
    print(json.dumps({"rows": len(table), "work_s": round(time.perf_counter() - started, 3)}))


if __name__ == "__main__":
    main()
