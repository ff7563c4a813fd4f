//! What surrounds the steps of a run: saving a checkpoint, drawing the report, and working as two processes.

use std::fs::{self, File};
use std::io::Write;
use std::process::Command;

use anyhow::Result;

use crate::limits::disk_seconds;
use crate::prepare::SQL;
use crate::process::{Bench, Cost, MODEL, Peer};
use crate::report::{self, Row, verdict};
use crate::train::{PLAIN, read_metrics};

const SAVING: Peer = Peer { title: "PyTorch", environment: "trl", script: "use.py", target: 2.0 };

/// What a checkpoint of gpt2 adds to a step. The loss is one without a reference model, since the peer holds none.
pub fn checkpoint(bench: &Bench) -> Result<Vec<Row>> {
    println!("checkpoint: {MODEL} with its optimizer, until it is on the disk");
    SQL.prepare(bench, "")?;
    let step = |every: usize| {
        let whole = bench.ours(
            "rlhf-train",
            &format!("--data out.parquet --loss simpo --batch-size 1 --steps 4 {PLAIN} --save-every {every}"),
        )?;
        let saved = fs::read_dir(bench.path("run/checkpoints/step-000004")).into_iter().flatten();
        let bytes = saved.map(|entry| Ok(entry?.metadata()?.len())).sum::<Result<u64>>()?;
        anyhow::Ok((Cost { seconds: read_metrics(bench, "step")?.0, ..whole }, bytes))
    };
    let ((plain, _), (saving, bytes)) = (step(0)?, step(1)?);
    let (seconds, least) = (saving.seconds - plain.seconds, disk_seconds(&bench.path("probe"), bytes)?);
    let limit = format!("the disk's {:.2} GB/s", bytes as f64 / least / 1e9);
    let mut row = Row::bound("checkpoint", Cost { seconds, ..saving }, (least / seconds, limit));
    bench
        .peers_work(&SAVING, &format!("save --model {MODEL}"))?
        .inspect(|&theirs| row.against(&SAVING, theirs));
    Ok(vec![row])
}

/// Of a long run, made by numbering one step's line over and over. It has no peer.
pub fn report(bench: &Bench) -> Result<Vec<Row>> {
    const STEPS: usize = 100_000;
    println!("report: a run of {STEPS} steps");
    SQL.prepare(bench, "")?;
    bench.ours("rlhf-train", &format!("--data out.parquet --batch-size 1 --steps 1 {PLAIN}"))?;
    let path = bench.path("run/metrics.jsonl");
    let line = fs::read_to_string(&path)?;
    let numbered = |step| line.replacen("\"step\":1,", &format!("\"step\":{step},"), 1);
    let mut file = File::create(path)?;
    (1..=STEPS).try_for_each(|step| file.write_all(numbered(step).as_bytes()))?;
    report::line("rlhf-train", bench.ours("rlhf-train", "report run")?, "");
    fs::remove_dir_all(bench.path("run"))?;
    Ok(Vec::new())
}

/// It has no peer, so it is no row of the summary.
pub fn two_processes(bench: &Bench) -> Result<Vec<Row>> {
    println!("two-processes: a DPO step of {MODEL}, batch 16, on one thread each");
    SQL.prepare(bench, "")?;
    let line = format!("--data out.parquet --batch-size 16 --steps 4 --threads 1 {PLAIN}");
    let under_mpi = |line: &str| {
        let mut mpirun = Command::new("mpirun");
        mpirun.args(["-n", "2"]).arg(Bench::program("rlhf-train")?);
        mpirun.env("OMPI_ALLOW_RUN_AS_ROOT", "1").env("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1");
        bench.measure(mpirun, line)
    };
    if under_mpi(&format!("{line} --dry-run")).is_err() {
        println!("  skipped: it needs mpirun, and `make mpi bench`");
        return Ok(Vec::new());
    }
    let timed = |whole: Cost| anyhow::Ok(Cost { seconds: read_metrics(bench, "step")?.0, ..whole });
    let (one, two) = (timed(bench.ours("rlhf-train", &line)?)?, timed(under_mpi(&line)?)?);
    let ratio = one.seconds / two.seconds;
    report::line("one process", one, "");
    report::line("each of two", two, &format!("{ratio:.2}× ({})", verdict(ratio >= 1.7, "1.7×")));
    Ok(Vec::new())
}
