//! `generate`, `score` and `eval`: the work once the models are loaded, and apart from that the start-up.

use std::fs;

use anyhow::{Context, Result};

use crate::limits::Limit;
use crate::prepare::{self, DIALOGUES, GSM8K, PAIRS};
use crate::process::{Bench, Cost, MODEL, Peer, SMOLLM2};
use crate::report::Row;

const PEER: Peer = Peer { title: "transformers", environment: "trl", script: "use.py", target: 2.0 };

pub struct Case {
    pub name: &'static str,
    model: &'static str,
    data: (prepare::Case, &'static str),
    /// What we and the peer both take.
    command: &'static str,
    /// `None` times the whole process.
    limit: Option<Limit>,
}

pub const CASES: &[Case] = &[
    Case {
        name: "start-up",
        model: MODEL,
        data: (GSM8K, "--limit 1"),
        command: "generate --ignore-eos --new-tokens 1",
        limit: None,
    },
    Case {
        name: "generate-1",
        model: SMOLLM2,
        data: (GSM8K, "--limit 1"),
        command: "generate --ignore-eos --new-tokens 128",
        // Each token reads every weight.
        limit: Some(Limit::Memory(128.0 * 134_515_008.0 * 4.0)),
    },
    Case {
        name: "generate-128",
        model: SMOLLM2,
        data: (GSM8K, "--limit 128"),
        command: "generate --ignore-eos --new-tokens 32",
        limit: Some(Limit::MatrixRate),
    },
    Case {
        name: "generate-t5",
        model: "google/flan-t5-small",
        data: (GSM8K, "--limit 128"),
        command: "generate --ignore-eos --new-tokens 32",
        limit: Some(Limit::MatrixRate),
    },
    Case {
        name: "judge",
        model: MODEL,
        data: (PAIRS, "--limit 32 --max-length 384"),
        command: "score --reward judge --reward-model google/flan-t5-base",
        limit: Some(Limit::MatrixRate),
    },
    Case {
        name: "classifier",
        model: MODEL,
        data: (PAIRS, "--limit 128 --max-length 384"),
        command: "score --reward classifier --reward-model distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        limit: Some(Limit::MatrixRate),
    },
    Case {
        name: "reward-model",
        model: SMOLLM2,
        data: (PAIRS, "--limit 32 --max-length 384"),
        command: "score --reward model --reward-model random-reward",
        limit: Some(Limit::MatrixRate),
    },
    Case {
        name: "reward-prm",
        model: SMOLLM2,
        data: (PAIRS, "--limit 32 --max-length 384"),
        command: "score --reward prm --reward-model random-prm",
        limit: Some(Limit::MatrixRate),
    },
    Case {
        name: "eval",
        model: SMOLLM2,
        data: (DIALOGUES, "--limit 32 --max-length 384"),
        command: "eval --eval-new-tokens 0",
        limit: Some(Limit::MatrixRate),
    },
];

impl Case {
    pub fn run(&self, bench: &Bench) -> Result<Row> {
        println!("{}: {}, {}, {}", self.name, self.command, self.model, self.data.1);
        bench.make_models(self.command)?;
        self.data.0.prepare(bench, &format!("--model {} {}", self.model, self.data.1))?;
        let line = format!("{} --data out.parquet --model {}", self.command, self.model);
        let ours = || bench.ours("rlhf-train", &format!("{line} --device cpu"));
        // The first run downloads the models, or reads them from the disk.
        ours()?;
        let Some(limit) = self.limit else {
            let mut row = Row::new(self.name, "rlhf-train", ours()?, "");
            bench.peer(&PEER, &line)?;
            bench.peer(&PEER, &line)?.inspect(|(theirs, _)| row.against(&PEER, *theirs));
            return Ok(row);
        };
        let timed = |_| {
            let (before, whole) = (limit.rate()?, ours()?);
            let printed = fs::read_to_string(bench.path("stderr"))?;
            let numbers = printed.rsplit("took ").next().into_iter().flat_map(str::split_whitespace);
            let [seconds, gigaflop] = *Vec::from_iter(numbers.filter_map(|word| word.parse::<f64>().ok()))
                .first_chunk()
                .context("it gave no time")?;
            Ok((
                Cost { seconds, ..whole },
                limit.share(gigaflop * 1e9, seconds, before.midpoint(limit.rate()?)),
            ))
        };
        // A shared machine's speed can change between a run and the measuring of its limit.
        let mut runs: Vec<_> = (0..3).map(timed).collect::<Result<_>>()?;
        runs.sort_by(|(_, (a, _)), (_, (b, _))| a.total_cmp(b));
        let (cost, share) = runs.swap_remove(1);
        let mut row = Row::bound(self.name, cost, share);
        bench.peers_work(&PEER, &line)?.inspect(|&theirs| row.against(&PEER, theirs));
        Ok(row)
    }
}
