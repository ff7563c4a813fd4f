//! Training: the mean time of a step or a round after the first, on the same rows as the peers.

use std::fs;

use anyhow::{Context, Result};
use rlhf_ops::Device;
use rlhf_ops::flops::matrix_rate;
use serde_json::Value;

use crate::prepare::{self, DIALOGUES, GSM8K, IMDB, PAIRS, SQL, STEPWISE};
use crate::process::{Bench, Cost, MODEL, Peer};
use crate::report::{self, verdict};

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
    peers: &'static [Peer],
}

const fn trl(environment: &'static str, script: &'static str, target: f64) -> Peer {
    Peer { title: "TRL", environment, script, target }
}

const fn tuned(target: f64) -> Peer {
    Peer { title: "tuned PyTorch", environment: "trl", script: "train_fast.py", target }
}

const SMOLLM2: &str = "HuggingFaceTB/SmolLM2-135M";
const PPO: &str = "--preset none --reward classifier --ignore-eos --kl-coef 0.05 \
    --reward-model distilbert/distilbert-base-uncased-finetuned-sst-2-english";

const GRPO: &str = "--rollouts 32 --reward classifier --ignore-eos \
    --reward-model distilbert/distilbert-base-uncased-finetuned-sst-2-english";

pub const CASES: [Case; 10] = [
    Case {
        name: "dpo",
        method: "dpo",
        model: MODEL,
        data: (SQL, ""),
        flags: "--batch-size 16 --steps 4",
        unit: "step",
        our_flags: "",
        peers: &[trl("trl", "train.py", 8.0), tuned(4.0)],
    },
    Case {
        name: "prm",
        method: "prm",
        model: MODEL,
        data: (STEPWISE, "--max-length 512"),
        flags: "--batch-size 8 --steps 4",
        unit: "step",
        our_flags: "",
        peers: &[trl("trl-prm", "train.py", 3.0), tuned(3.0)],
    },
    Case {
        name: "ppo",
        method: "",
        model: MODEL,
        data: (IMDB, ""),
        flags: "--rollouts 32 --batch-size 16 --new-tokens 32 --rounds 2",
        unit: "round",
        our_flags: PPO,
        peers: &[trl("trl-ppo", "ppo.py", 2.5)],
    },
    Case {
        name: "ppo-top-2",
        method: "",
        model: MODEL,
        data: (IMDB, ""),
        flags: "--rollouts 32 --batch-size 16 --new-tokens 32 --rounds 2 --unfrozen-layers 2",
        unit: "round",
        our_flags: PPO,
        peers: &[trl("trl-ppo", "ppo.py", 4.0)],
    },
    Case {
        name: "ppo-t5",
        method: "",
        model: "google-t5/t5-small",
        data: (IMDB, ""),
        flags: "--rollouts 32 --batch-size 16 --new-tokens 32 --rounds 2",
        unit: "round",
        our_flags: PPO,
        peers: &[trl("trl-ppo", "ppo.py", 2.5)],
    },
    Case {
        name: "dpo-smollm2",
        method: "dpo",
        model: SMOLLM2,
        data: (SQL, ""),
        flags: "--batch-size 16 --steps 4",
        unit: "step",
        our_flags: "",
        peers: &[tuned(3.0)],
    },
    Case {
        name: "sft-smollm2",
        method: "sft",
        model: SMOLLM2,
        data: (DIALOGUES, "--max-length 384"),
        flags: "--batch-size 8 --steps 4",
        unit: "step",
        our_flags: "",
        peers: &[trl("trl", "train.py", 2.5)],
    },
    Case {
        name: "reward",
        method: "reward",
        model: SMOLLM2,
        data: (PAIRS, "--max-length 384"),
        flags: "--batch-size 8 --steps 4",
        unit: "step",
        our_flags: "--method reward",
        peers: &[trl("trl", "train.py", 4.0)],
    },
    Case {
        name: "grpo",
        method: "grpo",
        model: SMOLLM2,
        data: (GSM8K, ""),
        flags: "--batch-size 32 --group-size 8 --new-tokens 32 --kl-coef 0.04 --steps 3",
        unit: "step",
        our_flags: GRPO,
        peers: &[trl("trl", "train.py", 4.0)],
    },
    Case {
        name: "dpo-lora",
        method: "dpo",
        model: SMOLLM2,
        data: (SQL, ""),
        flags: "--batch-size 16 --lora-rank 16 --steps 4",
        unit: "step",
        our_flags: "",
        peers: &[trl("trl", "train.py", 4.0)],
    },
];

impl Case {
    pub fn run(&self, bench: &Bench) -> Result<()> {
        println!("train {}, one {}: {}", self.name, self.unit, self.flags);
        self.data.0.prepare(bench, &format!("--model {} {}", self.model, self.data.1))?;
        let flags = format!("--data out.parquet --model {} {}", self.model, self.flags);
        let plain = "--no-shuffle --lr 1e-5 --device cpu --warmup 0 --eval-every 0 --save-every 0 --out run";
        // A shared machine's rate drifts, so it is measured on both sides of the run.
        let before = matrix_rate(Device::Cpu)?;
        let peak_mb = bench.ours("rlhf-train", &format!("{flags} {} {plain}", self.our_flags))?.peak_mb;
        let rate = (before + matrix_rate(Device::Cpu)?) / 2.0;
        let (seconds, flops) = self.read_metrics(bench)?;
        fs::remove_dir_all(bench.path("run"))?;

        let (ours, share) = (Cost { seconds, peak_mb }, flops / seconds / rate);
        let (work, met) = (flops / 1e12, verdict(share >= 0.75, "75%"));
        report::line(
            "rlhf-train",
            ours,
            &format!("{work:.2} TFLOP at {:.0}% of {:.0} GFLOP/s ({met})", 100.0 * share, rate / 1e9),
        );
        let mut least_mb = f64::INFINITY;
        for peer in self.peers {
            let Some((cost, printed)) = bench.peer(peer, &format!("{} {flags}", self.method))? else {
                return Ok(());
            };
            let seconds = printed["step_s"]
                .as_f64()
                .or(printed["round_s"][1].as_f64())
                .context("the peer gave no time")?;
            report::against(peer, Cost { seconds, ..cost }, ours);
            least_mb = least_mb.min(cost.peak_mb);
        }
        let share = peak_mb / least_mb;
        println!("  memory: {:.0}% of the best peer's ({})", 100.0 * share, verdict(share <= 0.75, "75%"));
        Ok(())
    }

    /// The seconds and the floating-point operations of one unit.
    fn read_metrics(&self, bench: &Bench) -> Result<(f64, f64)> {
        let text = fs::read_to_string(bench.path("run/metrics.jsonl"))?;
        let lines: Vec<Value> = text.lines().map(serde_json::from_str).collect::<Result<_, _>>()?;
        let is_unit = |line: &Value| line["event"] == self.unit;
        let first = lines.iter().position(is_unit).context("the run logged nothing")?;
        let (timed, elapsed) =
            (&lines[first + 1..], |line: &Value| line["elapsed_s"].as_f64().unwrap_or(f64::NAN));
        let count = timed.iter().filter(|line| is_unit(line)).count() as f64;
        let flops: f64 = timed.iter().filter_map(|line| line["flops"].as_f64()).sum();
        Ok(((elapsed(&lines[lines.len() - 1]) - elapsed(&lines[first])) / count, flops / count))
    }
}
