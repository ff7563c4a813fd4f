"""Records what `transformers` computes with each model, in 0.safetensors, 1.safetensors and so on.

Every model must load with no weight missing or left over, and tokenize as its origin does.
"""

import argparse
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import transformers as hf
from safetensors.torch import load_file, save_file

NEW_TOKENS = 12
TEXTS = (
    "The film",
    "translate English to German: The house is wonderful.",
    "It is one of the best films of the year, or the worst. I thought that the story was bad, and the ending is",
)
ANSWERS = ("was good", "Das Haus ist wunderbar.", "not as good as the opening, which I loved.")
Row = tuple[torch.Tensor, torch.Tensor | None]


class BartSteps(torch.nn.Module):
    """BART's encoder under a two-class head, for which `transformers` has no class."""

    def __init__(self, bart: Any) -> None:
        super().__init__()
        self.model = torch.nn.ModuleDict({"shared": bart.shared, "encoder": bart.encoder})
        self.classifier = torch.nn.Linear(bart.config.d_model, 2)

    def forward(self, ids: torch.Tensor) -> Any:
        return argparse.Namespace(logits=self.classifier(self.model["encoder"](ids).last_hidden_state))


def load(name: str) -> Any:
    """As the class that its config names. A `BartModel` is a language model unless it has a head for steps."""
    config = hf.AutoConfig.from_pretrained(name)
    is_bart_steps = config.model_type == "bart" and hasattr(config, "step_separator")
    is_bart_language = config.model_type == "bart" and not is_bart_steps
    kind = hf.BartForConditionalGeneration if is_bart_language else getattr(hf, config.architectures[0])
    model, report = kind.from_pretrained(name, output_loading_info=True)
    if is_bart_steps:
        model = BartSteps(model)
        model.load_state_dict(load_file(Path(name) / "model.safetensors"), strict=False)
        report["unexpected_keys"] ^= {"classifier.weight", "classifier.bias"}
        report["missing_keys"] = {key for key in report["missing_keys"] if not key.startswith("decoder.")}
    assert not any(report.values()), report
    return model.double().eval()


def greedy(model: Any, ids: torch.Tensor) -> torch.Tensor:
    """With none of the checkpoint's own settings for generation, and no end token."""
    start = getattr(model.config, "decoder_start_token_id", None)
    model.generation_config = hf.GenerationConfig(max_new_tokens=NEW_TOKENS, decoder_start_token_id=start)
    return model.generate(ids, attention_mask=torch.ones_like(ids))[0, -NEW_TOKENS:]


def observe(model: Any, index: int, ids: torch.Tensor, answer: torch.Tensor | None) -> dict[str, torch.Tensor]:
    """One row's outputs. Adds the gradient of `sum(seed * output)` to the weights'.

    A language model's outputs are log-probabilities: of an encoder-decoder's `answer`, or of every id but the first.
    """
    seen = {"ids": ids[0]}
    if answer is not None:
        seen["answer"] = answer[0]
        output = model(ids, labels=answer).logits[0].log_softmax(-1).gather(1, answer.T)[:, 0]
    elif hasattr(model, "generate"):
        output = model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids.T[1:])[:, 0]
    else:
        output = model(ids).logits[0]
    if hasattr(model, "generate"):
        seen["greedy"] = greedy(model, ids)
    seed = torch.randn(output.shape)
    (seed * output).sum().backward()
    seen |= {"output": output.detach().float(), "seed": seed}
    return {f"{name}.{index}": tensor for name, tensor in seen.items()}


def takes_answers(model: Any) -> bool:
    return hasattr(model, "generate") and model.config.is_encoder_decoder


def record(model: Any, rows: Iterable[Row], path: Path, extra: dict[str, torch.Tensor]) -> None:
    """Writes what `observe` gives for each row, each weight's gradient under its own name, and `extra`."""
    tensors = dict(extra)
    for index, (ids, answer) in enumerate(rows):
        tensors |= observe(model, index, ids, answer)
    tensors |= {name: parameter.grad.float() for name, parameter in model.named_parameters()}
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path)


def tokenize(name: str) -> list[list[list[int]]]:
    tokenizer = hf.AutoTokenizer.from_pretrained(name)
    return [tokenizer(list(texts))["input_ids"] for texts in (TEXTS, ANSWERS)]


def main() -> None:
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("pairs", nargs="+", metavar="ORIGIN=MODEL")
    torch.manual_seed(0)
    for index, pair in enumerate(cli.parse_args().pairs):
        origin, name = pair.split("=")
        model, (texts, answers) = load(name), tokenize(name)
        assert [texts, answers] == tokenize(origin), f"{name} does not tokenize as {origin} does"
        rows = [
            (torch.tensor([ids]), torch.tensor([answer]) if takes_answers(model) else None)
            for ids, answer in zip(texts, answers)
        ]
        record(model, rows, Path(f"{index}.safetensors"), {})


if __name__ == "__main__":
    main()
