//! Users' own files through a chat template, and `inspect`: the whole process, on a small input and a large one.

use std::fs::{self, File};
use std::io::{BufWriter, Write};

use anyhow::{Context, Result};
use flate2::read::MultiGzDecoder;
use serde_json::{Deserializer, Value};

use crate::prepare::{MOST_MB, median};
use crate::process::{Bench, Peer};
use crate::report::{self, Row};

const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
const PEER: Peer = Peer { title: "datasets", environment: "trl", script: "prepare_chats.py", target: 10.0 };
const SIZES: [(&str, usize); 2] = [("small", 0), ("large", 40 << 20)];
/// For memory alone.
const HUGE: usize = 1 << 30;

pub struct Case {
    pub name: &'static str,
    command: &'static str,
    file: &'static str,
    template: &'static str,
}

pub const CASES: [Case; 5] = [
    Case { name: "sft", command: "sft", file: "chat/messages-labelled.json.gz", template: "qwen3_training" },
    Case { name: "sft-tools", command: "sft", file: "chat/tool-calls.json.gz", template: "qwen3_training" },
    Case {
        name: "preference",
        command: "preference",
        file: "preference/hh-rlhf.jsonl.gz",
        template: "llama3_1",
    },
    Case { name: "prompts", command: "prompts", file: "gsm8k/test.jsonl.gz", template: "qwen2_5" },
    Case {
        name: "inspect",
        command: "preference",
        file: "preference/hh-rlhf.jsonl.gz",
        template: "llama3_1",
    },
];

impl Case {
    pub fn run(&self, bench: &Bench) -> Result<Vec<Row>> {
        fs::copy(
            bench.corpus.join(format!("chat-templates/{}.jinja", self.template)),
            bench.path("chat.jinja"),
        )?;
        let prepare = format!(
            "{} --input in.jsonl --model {MODEL} --chat-template chat.jinja --max-length 8192",
            self.command
        );
        let is_inspect = self.name == "inspect";
        let line = if is_inspect { "inspect out.parquet" } else { &prepare };
        let mut rows = Vec::new();
        for (size, bytes) in SIZES {
            println!("{}, {size}: {} rows of {}", self.name, self.write_input(bench, bytes)?, self.file);
            // This also downloads the tokenizer.
            bench.ours("rlhf-data", &prepare)?;
            let cost = median((0..5).map(|_| bench.ours("rlhf-data", line)).collect::<Result<_>>()?)
                .context("it never ran")?;
            let row = rows.push_mut(Row::new(format!("{}, {size}", self.name), "rlhf-data", cost, ""));
            bench.peer(&PEER, line)?.inspect(|(theirs, _)| row.against(&PEER, *theirs));
        }
        if !is_inspect {
            self.write_input(bench, HUGE)?;
            let cost = bench.ours("rlhf-data", &prepare)?;
            report::line("rlhf-data, 1 GB", cost, &report::verdict(cost.peak_mb < MOST_MB, "under 400 MB"));
        }
        Ok(rows)
    }

    /// Writes the file's rows as JSON Lines, as many times as it takes to pass `bytes`, and counts them.
    fn write_input(&self, bench: &Bench, bytes: usize) -> Result<usize> {
        let path = bench.corpus.join(self.file);
        let file = File::open(&path).with_context(|| format!("cannot read {}", path.display()))?;
        let mut rows = Vec::new();
        for value in Deserializer::from_reader(std::io::BufReader::new(MultiGzDecoder::new(file))).into_iter()
        {
            match value? {
                Value::Array(listed) => rows.extend(listed),
                row => rows.push(row),
            }
        }
        let lines = String::from_iter(rows.iter().map(|row| format!("{row}\n")));
        let copies = bytes / lines.len() + 1;
        let mut out = BufWriter::new(File::create(bench.path("in.jsonl"))?);
        (0..copies).try_for_each(|_| out.write_all(lines.as_bytes()))?;
        out.flush()?;
        Ok(copies * rows.len())
    }
}
