//! Preparing data: the whole process, with the tokenizer already downloaded.

use std::fs::File;
use std::io;

use anyhow::{Context, Result};
use flate2::read::MultiGzDecoder;

use crate::process::{Bench, Cost, MODEL, Peer};
use crate::report::{self, Row};

pub const MOST_MB: f64 = 400.0;
const PEERS: [(Peer, usize); 2] = [
    (Peer { title: "datasets", environment: "trl", script: "prepare.py", target: 25.0 }, 1),
    (Peer { title: "polars and gigatoken", environment: "fast", script: "prepare_fast.py", target: 3.0 }, 3),
];

pub struct Case {
    pub name: &'static str,
    command: &'static str,
    file: &'static str,
    copies: usize,
}

pub const IMDB: Case = Case { name: "imdb", command: "prepare imdb", file: "imdb/train.parquet", copies: 1 };
pub const SQL: Case =
    Case { name: "sql", command: "prepare sql", file: "sql-create-context/train.jsonl.gz", copies: 7 };
pub const STEPWISE: Case =
    Case { name: "stepwise", command: "stepwise", file: "stepwise/processbench-steps.jsonl.gz", copies: 20 };
pub const CASES: [Case; 3] = [IMDB, SQL, STEPWISE];
/// These are only prepared for other cases.
pub const REVIEWS: Case = Case { name: "reviews", command: "sft", ..IMDB };
pub const DIALOGUES: Case =
    Case { name: "dialogues", command: "sft", file: "preference/hh-rlhf.jsonl.gz", copies: 1 };
pub const PAIRS: Case = Case { name: "pairs", command: "preference", ..DIALOGUES };
pub const GSM8K: Case =
    Case { name: "gsm8k", command: "prepare gsm8k", file: "gsm8k/train.jsonl.gz", copies: 1 };

impl Case {
    pub fn run(&self, bench: &Bench) -> Result<Row> {
        println!("prepare {}: {} × {}", self.name, self.file, self.copies);
        let input = self.write_input(bench, self.copies)?;
        let flags = format!("--input {input} --model {MODEL} --max-length 1024");
        let ours = |flags: &str| bench.ours("rlhf-data", &format!("{} {flags} --eval-rows 0", self.command));
        let within = |cost: Cost| report::verdict(cost.peak_mb < MOST_MB, "under 400 MB");
        // The first run downloads the tokenizer.
        ours(&flags)?;
        let cost = median((0..5).map(|_| ours(&flags)).collect::<Result<_>>()?).context("it never ran")?;
        let mut row = Row::new(self.name, "rlhf-data", cost, &within(cost));
        for (peer, runs) in PEERS {
            let line = format!("{} {flags} --out theirs.parquet", self.name);
            let runs = (0..runs).filter_map(|_| bench.peer(&peer, &line).transpose()).map(|run| Ok(run?.0));
            median(runs.collect::<Result<_>>()?).inspect(|&theirs| row.against(&peer, theirs));
        }
        let tenfold = ours(&format!("{}{flags}", format!("--input {input} ").repeat(9)))?;
        report::line("rlhf-data, input × 10", tenfold, &within(tenfold));
        Ok(row)
    }

    /// Prepares the file once over, as `out.parquet`.
    pub fn prepare(&self, bench: &Bench, flags: &str) -> Result<()> {
        let input = self.write_input(bench, 1)?;
        bench.ours("rlhf-data", &format!("{} --input {input} --eval-rows 0 {flags}", self.command)).map(drop)
    }

    fn write_input(&self, bench: &Bench, copies: usize) -> Result<&'static str> {
        let path = bench.corpus.join(self.file);
        let is_parquet = self.file.ends_with(".parquet");
        let name = if is_parquet { "in.parquet" } else { "in.jsonl" };
        let mut out = File::create(bench.path(name))?;
        for _ in 0..copies {
            let mut file = File::open(&path).with_context(|| format!("cannot read {}", path.display()))?;
            if is_parquet {
                io::copy(&mut file, &mut out)?
            } else {
                io::copy(&mut MultiGzDecoder::new(file), &mut out)?
            };
        }
        Ok(name)
    }
}

pub fn median(mut costs: Vec<Cost>) -> Option<Cost> {
    costs.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
    costs.get(costs.len() / 2).copied()
}
