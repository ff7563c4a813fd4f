"""Holds rlhf-data to apply_chat_template on the corpus's chat files: PROGRAM CORPUS TOKENIZER [TEMPLATE...].

Prints, for each template and file, the rows that agree and those that the template cannot express.
"""

import gzip
import json
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
import transformers as hf
from chat_template import apply_on_the_fixed_day

Messages = list[dict[str, Any]]
# Read off each template: its group is an assistant's turn, from where generation starts through its end marker.
CHATML = r"<\|im_start\|>assistant\n(.*?<\|im_end\|>)"
MISTRAL = r"(?:\[/INST\]|\[/TOOL_RESULTS\])(.*?</s>)"
DEEPSEEK = r"(?:<｜Assistant｜>|<｜tool▁outputs▁end｜>|(?=\n<｜tool▁call▁begin｜>))(.*?<｜end▁of▁sentence｜>)"
# R1-Distill writes an empty answer after each call, which the assistant never gave.
DEEPSEEK += r"(?:<｜Assistant｜><｜end▁of▁sentence｜>)?"
TURNS = {
    "deepseek": DEEPSEEK,
    "smollm3": CHATML,
    "qwen": CHATML,
    "mistral": MISTRAL,
    "gemma": r"<start_of_turn>model\n(.*?<end_of_turn>)",
    "gptoss": r"<\|start\|>assistant(.*?<\|(?:end|return|call)\|>)",
    "llama3": r"<\|start_header_id\|>assistant<\|end_header_id\|>\n\n(.*?<\|eot_id\|>)",
    "phi3": r"<\|assistant\|>\n(.*?<\|end\|>)",
}
SPECIAL = r"<\|\w+\|>|<｜[\w▁]+｜>|<(?:start|end)_of_turn>|\[/?[A-Z_]{4,}\]|</s>|<s>"
ROLES = {"human": "user", "gpt": "assistant", "observation": "tool", "system": "system"}


def from_sharegpt(turns: Messages, template: str) -> Messages:
    messages: Messages = []
    calls = 0
    for turn in turns:
        if turn["from"] == "function_call":
            function, calls = json.loads(turn["value"]), calls + 1
            if template == "deepseekv3":
                function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
            call = {"id": f"call{calls:05}", "type": "function", "function": function}
            messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        else:
            messages.append({"role": ROLES[turn["from"]], "content": turn["value"]})
            if turn["from"] == "observation":
                messages[-1]["tool_call_id"] = f"call{calls:05}"
    return messages


def from_transcript(text: str) -> Messages:
    _, *parts = re.split(r"\n\n(Human|Assistant):", text)
    roles = ["user" if name == "Human" else "assistant" for name in parts[::2]]
    return [{"role": role, "content": content.strip()} for role, content in zip(roles, parts[1::2])]


def conversations(row: dict[str, Any], template: str) -> list[Messages]:
    """One for a demonstration and two for a pair; none for a row that has nothing to learn."""
    if "messages" in row:
        return [row["messages"]] if row["label"] else []
    if "chosen_messages" in row:
        return [[{"role": m["role"], "content": m["content"][0]["value"]} for m in row[side]] for side in row]
    if "conversations" not in row:
        pair = [from_transcript(row[side]) for side in ("chosen", "rejected")]
        return pair if pair[0][-1]["content"] else []
    endings = [[row[side]] for side in ("chosen", "rejected") if side in row] or [[]]
    return [from_sharegpt(row["conversations"] + ending, template) for ending in endings]


def read(path: Path) -> list[dict[str, Any]]:
    text = (gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()).decode()
    return json.loads(text) if text.startswith("[") else [json.loads(line) for line in text.split("\n") if line]


