//! Times both programs, through their real commands, beside the Python peers in `benches/peers`.

mod chats;
mod prepare;
mod process;
mod report;
mod train;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Parser;

use crate::process::Bench;

/// The matrix rate is measured with the allocator that training has.
#[global_allocator]
static ALLOCATOR: rlhf_ops::Allocator = rlhf_ops::Allocator;

/// Times rlhf-data and rlhf-train beside their Python peers. Run it on an idle machine.
#[derive(Parser)]
struct Options {
    /// Run only these cases: imdb, sql, stepwise, sft, sft-tools, preference, prompts, inspect, dpo, prm, ppo, ppo-top-2, ppo-t5, dpo-smollm2,
    /// sft-smollm2, reward, grpo, dpo-lora
    cases: Vec<String>,
    /// Time only our programs
    #[arg(long)]
    no_peers: bool,
    /// The folder of datasets that docs/benchmarks.md describes
    #[arg(long, env = "RLHF_CORPUS_DIR")]
    corpus: PathBuf,
    /// Where benches/peers/setup put the Python environments
    #[arg(long, env = "PEERS")]
    peers: PathBuf,
}

fn main() -> Result<()> {
    let options = Options::parse();
    let known: Vec<_> = prepare::CASES
        .iter()
        .map(|case| case.name)
        .chain(chats::CASES.iter().map(|case| case.name))
        .chain(train::CASES.iter().map(|case| case.name))
        .collect();
    ensure!(
        options.cases.iter().all(|case| known.contains(&case.as_str())),
        "the cases are {}",
        known.join(", ")
    );
    let is_wanted = |name: &str| options.cases.is_empty() || options.cases.iter().any(|case| case == name);
    rlhf_ops::start_threads(0)?;
    let bench = Bench::new(&options.corpus, (!options.no_peers).then_some(&options.peers))?;
    for case in prepare::CASES.iter().filter(|case| is_wanted(case.name)) {
        case.run(&bench)?;
    }
    for case in chats::CASES.iter().filter(|case| is_wanted(case.name)) {
        case.run(&bench)?;
    }
    for case in train::CASES.iter().filter(|case| is_wanted(case.name)) {
        case.run(&bench)?;
    }
    Ok(())
}
