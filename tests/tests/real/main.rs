//! Real checkpoints and datasets, against live Python oracles. `make test-real` runs these.

mod chats;
mod families;
mod manual;
mod methods;
mod prepared;
mod runs;
mod trained;

use std::path::Path;

use rlhf_tests::{Run, Scratch, in_project, peer_python};
use serde_json::Value;

const GPT2: &str = "openai-community/gpt2";
const DISTILGPT2: &str = "distilbert/distilgpt2";

fn python(scratch: &Scratch, script: impl AsRef<Path>, line: &str) -> Run {
    let run = scratch.run(peer_python(), "").arg(in_project("").join(script)).real_hub();
    line.split_whitespace().fold(run, Run::arg)
}

#[track_caller]
fn printed(run: Run) -> Value {
    serde_json::from_str(run.ok().stdout.lines().last().unwrap()).unwrap()
}

/// The words that run a recipe, and its file in the corpus.
fn recipe(name: &str) -> (&'static str, &'static str) {
    match name {
        "imdb" => ("prepare imdb", "imdb/train.parquet"),
        "sql" => ("prepare sql", "sql-create-context/train.jsonl.gz"),
        _ => ("stepwise", "stepwise/processbench-steps.jsonl.gz"),
    }
}
