"""Writes the bundle's rows, each file as Parquet for rlhf-train and as JSON for PyTorch.

Tokens are random with a Zipf-like spread. The lengths are those of the CPU benchmark's rows, and of a Llama's
batch of 16,000 tokens.
"""

import gzip
import json
import random
import sys
from collections.abc import Callable
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

END = 2
Row = dict[str, list[int]]
Span = tuple[int, int]
draw = random.Random(0)


def tokens(length: Span, vocabulary: int) -> list[int]:
    return [2 + int((vocabulary - 3) ** draw.random()) for _ in range(draw.randint(*length))]


def preference(vocabulary: int, prompt: Span, chosen: Span, rejected: Span) -> Row:
    answers = {"chosen_ids": [*tokens(chosen, vocabulary), END], "rejected_ids": [*tokens(rejected, vocabulary), END]}
    return {"prompt_ids": tokens(prompt, vocabulary), **answers}


def stepwise(vocabulary: int, length: Span) -> Row:
    """A step is right when its last token is a common one, which a model can learn."""
    ids = tokens(length, vocabulary)
    is_end = [(len(ids) - 1 - index) % 40 == 0 for index in range(len(ids))]
    return {"input_ids": ids, "labels": [int(token < 100) if ends else -100 for token, ends in zip(ids, is_end)]}


FILES: dict[str, tuple[int, Callable[[], Row]]] = {
    "small-dpo": (200, lambda: preference(1000, (2, 150), (0, 90), (0, 20))),
    "small-prm": (200, lambda: stepwise(1000, (5, 200))),
    "small-ppo": (64, lambda: {"prompt_ids": tokens((1, 90), 1000)}),
    "gpt2-dpo": (1600, lambda: preference(30_000, (25, 63), (10, 35), (0, 0))),
    "gpt2-prm": (800, lambda: stepwise(30_000, (340, 512))),
    "gpt2-ppo": (640, lambda: {"prompt_ids": tokens((2, 7), 30_000)}),
    "llama-dpo": (256, lambda: preference(128_000, (400, 600), (200, 300), (200, 300))),
}


def main() -> None:
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True)
    for name, (count, make) in FILES.items():
        rows = [make() for _ in range(count)]
        pq.write_table(pa.Table.from_pylist(rows), folder / f"{name}.parquet", compression="zstd")
        (folder / f"{name}.json.gz").write_bytes(gzip.compress(json.dumps(rows).encode(), mtime=0))


if __name__ == "__main__":
    main()
