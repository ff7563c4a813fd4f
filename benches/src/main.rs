//! Times both programs, through their real commands, beside the Python peers in `benches/peers`.

mod chats;
mod limits;
mod prepare;
mod process;
mod report;
mod runs;
mod train;
mod using;

use std::path::PathBuf;

use anyhow::{Result, ensure};
use clap::Parser;

use crate::process::Bench;
use crate::report::Row;

/// The matrix rate is measured with the allocator that training has.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Times rlhf-data and rlhf-train beside their Python peers. Run it on an idle machine.
#[derive(Parser)]
struct Options {
    /// Run only these cases; a wrong name lists them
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

type Case = (&'static str, Box<dyn Fn(&Bench) -> Result<Vec<Row>>>);

fn cases() -> Vec<Case> {
    fn case(name: &'static str, run: impl Fn(&Bench) -> Result<Vec<Row>> + 'static) -> Case {
        (name, Box::new(run))
    }
    let mut cases =
        Vec::from_iter(prepare::CASES.iter().map(|own| case(own.name, |bench| Ok(vec![own.run(bench)?]))));
    cases.extend(chats::CASES.iter().map(|own| case(own.name, |bench| own.run(bench))));
    cases.extend(train::CASES.iter().map(|own| case(own.name, |bench| own.run(bench))));
    cases.extend(using::CASES.iter().map(|own| case(own.name, |bench| Ok(vec![own.run(bench)?]))));
    cases.extend([
        case("checkpoint", runs::checkpoint),
        case("report", runs::report),
        case("two-processes", runs::two_processes),
    ]);
    cases
}

fn main() -> Result<()> {
    if std::env::args().any(|argument| argument == limits::BANDWIDTH) {
        println!("{}", limits::memory_bandwidth());
        return Ok(());
    }
    let (options, mut cases) = (Options::parse(), cases());
    let names = Vec::from_iter(cases.iter().map(|(name, _)| *name));
    ensure!(
        options.cases.iter().all(|case| names.contains(&case.as_str())),
        "the cases are {}",
        names.join(", ")
    );
    cases.retain(|(name, _)| options.cases.is_empty() || options.cases.iter().any(|case| case == name));
    rlhf_ops::start_threads(0)?;
    let bench = Bench::new(&options.corpus, &options.peers, !options.no_peers)?;
    let (mut rows, mut failed) = (Vec::new(), Vec::new());
    // One failure must not cost the hour that the other cases took.
    for (name, run) in cases {
        rlhf_ops::Bf16Instruction::choose(None);
        match run(&bench) {
            Ok(own) => rows.extend(own),
            Err(error) => {
                println!("  FAILED: {error:#}");
                failed.push(name);
                let _ = std::fs::remove_dir_all(bench.path("run"));
            }
        }
    }
    report::summary(rows);
    ensure!(failed.is_empty(), "these cases failed: {}", failed.join(", "));
    Ok(())
}
