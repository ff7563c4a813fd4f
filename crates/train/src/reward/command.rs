//! The user's own program, started once. It reads a line for each batch and answers with a line.

use std::io::{BufRead, BufReader, Read, Write};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel, sync_channel};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use rlhf_ops::Weights;

use super::exchange::excerpt;
use super::process::Process;
use super::settings::needed;
use super::{Exchange, Plan, Reward, RewardSettings, Scores, records};
use crate::job::Job;

const USER: &str = "--reward command";

/// Each pipe has a thread, so that a full one blocks neither the other nor the timeout.
struct Program {
    /// Dropped first, which closes the program's input and lets it end by itself.
    requests: Sender<String>,
    process: Process,
    answers: Receiver<String>,
    timeout: Duration,
}

pub fn plan(settings: &mut RewardSettings) -> Result<Plan> {
    settings.allow(USER, &["command", "timeout"])?;
    let (line, timeout) = (needed(&settings.reward_command, USER, "reward-command")?, settings.timeout());
    let plan = Plan::new(format!("the command `{line}`"), move |_| Program::start(&line, timeout));
    Ok(Plan { reads_other_columns: true, ..plan })
}

impl Program {
    fn start(line: &str, timeout: Duration) -> Result<Self> {
        let (process, mut input, output) = Process::start(line).context("cannot start --reward-command")?;
        let (requests, to_write) = channel::<String>();
        thread::spawn(move || to_write.iter().try_for_each(|request| input.write_all(request.as_bytes())));
        let (read, answers) = sync_channel(1);
        thread::spawn(move || {
            let mut output = BufReader::new(output);
            loop {
                let mut line = Vec::new();
                let count = output.by_ref().take(records::LONGEST_ANSWER as u64).read_until(b'\n', &mut line);
                let line = String::from_utf8_lossy(&line);
                if !matches!(count, Ok(1..)) || (!line.trim().is_empty() && read.send(line.into()).is_err()) {
                    break;
                }
            }
        });
        Ok(Self { requests, process, answers, timeout })
    }
}

impl Reward for Program {
    fn score(&mut self, _: &Job, _: &Weights, batch: &[Exchange]) -> Result<Scores> {
        if let Ok(line) = self.answers.try_recv() {
            bail!(
                "it printed a line that answers nothing; print all but scores to standard error: {}",
                excerpt(&line)
            );
        }
        // If this fails the program has closed its input, and the lack of an answer tells more.
        let _ = self.requests.send(format!("{}\n", records::request(batch)));
        match self.answers.recv_timeout(self.timeout) {
            Ok(line) if line.trim() == "[" => bail!("its answer must be on one line, not indented"),
            Ok(line) => records::scores(&line, str::to_owned).map(Scores::plain),
            Err(RecvTimeoutError::Timeout) => bail!(
                "it timed out: no answer in {} s; flush its output after each line, or raise --reward-timeout",
                self.timeout.as_secs()
            ),
            Err(RecvTimeoutError::Disconnected) => match self.process.ending() {
                Some(status) => bail!("it ended without answering ({status})"),
                None => bail!("it closed its output without answering"),
            },
        }
    }
}
