"""Loads a saved model with `transformers`, and prints its outputs for each list of ids on standard input.

For a language model these are the log-probabilities of every id but the first; for a token classifier, the logits.
"""

import json
import sys

import torch
import transformers as hf


def main() -> None:
    folder = sys.argv[1]
    is_language = hf.AutoConfig.from_pretrained(folder).architectures[0].endswith("LMHeadModel")
    kind = hf.AutoModelForCausalLM if is_language else hf.AutoModelForTokenClassification
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    tokenizer = hf.AutoTokenizer.from_pretrained(folder)
    outputs, texts = [], []
    for ids in json.load(sys.stdin):
        with torch.no_grad():
            logits = model.eval()(torch.tensor([ids])).logits[0]
        output = logits.log_softmax(-1)[range(len(ids) - 1), ids[1:]] if is_language else logits.flatten()
        outputs.append(output.tolist())
        texts.append(tokenizer.decode(ids, skip_special_tokens=True))
    print(json.dumps({"outputs": outputs, "texts": texts}))


if __name__ == "__main__":
    main()
