"""Models with random weights: a small one of each family, and some of a published model's shape."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers as hf

SPECIAL = ["[PAD]", "[UNK]", "[END]"]
IDS = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 2}
SMALL = {"vocab_size": 1000, **IDS}
LLAMA = {"hidden_size": 256, "intermediate_size": 600, "num_hidden_layers": 2, "num_attention_heads": 4, **SMALL}
ROPE = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
T5 = {"d_model": 128, "d_ff": 300, "num_layers": 2, "num_heads": 3, "decoder_start_token_id": 0, **SMALL}
BART = {f"{side}_{size}": count for side in ("encoder", "decoder") for size, count in [("layers", 2), ("ffn_dim", 256)]}
LABELS = {"id2label": {0: "NEGATIVE", 1: "POSITIVE"}}

FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "small-gpt2": ("gpt2", {"n_embd": 192, "n_layer": 2, "n_head": 3, **SMALL}),
    "small-llama": ("llama", {"num_key_value_heads": 2, **LLAMA}),
    "small-qwen2": ("qwen2", {"num_key_value_heads": 1, "tie_word_embeddings": True, **LLAMA}),
    "small-qwen3": ("qwen3", {"num_key_value_heads": 2, "head_dim": 128, **LLAMA}),
    "small-t5": ("t5", T5),
    "small-bart": (
        "bart",
        {"d_model": 128, "encoder_attention_heads": 2, "decoder_attention_heads": 2, **BART, **SMALL},
    ),
}
CONFIGS: dict[str, tuple[str, dict[str, Any]]] = {
    **FAMILIES,
    "small-judge": ("bert", {**LLAMA, **LABELS, "initializer_range": 0.1}),
    "gpt2": ("gpt2", IDS),
    "judge": ("distilbert", LABELS),
    "llama": (
        "llama",
        {
            "vocab_size": 128_256,
            "hidden_size": 2048,
            "intermediate_size": 8192,
            "num_hidden_layers": 16,
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
            "max_position_embeddings": 131_072,
            "rope_parameters": {**ROPE, "original_max_position_embeddings": 8192},
            "tie_word_embeddings": True,
            **IDS,
        },
    ),
}


def write_tokenizer(folder: Path, size: int) -> None:
    """A word for each id, spelled the same for every model so that a judge can read a policy's text."""
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    words = {word: index for index, word in enumerate([*SPECIAL, *(f"w{index}" for index in range(3, size))])}
    definition = {
        "version": "1.0",
        "added_tokens": [{"id": words[word], "content": word, "special": True, **flags} for word in SPECIAL],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": words, "unk_token": "[UNK]"},
    }
    roles = dict(zip(["pad_token", "unk_token", "eos_token"], SPECIAL))
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast", **roles}))


def make(name: str, folder: Path, for_steps: bool = False) -> None:
    """With `for_steps` it has a head for a process-reward model, so that both sides start from the same one."""
    family, options = CONFIGS[name]
    config = hf.AutoConfig.for_model(family, **options)
    kind: Any = hf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else hf.AutoModelForCausalLM
    if for_steps or "id2label" in options:
        kind = hf.AutoModelForTokenClassification if for_steps else hf.AutoModelForSequenceClassification
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        kind.from_config(config, dtype=torch.bfloat16 if name == "llama" else torch.float32).save_pretrained(folder)
    write_tokenizer(folder, config.vocab_size)
