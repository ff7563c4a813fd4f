//! All that a run writes and shows while it works. Of several processes, only the leader has one.

use anyhow::Result;
use rlhf_format::{note, say};

use super::checkpoint::{Checkpoint, Position};
use super::{Logs, RunFolder, resume_command};
use crate::job::Job;
use crate::method::{Evaluation, Figures, Step};
use crate::progress::Progress;
use crate::report::{self, History};

pub struct Recorder {
    pub folder: RunFolder,
    pub logs: Logs,
    pub page: report::Live,
    pub progress: Progress,
}

impl Recorder {
    /// `resumed` is the folder of a run that goes on.
    pub fn open(
        job: &Job,
        steps: usize,
        resumed: Option<RunFolder>,
        checkpoint: Option<&Checkpoint>,
    ) -> Result<Self> {
        let folder = match resumed {
            Some(folder) => folder.write_config(&job.settings).map(|()| folder)?,
            None => RunFolder::create(&job.settings)?,
        };
        folder.link_data(job)?;
        say(&format!("run:    {}", folder.path().display()));
        let (done, logs) = match checkpoint {
            Some(Checkpoint { path, state }) => {
                // The run may have been killed between saving it and these.
                folder.adopt(job, path)?;
                folder.prune(&state.position, job.settings.run.keep_checkpoints)?;
                (state.position.step, Logs::open(&folder, &state.logs, state.elapsed_seconds)?)
            }
            None => (0, Logs::open(&folder, &Default::default(), 0.0)?),
        };
        Ok(Self {
            page: report::Live::new(folder.path()),
            progress: Progress::new(done, steps),
            folder,
            logs,
        })
    }

    /// The first two `figures` go on the progress bar.
    pub fn step(&mut self, step: usize, figures: &Figures, outcome: &Step) -> Result<()> {
        self.logs.log("step", step, figures)?;
        outcome.round.iter().try_for_each(|round| self.logs.log("round", step, round))?;
        outcome.warnings.iter().try_for_each(|warning| self.warn(step, warning))?;
        self.progress.step(step, &[&outcome.headline, &figures[..2]].concat());
        Ok(())
    }

    pub fn warn(&self, step: usize, message: &str) -> Result<()> {
        self.progress.warn(message);
        self.logs.log_with("warning", step, &Vec::new(), Some(("message", message)))
    }

    pub fn evaluation(&self, step: usize, mut evaluation: Evaluation) -> Result<()> {
        let rows = ("rows", evaluation.samples.len() as f64);
        self.logs.log("eval", step, &[&evaluation.figures[..], &[rows]].concat())?;
        for (source, figures) in &evaluation.by_source {
            self.logs.log_with("eval_source", step, figures, Some(("source", source)))?;
        }
        evaluation.samples.iter_mut().for_each(|sample| sample.step = step);
        self.logs.add_samples(&evaluation.samples)?;
        self.progress.evaluation(step, &evaluation);
        Ok(())
    }

    pub fn saved_so_far(&self) -> String {
        let (model, command) = (self.folder.model_path(), resume_command(self.folder.path()));
        format!("its model so far is saved in {}; to go on: {command}", model.display())
    }

    /// Says how the run ended, at `position` and with `result`.
    pub fn close(
        mut self,
        job: &Job,
        (position, steps): (&Position, usize),
        is_saved: bool,
        result: Result<()>,
    ) -> Result<()> {
        self.progress.clear();
        self.page.finish();
        let is_of_disk =
            result.as_ref().is_err_and(|error| error.chain().any(|cause| cause.is::<std::io::Error>()));
        if is_of_disk && !is_saved && self.folder.has_checkpoint() {
            note(&format!(
                "its last checkpoint is whole; to go on from there: {}",
                resume_command(self.folder.path())
            ));
        }
        result?;
        anyhow::ensure!(
            position.step == steps,
            "stopped after step {} of {steps}; {}",
            position.step,
            self.saved_so_far()
        );
        History::read(self.folder.path()).iter().for_each(Progress::sum_up);
        say(&format!("saved the model in {}", self.folder.model_path().display()));
        if job.model.has_adapters() {
            say(&format!("saved the adapter in {}", self.folder.adapter_path().display()));
        }
        say(&format!("report: {}", self.page.path().display()));
        Ok(())
    }
}
