"""The rewards of a run's config, computed with transformers for one response at a time."""

import math
import re
from typing import Any

import torch
import transformers as hf
from chat_template import apply_on_the_fixed_day


def language_model(name: str) -> Any:
    is_encoder_decoder = hf.AutoConfig.from_pretrained(name).is_encoder_decoder
    kind = hf.AutoModelForSeq2SeqLM if is_encoder_decoder else hf.AutoModelForCausalLM
    return kind.from_pretrained(name, dtype=torch.float32).eval()


def predict(model: Any, prompt: list[int], response: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
    """The logits and the last hidden state from which each token of the response is drawn."""
    if model.config.is_encoder_decoder:
        shifted = torch.tensor([[model.config.decoder_start_token_id, *response[:-1]]])
        output = model(torch.tensor([prompt]), decoder_input_ids=shifted, output_hidden_states=True)
        return output.logits[0], output.decoder_hidden_states[-1][0]
    hidden = model.base_model(torch.tensor([prompt + response])).last_hidden_state[0, len(prompt) - 1 : -1]
    return model.lm_head(hidden), hidden


class Classifier:
    def __init__(self, part: dict[str, Any]) -> None:
        self.part, name = part, part["reward-model"]
        self.model = hf.AutoModelForSequenceClassification.from_pretrained(name, dtype=torch.float32).eval()
        self.tokenizer = hf.AutoTokenizer.from_pretrained(name, truncation_side="left")

    def score(self, fields: dict[str, str]) -> tuple[float, dict[str, float]]:
        context = self.model.config.max_position_embeddings
        ids = self.tokenizer(fields["text"], truncation=True, max_length=context, return_tensors="pt")["input_ids"]
        logits = self.model(ids).logits[0]
        numbers = {name: number for number, name in self.model.config.id2label.items()}
        label = self.part["reward-label"]
        outputs = logits if self.part["reward-output"] == "logit" else logits.softmax(-1)
        figures = {"reward_input_cut": float(len(self.tokenizer(fields["text"])["input_ids"]) > context)}
        if fields["control"]:
            figures[f"prob_positive_{fields['control']}"] = logits.softmax(-1)[numbers["POSITIVE"]].item()
        return outputs[int(fields["target"]) if label == "{target}" else numbers[label]].item(), figures


class Judge:
    def __init__(self, part: dict[str, Any], starting_model: str) -> None:
        name = starting_model if part["reward-model"] == "self" else part["reward-model"]
        self.part, self.model, self.tokenizer = part, language_model(name), hf.AutoTokenizer.from_pretrained(name)

    def question(self, fields: dict[str, str], cut: int) -> list[int]:
        kept = {
            "prompt": fields["prompt"][cut:],
            "response": fields["response"][max(0, cut - len(fields["prompt"])) :],
            "text": fields["text"][cut:],
            "target": fields["target"],
        }
        text = re.sub(r"\{(\w+)\}", lambda found: kept[found[1]], self.part["reward-template"])
        if not self.tokenizer.chat_template:
            return self.tokenizer(text)["input_ids"]
        messages = [{"role": "user", "content": text}]
        return apply_on_the_fixed_day(self.tokenizer, messages, add_generation_prompt=True)["input_ids"]

    def score(self, fields: dict[str, str]) -> tuple[float, dict[str, float]]:
        config, new_tokens = self.model.config, self.part.get("reward-new-tokens")
        space = "" if config.is_encoder_decoder or self.tokenizer.chat_template else " "
        words = [self.tokenizer.encode(space + word, add_special_tokens=False) for word in ["Yes", "No"]]
        room = getattr(config, "max_position_embeddings", None) or config.n_positions
        room -= 0 if config.is_encoder_decoder else new_tokens or max(map(len, words))
        cut = next(cut for cut in range(10**6) if len(self.question(fields, cut)) <= room)
        ids, figures = self.question(fields, cut), {"reward_input_cut": float(cut > 0)}
        if self.part["reward-output"] == "verdict":
            reply = self.model.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=new_tokens)[0]
            reply = reply if config.is_encoder_decoder else reply[len(ids) :]
            return float("yes" in self.tokenizer.decode(reply, skip_special_tokens=True).lower()), figures
        both = [predict(self.model, ids, word)[0].log_softmax(-1)[range(len(word)), word].sum() for word in words]
        return torch.stack(both).softmax(0)[0].item(), figures