class Check:
    def __init__(self, program: str, base: str, template: Path) -> None:
        self.program, self.template, self.source = program, template, template.read_text()
        self.turn = re.compile(next(turn for name, turn in TURNS.items() if name in template.name.lower()), re.S)
        self.tokenizer = hf.AutoTokenizer.from_pretrained(base, model_max_length=1 << 30)
        self.tokenizer.add_special_tokens({"bos_token": "<s>", "eos_token": "</s>"})
        self.tokenizer.add_tokens(sorted(set(re.findall(SPECIAL, self.source))), special_tokens=True)
        self.tokenizer.save_pretrained("tokenizer")

    def render(self, messages: Messages, row: dict[str, Any], is_open: bool) -> tuple[str, list[int]] | None:
        """None if the template raises, or leaves out a call."""
        tools = [{"type": "function", "function": tool} for tool in json.loads(row.get("tools", "[]"))] or None
        options = {"tools": tools, "chat_template": self.source, "add_generation_prompt": is_open}
        try:
            text = apply_on_the_fixed_day(self.tokenizer, messages, tokenize=False, **options)
        except Exception:
            return None
        names = [call["function"]["name"] for message in messages for call in message.get("tool_calls", [])]
        if any(name not in "".join(self.turn.findall(text)) for name in names):
            return None
        return text, apply_on_the_fixed_day(self.tokenizer, messages, return_dict=False, **options)

    def decode(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids, clean_up_tokenization_spaces=False))

    def run(self, command: str, path: Path) -> list[int]:
        flags = "--model tokenizer --eval-rows 0 --max-length 100000 --skip-malformed --dropped dropped.jsonl".split()
        line = [self.program, command, "--input", str(path), "--chat-template", str(self.template), *flags]
        done = subprocess.run(line, capture_output=True, text=True)
        assert done.returncode == 0 or "no rows are left" in done.stderr, done.stderr
        ours = iter([] if done.returncode else pq.read_table("out.parquet").to_pylist())
        agreed = refused = 0
        for number, row in enumerate(read(path), 1):
            talks = conversations(row | {"label": True} if command == "prompts" else row, self.template.stem)
            while command == "prompts" and talks[0][-1]["role"] == "assistant":
                talks = [talks[0][:-1]]
            rendered = [self.render(talk, row, command == "prompts") for talk in talks]
            if talks and all(rendered):
                self.compare(next(ours), rendered, talks, f"{self.template.name}, {command} {path.name}, row {number}")
                agreed += 1
            refused += not all(rendered)
        assert next(ours, None) is None, self.template
        assert Path("dropped.jsonl").read_text().count('{"reason":"beyond the chat template"') == refused, self.template
        return [agreed, refused]

    def compare(self, ours: dict[str, Any], rendered: list[Any], talks: list[Messages], place: str) -> None:
        text, ids = rendered[0]
        if "labels" in ours:
            assert ours["input_ids"] == ids, f"{place}\n{self.decode(ours['input_ids'])!r}\n{text!r}"
            assert all(label in (-100, own) for label, own in zip(ours["labels"], ids, strict=True)), place
            learned, turns = self.decode([i for i in ours["labels"] if i != -100]), "".join(self.turn.findall(text))
            assert self.plain(learned) == self.plain(turns), f"{place}\n{learned!r}\n{turns!r}"
        elif "chosen_ids" in ours:
            first = next(at for at, (a, b) in enumerate(zip(*talks)) if a != b)
            earlier = sum(message["role"] == "assistant" for message in talks[0][:first])
            for side, (text, ids) in zip(("chosen_ids", "rejected_ids"), rendered, strict=True):
                assert ours["prompt_ids"] + ours[side] == ids, place
                answer = text[list(self.turn.finditer(text))[earlier].start(1) :]
                # A space or a line break that opens one answer may share a token with the end of the prompt.
                assert self.plain(self.decode(ours[side])).lstrip() == self.plain(answer).lstrip(), place
        else:
            assert ours["prompt_ids"] == ids, place

    def plain(self, text: str) -> str:
        """SentencePiece does not give back the spaces beside a special token."""
        return text.replace(" ", "").replace("▁", "") if "▁a" in self.tokenizer.tokenize(" a") else text


def main() -> None:
    program, corpus, base, *names = sys.argv[1:]
    jobs = [(command, path) for command in ("sft", "prompts") for path in sorted(Path(corpus).glob("chat/*"))]
    jobs += [("preference", path) for path in sorted(Path(corpus).glob("preference/*")) if "pandalm" not in path.name]
    counts = {}
    for template in sorted(Path(corpus).glob("chat-templates/*")):
        if not names or template.stem in names:
            check = Check(program, base, template)
            counts[template.stem] = {f"{command} {path.name}": check.run(command, path) for command, path in jobs}
    print(json.dumps(counts))


if __name__ == "__main__":
    main()
