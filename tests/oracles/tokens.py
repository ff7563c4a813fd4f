"""Prints what each folder's tokenizer makes of a JSON list of texts."""

import json
import sys

from transformers import AutoTokenizer


def observe(folder: str, texts: list[str]) -> dict[str, object]:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(texts)["input_ids"]
    return {"size": len(tokenizer), "ids": ids, "decoded": tokenizer.batch_decode(ids, skip_special_tokens=True)}


print(json.dumps([observe(folder, json.loads(sys.argv[1])) for folder in sys.argv[2:]]))
