//! Runs one program and measures it.

use std::fs::{self, File};
use std::path::{Path, PathBuf, absolute};
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use tempfile::TempDir;
use wait4::Wait4;

pub const MODEL: &str = "openai-community/gpt2";
pub const SMOLLM2: &str = "HuggingFaceTB/SmolLM2-135M";

pub struct Bench {
    pub corpus: PathBuf,
    environments: PathBuf,
    runs_peers: bool,
    scratch: TempDir,
}

#[derive(Clone, Copy)]
pub struct Cost {
    pub seconds: f64,
    pub peak_mb: f64,
}

/// A script in `benches/peers`, and how many times faster than it we aim to be.
pub struct Peer {
    pub title: &'static str,
    pub environment: &'static str,
    pub script: &'static str,
    pub target: f64,
}

impl Bench {
    pub fn new(corpus: &Path, environments: &Path, runs_peers: bool) -> Result<Self> {
        Ok(Self {
            corpus: absolute(corpus)?,
            environments: absolute(environments)?,
            runs_peers,
            scratch: TempDir::new()?,
        })
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    /// It lies above the folder of examples.
    pub fn program(name: &str) -> Result<PathBuf> {
        Ok(std::env::current_exe()?.with_file_name("..").join(name))
    }

    /// One of our programs, with `line` split at spaces.
    pub fn ours(&self, program: &str, line: &str) -> Result<Cost> {
        self.measure(Command::new(Self::program(program)?), line)
    }

    fn script(&self, environment: &str, name: &str) -> Command {
        let mut command = Command::new(self.environments.join(environment).join("bin/python"));
        command.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("peers").join(name));
        command
    }

    /// Writes each model with random weights that `line` names.
    pub fn make_models(&self, line: &str) -> Result<()> {
        let mut names = line.split_whitespace().filter(|word| word.starts_with("random-"));
        names.try_for_each(|name| self.measure(self.script("trl", "shapes.py"), name).map(drop))
    }

    /// Also returns the JSON that the peer printed.
    pub fn peer(&self, peer: &Peer, line: &str) -> Result<Option<(Cost, Value)>> {
        if !self.runs_peers {
            return Ok(None);
        }
        let cost = self.measure(self.script(peer.environment, peer.script), line)?;
        let printed = fs::read_to_string(self.path("stdout"))?;
        Ok(Some((cost, serde_json::from_str(printed.lines().last().unwrap_or_default())?)))
    }

    /// With the seconds that the peer gave for its work, in place of its whole process's.
    pub fn peers_work(&self, peer: &Peer, line: &str) -> Result<Option<Cost>> {
        let Some((whole, printed)) = self.peer(peer, line)? else { return Ok(None) };
        let seconds =
            printed["work_s"].as_f64().or(printed["step_s"].as_f64()).or(printed["round_s"][1].as_f64());
        Ok(Some(Cost { seconds: seconds.context("the peer gave no time")?, ..whole }))
    }

    pub fn measure(&self, mut command: Command, line: &str) -> Result<Cost> {
        command.args(line.split_whitespace()).current_dir(self.scratch.path());
        command.stdout(File::create(self.path("stdout"))?).stderr(File::create(self.path("stderr"))?);
        let started = Instant::now();
        let usage = command.spawn().with_context(|| format!("cannot run {command:?}"))?.wait4()?;
        let seconds = started.elapsed().as_secs_f64();
        ensure!(usage.status.success(), "{command:?} failed:\n{}", fs::read_to_string(self.path("stderr"))?);
        Ok(Cost { seconds, peak_mb: usage.rusage.maxrss as f64 / f64::from(1 << 20) })
    }
}
