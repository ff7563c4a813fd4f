"""Times whole PPO rounds (generate, score, four passes) on TRL's classic trainer, causal or seq2seq.

Run with the `trl-ppo` environment. Every response has exactly --new-tokens tokens, so rounds compare.
"""

import argparse
import json
import resource
import time

import pyarrow.parquet as pq
import torch
import transformers
import trl

REWARD = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def main() -> None:
    cli = argparse.ArgumentParser(description=__doc__)
    cli.add_argument("--data", required=True)
    cli.add_argument("--model", required=True)
    cli.add_argument("--rollouts", type=int, default=32)
    cli.add_argument("--batch-size", type=int, default=16)
    cli.add_argument("--new-tokens", type=int, default=32)
    cli.add_argument("--rounds", type=int, default=2)
    cli.add_argument("--lr", type=float, default=1e-5)
    cli.add_argument("--unfrozen-layers", type=int, help="train only the top layers (GPT-2 only)")
    args = cli.parse_args()
    config = transformers.AutoConfig.from_pretrained(args.model)
    seq2seq = config.is_encoder_decoder
    tok = transformers.AutoTokenizer.from_pretrained(args.model)
    tok.pad_token = tok.pad_token or tok.eos_token
    kind = trl.AutoModelForSeq2SeqLMWithValueHead if seq2seq else trl.AutoModelForCausalLMWithValueHead
    shared = config.n_layer - args.unfrozen_layers if args.unfrozen_layers else None
    settings = trl.PPOConfig(
        batch_size=args.rollouts, mini_batch_size=args.batch_size, learning_rate=args.lr, init_kl_coef=0.05, seed=0
    )
    trainer = trl.PPOTrainer(settings, kind.from_pretrained(args.model), None, tok, num_shared_layers=shared)
    device = trainer.accelerator.device
    judge = transformers.pipeline("text-classification", REWARD, top_k=None, batch_size=args.rollouts, device=device)
    prompts = pq.read_table(args.data, columns=["prompt_ids"])["prompt_ids"].to_pylist()
    sampling = dict(do_sample=True, top_k=0, top_p=1.0, max_new_tokens=args.new_tokens, eos_token_id=None)
    seconds, rewards = [], []
    for index in range(args.rounds):
        started = time.perf_counter()
        queries = [torch.tensor(p, device=device) for p in prompts[index * args.rollouts :][: args.rollouts]]
        eos, tok.eos_token = tok.eos_token, None  # keeps TRL from cutting a response at a sampled EOS
        answers = trainer.generate(
            queries, batch_size=args.rollouts, return_prompt=False, remove_padding=False,
            pad_token_id=tok.pad_token_id, **sampling,
        )  # fmt: skip
        tok.eos_token = eos
        texts = tok.batch_decode([torch.cat(pair) for pair in zip(queries, answers)], skip_special_tokens=True)
        scores = [next(s["score"] for s in row if s["label"] == "POSITIVE") for row in judge(texts)]
        trainer.step(queries, answers, [torch.tensor(s) for s in scores])
        seconds.append(round(time.perf_counter() - started, 2))
        rewards.append(round(sum(scores) / len(scores), 3))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
    print(json.dumps({"round_s": seconds, "peak_rss_mb": peak, "rewards": rewards, "response_tokens": len(answers[0])}))


if __name__ == "__main__":
    main()
