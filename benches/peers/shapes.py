"""Writes a model with random weights and SmolLM2's tokenizer, for a family or a head that has no small checkpoint.

Run with the `trl` environment. The model's name is also its folder's.
"""

import sys
from typing import Any

import torch
import transformers as hf

BASE = "HuggingFaceTB/SmolLM2-135M"


def four_layers(family: str, width: int, inner: int, heads: int, key_heads: int, head_width: int) -> Any:
    return hf.AutoConfig.for_model(
        family, hidden_size=width, intermediate_size=inner, num_attention_heads=heads, num_key_value_heads=key_heads,
        head_dim=head_width, num_hidden_layers=4, vocab_size=49152, tie_word_embeddings=True,
        bos_token_id=0, eos_token_id=0,
    )  # fmt: skip


def with_head(labels: int) -> Any:
    config = hf.AutoConfig.from_pretrained(BASE, num_labels=labels, pad_token_id=0)
    config.update({"step_separator": "\n"})
    return config


MODELS: dict[str, Any] = {
    # The layers of Qwen2.5-0.5B and of Qwen3-0.6B, and Mistral 7B's at a quarter of their width.
    "random-qwen2": lambda: (hf.AutoModelForCausalLM, four_layers("qwen2", 896, 4864, 14, 2, 64)),
    "random-qwen3": lambda: (hf.AutoModelForCausalLM, four_layers("qwen3", 1024, 3072, 16, 8, 128)),
    "random-mistral": lambda: (hf.AutoModelForCausalLM, four_layers("mistral", 1024, 3584, 8, 2, 128)),
    "random-reward": lambda: (hf.AutoModelForSequenceClassification, with_head(1)),
    "random-prm": lambda: (hf.AutoModelForTokenClassification, with_head(2)),
}


def main() -> None:
    name = sys.argv[1]
    kind, config = MODELS[name]()
    torch.manual_seed(0)
    kind.from_config(config, dtype=torch.float32).save_pretrained(name)
    hf.AutoTokenizer.from_pretrained(BASE, pad_token="<|endoftext|>").save_pretrained(name)


if __name__ == "__main__":
    main()
