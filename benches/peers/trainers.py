"""TRL's trainer for each method, on the rows of a prepared file and with settings named as rlhf-train names them."""

from typing import Any

import datasets
import torch
import transformers as hf
import trl

Settings = dict[str, Any]


def load(method: str, name: str) -> Any:
    """A head that the checkpoint lacks is random."""
    kind, labels = {
        "prm": (hf.AutoModelForTokenClassification, {"num_labels": 2}),
        "reward": (hf.AutoModelForSequenceClassification, {"num_labels": 1}),
    }.get(method, (hf.AutoModelForCausalLM, {}))
    if kind is hf.AutoModelForCausalLM and hf.AutoConfig.from_pretrained(name).is_encoder_decoder:
        kind = hf.AutoModelForSeq2SeqLM
    return kind.from_pretrained(name, dtype=torch.float32, **labels)


def arguments(settings: Settings, folder: str) -> Settings:
    """Its fastest that keep the result: rows in the file's order, and no recomputation."""
    return dict(
        output_dir=folder, per_device_train_batch_size=settings["batch-size"], max_steps=settings["steps"],
        learning_rate=settings["lr"], lr_scheduler_type="constant", optim="adamw_torch_fused",
        activation_checkpointing=False, bf16=settings.get("bf16", False), use_cpu=not torch.cuda.is_available(),
        train_sampling_strategy="sequential", logging_steps=1, save_strategy="no", report_to="none",
        disable_tqdm=True,
    )  # fmt: skip


def as_prepared(trainer: Any) -> Any:
    return type("Prepared", (trainer,), {"_prepare_dataset": lambda self, dataset, *args, **kwargs: dataset})


def sft(model: Any, rows: list[Settings], tok: Any, _: Settings, common: Settings) -> Any:
    data = datasets.Dataset.from_list(rows).select_columns(["input_ids", "labels"])
    return trl.SFTTrainer(
        model, args=trl.SFTConfig(max_length=None, **common), train_dataset=data, processing_class=tok
    )


def prm(model: Any, rows: list[Settings], tok: Any, _: Settings, common: Settings) -> Any:
    from trl.experimental.prm import PRMConfig, PRMTrainer

    data = datasets.Dataset.from_list(rows).select_columns(["input_ids", "labels"])
    return PRMTrainer(model, args=PRMConfig(**common), train_dataset=data, processing_class=tok)


def reward(model: Any, rows: list[Settings], tok: Any, _: Settings, common: Settings) -> Any:
    texts = [{side: row["prompt_ids"] + row[side] for side in ("chosen_ids", "rejected_ids")} for row in rows]
    if not model.config.is_encoder_decoder:
        # transformers scores the last token that is not padding, so padding must end no text.
        endings = {ids[-1] for text in texts for ids in text.values()}
        tok.pad_token = tok.convert_ids_to_tokens(min(set(range(len(tok))) - endings))
    config, data = trl.RewardConfig(max_length=None, **common), datasets.Dataset.from_list(texts)
    return as_prepared(trl.RewardTrainer)(model, args=config, train_dataset=data, processing_class=tok)


def dpo(model: Any, rows: list[Settings], tok: Any, settings: Settings, common: Settings) -> Any:
    loss, wrong = settings.get("loss", "sigmoid"), settings.get("label-smoothing", 0.0)
    if loss in ("simpo", "orpo"):
        return without_reference(model, rows, tok, settings, common)
    # Smoothed sigmoid, (1 - e) L(x) + e L(-x), is this sum of two losses that TRL has.
    weights = {"sigmoid": 2 * (1 - wrong), "robust": 2 * wrong - 1} if wrong else {loss: 1.0}
    weights |= {"sft": settings["sft-weight"]} if "sft-weight" in settings else {}
    config = trl.DPOConfig(
        beta=settings.get("beta", 0.1), loss_type=list(weights), loss_weights=list(weights.values()),
        label_smoothing=wrong, max_length=None, **common,
    )  # fmt: skip
    reference = None if settings.get("lora-rank") else load("dpo", settings["model"])
    data = datasets.Dataset.from_list(rows)
    return as_prepared(trl.DPOTrainer)(model, reference, args=config, train_dataset=data, processing_class=tok)


def without_reference(model: Any, rows: list[Settings], tok: Any, settings: Settings, common: Settings) -> Any:
    from trl.experimental import cpo, orpo

    def tokenize_row(_: Any, feature: Settings, model: Any = None) -> Settings:
        row = rows[int(feature["prompt"])]
        features: Settings = {}
        for side in ("chosen", "rejected"):
            ids = row["prompt_ids"] + row[f"{side}_ids"]
            labels = [-100] * len(row["prompt_ids"]) + row[f"{side}_ids"]
            features |= {f"{side}_input_ids": ids, f"{side}_attention_mask": [1] * len(ids), f"{side}_labels": labels}
        return features

    common = {"beta": settings["beta"], "remove_unused_columns": False, **common}
    if settings["loss"] == "orpo":
        kind, config = orpo.ORPOTrainer, orpo.ORPOConfig(**common)
    else:
        own = {"simpo_gamma": settings.get("simpo-gamma", 0.5), "label_smoothing": settings.get("label-smoothing", 0.0)}
        kind, config = (
            cpo.CPOTrainer,
            cpo.CPOConfig(loss_type="simpo", cpo_alpha=settings.get("sft-weight", 0), **own, **common),
        )
    data = datasets.Dataset.from_list([{"prompt": str(at), "chosen": "a", "rejected": "b"} for at in range(len(rows))])
    prepared = type("Prepared", (kind,), {"tokenize_row": tokenize_row})
    return prepared(model, args=config, train_dataset=data, processing_class=tok)


def grpo(model: Any, rows: list[Settings], tok: Any, settings: Settings, common: Settings) -> Any:
    """`settings` also hold the `reward` function, and may hold a `rollout` function and `generation` options."""
    normalization = settings.get("normalization", "dapo").replace("-", "_")
    is_plain = normalization == "dr_grpo" or settings.get("baseline") == "rloo"
    common = {key: value for key, value in common.items() if key != "train_sampling_strategy"}
    config = trl.GRPOConfig(
        num_generations=settings["group-size"], num_iterations=settings.get("ppo-epochs", 1),
        max_completion_length=settings["new-tokens"], beta=settings["kl-coef"], loss_type=normalization,
        scale_rewards=settings.get("advantage-scaling", "none" if is_plain else "group"),
        epsilon=settings.get("clip", 0.2), epsilon_high=settings.get("clip-high"),
        temperature=settings.get("temperature", 1.0), mask_truncated_completions=settings.get("truncated") == "mask",
        generation_kwargs=settings.get("generation"), disable_dropout=True, shuffle_dataset=False, **common,
    )  # fmt: skip
    data = datasets.Dataset.from_list(rows)
    return trl.GRPOTrainer(
        model, settings["reward"], config, data, processing_class=tok, rollout_func=settings.get("rollout")
    )


METHODS = {method.__name__: method for method in (sft, prm, reward, dpo, grpo)}


def build(model: Any, rows: list[Settings], settings: Settings, folder: str) -> Any:
    tok = hf.AutoTokenizer.from_pretrained(settings["model"])
    tok.pad_token = tok.pad_token or tok.eos_token
    trainer = METHODS[settings["method"]](model, rows, tok, settings, arguments(settings, folder))
    trainer.remove_callback(hf.PrinterCallback)
    return trainer