class RewardModel:
    def __init__(self, part: dict[str, Any]) -> None:
        self.part, name = part, part["reward-model"]
        self.model = hf.AutoModelForSequenceClassification.from_pretrained(name, dtype=torch.float32).eval()
        self.tokenizer = hf.AutoTokenizer.from_pretrained(name)

    def score(self, fields: dict[str, str]) -> tuple[float, dict[str, float]]:
        tokenizer, prompt, response = self.tokenizer, fields["prompt"], fields["response"]
        if tokenizer.chat_template:
            messages = [
                {"role": "user", "content": prompt},
                {"role": "assistant", "content": response.removeprefix(" ")},
            ]
            ids = apply_on_the_fixed_day(tokenizer, messages)["input_ids"]
        else:
            ids = [
                *tokenizer.encode(prompt),
                *tokenizer.encode(response, add_special_tokens=False),
                tokenizer.eos_token_id,
            ]
        return self.model(torch.tensor([ids])).logits.item(), {}


class Steps:
    """`place` is where in the last response its value was earned: in characters, or -1 for its end."""

    def __init__(self, part: dict[str, Any]) -> None:
        self.part, name, self.place = part, part["reward-model"], None
        self.model = hf.AutoModelForTokenClassification.from_pretrained(name, dtype=torch.float32).eval()
        self.tokenizer = hf.AutoTokenizer.from_pretrained(name)

    def score(self, fields: dict[str, str]) -> tuple[float, dict[str, float]]:
        def encode(text: str) -> list[int]:
            return self.tokenizer.encode(text, add_special_tokens=False)

        delimiter, bos = re.escape(self.part["step-delimiter"]), self.tokenizer.bos_token_id
        ids, steps = [bos][: bos is not None] + encode(fields["prompt"]), []
        for step in re.finditer(f"(.*?)(?:({delimiter})|\\Z)", fields["response"], re.DOTALL):
            if step[1].strip():
                ids += encode(step[1]) + encode(self.model.config.step_separator)
                chance = self.model(torch.tensor([ids])).logits[0, -1].softmax(-1)[1].item()
                steps.append((chance, step.end() if step[2] else -1))
        lowest, place = min(steps, key=lambda step: step[0], default=(0.0, None))
        if self.part["step-aggregation"] == "product" and steps:
            lowest, place = math.prod(chance for chance, _ in steps), None
        self.place = place
        return lowest, {"steps": len(steps)}


class Rewards:
    def __init__(self, config: dict[str, Any], has_control: bool) -> None:
        self.tokenizer, self.has_control = hf.AutoTokenizer.from_pretrained(config["model"]), has_control
        self.is_encoder_decoder = hf.AutoConfig.from_pretrained(config["model"]).is_encoder_decoder
        kinds = {"classifier": Classifier, "model": RewardModel, "prm": Steps}
        self.parts = [
            kinds[part["reward"]](part) if part["reward"] in kinds else Judge(part, config["model"])
            for part in config.get("rewards", [config])
        ]

    def rewarded_token(self, response_ids: list[int]) -> int | None:
        """Of the response that was scored last, by a run's only reward."""
        place = getattr(self.parts[0], "place", None)
        if place is None or place < 0:
            return place
        start = self.decode(response_ids)[:place]
        return next(at for at in range(len(response_ids)) if self.decode(response_ids[: at + 1]).startswith(start))

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True)

    @torch.no_grad()
    def score(self, row: dict[str, Any], response_ids: list[int]) -> tuple[float, dict[str, float]]:
        """The reward, and this response's share of each figure that is logged beside it."""
        opening, response = row["prompt_ids"][self.has_control :], self.decode(response_ids)
        text = self.decode(opening + response_ids)
        if self.is_encoder_decoder:
            start = self.decode(opening)
            text = start + (" " if start[-1:].strip() and response[:1].strip() else "") + response
        fields = {
            "prompt": row.get("prompt") or self.decode(row["prompt_ids"]),
            "response": response,
            "text": text,
            "target": row.get("target", ""),
            "control": row["prompt"][0] if self.has_control else "",
        }
        total = 0.0
        figures: dict[str, float] = {}
        for reward in self.parts:
            value, own = reward.score(fields)
            total += reward.part.get("reward-weight", 1) * (value + reward.part.get("reward-offset", 0))
            figures |= {name: max(share, figures.get(name, share)) for name, share in own.items()}
            if name := reward.part.get("reward-name"):
                figures[name] = value
        return total, figures
