"""Chat files on datasets + transformers, batched, with the fewest renderings that give the same columns.

Run with the `trl` environment. `sft` needs a template with generation tags, which is the quickest way to a mask.
"""

import argparse
import json
import re
import tempfile
from pathlib import Path
from typing import Any

import datasets
import numpy as np

Batch = dict[str, list[Any]]
Messages = list[dict[str, Any]]
ROLES = {"human": "user", "gpt": "assistant", "observation": "tool", "Human": "user", "Assistant": "assistant"}


def from_sharegpt(turn: dict[str, str]) -> dict[str, Any]:
    if turn["from"] == "function_call":
        return {"role": "assistant", "content": "", "tool_calls": [{"function": json.loads(turn["value"])}]}
    return {"role": ROLES[turn["from"]], "content": turn["value"]}


def from_transcript(text: str) -> Messages:
    _, *parts = re.split(r"\n\n(Human|Assistant):", text)
    return [{"role": ROLES[name], "content": content.strip()} for name, content in zip(parts[::2], parts[1::2])]


def sft(batch: Batch, tok: Any) -> Batch:
    options = {"return_dict": True, "return_assistant_tokens_mask": True}
    if "messages" in batch:
        done = tok.apply_chat_template([m for m, label in zip(batch["messages"], batch["label"]) if label], **options)
        rows = list(zip(done["input_ids"], done["assistant_masks"]))
    else:
        # One call takes one list of tools, so these rows go one at a time.
        rows = []
        for turns, listed in zip(batch["conversations"], batch["tools"]):
            tools = [{"type": "function", "function": tool} for tool in json.loads(listed)] or None
            done = tok.apply_chat_template([from_sharegpt(turn) for turn in turns], tools=tools, **options)
            rows.append((done["input_ids"], done["assistant_masks"]))
    labels = [np.where(mask, ids, -100) for ids, mask in rows]
    return {"input_ids": [ids for ids, _ in rows], "labels": labels}


def preference(batch: Batch, tok: Any) -> Batch:
    chosen, rejected = ([from_transcript(text) for text in batch[side]] for side in ("chosen", "rejected"))
    prompts = tok.apply_chat_template([talk[:-1] for talk in chosen], add_generation_prompt=True, return_dict=False)
    out = {"prompt_ids": prompts}
    for name, talks in (("chosen_ids", chosen), ("rejected_ids", rejected)):
        whole = tok.apply_chat_template(talks, return_dict=False)
        out[name] = [ids[len(prompt) :] for ids, prompt in zip(whole, prompts)]
    return out


def prompts(batch: Batch, tok: Any) -> Batch:
    talks = [[{"role": "user", "content": question}] for question in batch["question"]]
    ids = tok.apply_chat_template(talks, add_generation_prompt=True, return_dict=False)
    return {"prompt": batch["question"], "prompt_ids": ids, "target": batch["answer"]}


def inspect(path: str, cache: str) -> dict[str, Any]:
    rows = datasets.Dataset.from_parquet(path, cache_dir=cache).with_format("arrow")
    lengths = {name: rows[:][name].combine_chunks().value_lengths().to_numpy() for name in rows.column_names}
    return {name: np.histogram(values)[0].tolist() for name, values in lengths.items()}


def main() -> None:
    commands = {f.__name__: f for f in (sft, preference, prompts)}
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("command", choices=[*commands, "inspect"])
    cli.add_argument("file", nargs="?")
    for flag in ("--input", "--model", "--chat-template", "--max-length"):
        cli.add_argument(flag)
    args = cli.parse_args()
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as cache:
        if args.command == "inspect":
            print(json.dumps(inspect(args.file, cache)))
            return
        # Here, so that `inspect` does not pay for loading it.
        from transformers import AutoTokenizer

        tok = AutoTokenizer.from_pretrained(args.model, model_max_length=int(args.max_length))
        tok.chat_template = Path(args.chat_template).read_text()
        rows = datasets.Dataset.from_json(args.input, cache_dir=cache)
        convert = commands[args.command]
        done = rows.map(lambda batch: convert(batch, tok), batched=True, remove_columns=rows.column_names)
        done.to_parquet("theirs.parquet")
    print(json.dumps({"rows": len(done)}))


if __name__ == "__main__":
    main()
