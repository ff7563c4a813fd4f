//! Training: the mean time of a step or a round after the first, on the same rows as the peers.

use std::fs;

use anyhow::{Context, Result};
use rlhf_ops::Bf16Instruction;
use serde_json::Value;

use crate::limits::Limit;
use crate::prepare::{self, DIALOGUES, GSM8K, IMDB, PAIRS, REVIEWS, SQL, STEPWISE};
use crate::process::{Bench, Cost, MODEL, Peer, SMOLLM2};
use crate::report::Row;

pub struct Case {
    pub name: &'static str,
    /// As the peers take it. Empty for those that have only one.
    method: &'static str,
    model: &'static str,
    data: (prepare::Case, &'static str),
    /// What we and the peers both take.
    flags: &'static str,
    /// The event that is timed: a step or a round.
    unit: &'static str,
    our_flags: &'static str,
    is_bf16: bool,
    peers: &'static [Peer],
}

const fn trl(environment: &'static str, script: &'static str, target: f64) -> Peer {
    Peer { title: "TRL", environment, script, target }
}

const fn tuned(target: f64) -> Peer {
    Peer { title: "tuned PyTorch", environment: "trl", script: "train_fast.py", target }
}

pub const PLAIN: &str =
    "--no-shuffle --lr 1e-5 --device cpu --warmup 0 --eval-every 0 --save-every 0 --out run";

const DPO: Case = Case {
    name: "dpo",
    method: "dpo",
    model: MODEL,
    data: (SQL, ""),
    flags: "--batch-size 16 --steps 4",
    unit: "step",
    our_flags: "",
    is_bf16: false,
    peers: &[trl("trl", "train.py", 8.0), tuned(4.0)],
};
const PRM: Case = Case {
    name: "prm",
    method: "prm",
    data: (STEPWISE, "--max-length 512"),
    flags: "--batch-size 8 --steps 4",
    peers: &[trl("trl-prm", "train.py", 3.0), tuned(3.0)],
    ..DPO
};
const PPO: Case = Case {
    name: "ppo",
    method: "",
    data: (IMDB, ""),
    flags: "--rollouts 32 --batch-size 16 --new-tokens 32 --rounds 2",
    unit: "round",
    our_flags: "--preset none --reward classifier --ignore-eos --kl-coef 0.05 \
        --reward-model distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    peers: &[trl("trl-ppo", "ppo.py", 2.5)],
    ..DPO
};
const SFT: Case = Case {
    name: "sft-smollm2",
    method: "sft",
    model: SMOLLM2,
    data: (DIALOGUES, "--max-length 384"),
    flags: "--batch-size 8 --steps 4",
    peers: &[trl("trl", "train.py", 2.5)],
    ..DPO
};

pub const CASES: &[Case] = &[
    DPO,
    Case { name: "dpo-batch-1", flags: "--batch-size 1 --steps 10", peers: &[tuned(2.0)], ..DPO },
    Case { name: "dpo-bf16", is_bf16: true, peers: &[tuned(2.0)], ..DPO },
    Case { name: "dpo-smollm2", model: SMOLLM2, peers: &[tuned(3.0)], ..DPO },
    Case { name: "dpo-mistral", model: "random-mistral", peers: &[tuned(2.0)], ..DPO },
    Case { name: "dpo-qwen2", model: "random-qwen2", peers: &[tuned(2.0)], ..DPO },
    Case { name: "dpo-qwen3", model: "random-qwen3", peers: &[tuned(2.0)], ..DPO },
    Case {
        name: "dpo-lora",
        model: SMOLLM2,
        flags: "--batch-size 16 --lora-rank 16 --steps 4",
        peers: &[trl("trl", "train.py", 4.0)],
        ..DPO
    },
    PRM,
    Case { name: "prm-bf16", is_bf16: true, peers: &[tuned(2.0)], ..PRM },
    PPO,
    Case {
        name: "ppo-top-2",
        flags: "--rollouts 32 --batch-size 16 --new-tokens 32 --rounds 2 --unfrozen-layers 2",
        peers: &[trl("trl-ppo", "ppo.py", 4.0)],
        ..PPO
    },
    Case { name: "ppo-t5", model: "google-t5/t5-small", ..PPO },
    Case {
        name: "ppo-bart",
        model: "facebook/bart-base",
        flags: "--rollouts 16 --batch-size 16 --new-tokens 32 --rounds 2",
        peers: &[trl("trl-ppo", "ppo.py", 2.0)],
        ..PPO
    },
    SFT,
    Case {
        name: "sft-2048",
        data: (REVIEWS, "--where length(text)>9000 --over-long cut --max-length 2048"),
        flags: "--batch-size 1 --steps 3",
        peers: &[trl("trl", "train.py", 2.0)],
        ..SFT
    },
    Case {
        name: "reward",
        method: "reward",
        data: (PAIRS, "--max-length 384"),
        our_flags: "--method reward",
        peers: &[trl("trl", "train.py", 4.0)],
        ..SFT
    },
    Case {
        name: "grpo",
        method: "grpo",
        data: (GSM8K, ""),
        flags: "--batch-size 32 --group-size 8 --new-tokens 32 --kl-coef 0.04 --steps 3",
        our_flags: "--rollouts 32 --reward classifier --ignore-eos \
            --reward-model distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        peers: &[trl("trl", "train.py", 4.0)],
        ..SFT
    },
];

impl Case {
    pub fn run(&self, bench: &Bench) -> Result<Vec<Row>> {
        println!("{}: one {} of {}, {}", self.name, self.unit, self.model, self.flags);
        let instruction = Bf16Instruction::native().filter(|_| self.is_bf16);
        if self.is_bf16 && instruction.is_none() {
            println!("  skipped: this CPU has no AVX512-BF16");
            return Ok(Vec::new());
        }
        Bf16Instruction::choose(instruction);
        let (our_dtype, their_dtype) = if self.is_bf16 { ("--dtype bf16", "--bf16") } else { ("", "") };
        bench.make_models(self.model)?;
        self.data.0.prepare(bench, &format!("--model {} {}", self.model, self.data.1))?;
        let flags = format!("--data out.parquet --model {} {}", self.model, self.flags);
        let before = Limit::MatrixRate.rate()?;
        let whole = bench.ours("rlhf-train", &format!("{flags} {} {our_dtype} {PLAIN}", self.our_flags))?;
        let (rate, (seconds, flops)) =
            (before.midpoint(Limit::MatrixRate.rate()?), read_metrics(bench, self.unit)?);

        let mut row =
            Row::bound(self.name, Cost { seconds, ..whole }, Limit::MatrixRate.share(flops, seconds, rate));
        for peer in self.peers {
            let line = format!("{} {flags} {their_dtype}", self.method);
            bench.peers_work(peer, &line)?.inspect(|&theirs| row.against(peer, theirs));
        }
        Ok(vec![row])
    }
}

/// The seconds and the floating-point operations of one step or round after the first. It removes the run.
pub fn read_metrics(bench: &Bench, unit: &str) -> Result<(f64, f64)> {
    let text = fs::read_to_string(bench.path("run/metrics.jsonl"))?;
    fs::remove_dir_all(bench.path("run"))?;
    let lines: Vec<Value> = text.lines().map(serde_json::from_str).collect::<Result<_, _>>()?;
    let is_unit = |line: &Value| line["event"] == unit;
    let first = lines.iter().position(is_unit).context("the run logged nothing")?;
    let (timed, elapsed) =
        (&lines[first + 1..], |line: &Value| line["elapsed_s"].as_f64().unwrap_or(f64::NAN));
    let count = timed.iter().filter(|line| is_unit(line)).count() as f64;
    let flops: f64 = timed.iter().filter_map(|line| line["flops"].as_f64()).sum();
    Ok(((elapsed(&lines[lines.len() - 1]) - elapsed(&lines[first])) / count, flops / count))
}
