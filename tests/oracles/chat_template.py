"""Prints what transformers renders, without and with the generation prompt: MODEL MESSAGES_JSON TEMPLATE..."""

import json
import sys
from datetime import datetime
from pathlib import Path
from typing import Any
from unittest import mock

import transformers as hf


def apply_on_the_fixed_day(tokenizer: Any, messages: list[dict[str, Any]], **options: Any) -> Any:
    with mock.patch("transformers.utils.chat_template_utils.datetime") as clock:
        clock.now.return_value = datetime(2025, 1, 1)
        return tokenizer.apply_chat_template(messages, **options)


def main() -> None:
    tokenizer, messages = hf.AutoTokenizer.from_pretrained(sys.argv[1]), json.loads(sys.argv[2])
    texts = [
        apply_on_the_fixed_day(tokenizer, messages, chat_template=source, add_generation_prompt=is_open, tokenize=False)
        for source in [Path(path).read_text() for path in sys.argv[3:]]
        for is_open in [False, True]
    ]
    print(json.dumps(texts))


if __name__ == "__main__":
    main()
