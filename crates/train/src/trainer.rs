//! The one training loop.

use anyhow::{Context, Result, anyhow, bail};
use rlhf_format::{note, say};
use rlhf_ops::cuda::OutOfMemory;
use rlhf_ops::optimizer::Optimizer;
use rlhf_ops::{Gradients, Weights, flops};

use crate::interrupt::Interrupt;
use crate::job::Job;
use crate::method::{Method, Step, Turn};
use crate::progress::Progress;
use crate::report::{self, History};
use crate::reward::RewardFailure;
use crate::run::checkpoint::{Checkpoint, Position, Snapshot, State};
use crate::run::origin::Origin;
use crate::run::{Logs, RunFolder, resume_command};
use crate::schedule;
use crate::settings::binding;

/// This many skipped steps in a row end a run.
const MOST_SKIPPED: usize = 3;

pub struct Trainer<M> {
    job: Job,
    method: M,
    weights: Weights,
    gradients: Gradients,
    optimizer: Optimizer,
    origin: Origin,
    folder: RunFolder,
    logs: Logs,
    page: report::Live,
    progress: Progress,
    interrupt: Interrupt,
    steps: usize,
    position: Position,
    /// Whether the newest checkpoint is of this position.
    is_saved: bool,
}

impl<M: Method> Trainer<M> {
    pub fn start(
        job: Job,
        plan: M::Plan,
        steps: usize,
        resumed: Option<RunFolder>,
        checkpoint: Option<Checkpoint>,
    ) -> Result<Self> {
        let (layout, device) = (job.model.layout(), job.device);
        let mut weights = job.load(&job.repo)?;
        // The method takes its reference before the checkpoint's weights replace the starting ones.
        let mut method = M::start(&job, plan, &weights)?;
        let origin = Origin::of(&job, &weights, method.other_models()?)?;
        checkpoint.iter().try_for_each(|checkpoint| origin.check(&checkpoint.state.origin, &job))?;
        let gradients = Gradients::zeros(layout, device)?;
        let mut optimizer = Optimizer::new(layout, device, job.settings.optimizer.hyperparameters())?;
        if let Some(checkpoint @ Checkpoint { path, state }) = &checkpoint {
            let restored = checkpoint.restore(&job, &mut weights, &mut optimizer);
            let restored = restored.and_then(|tensors| method.restore(&job, &state.method, &tensors));
            restored.with_context(|| format!("cannot resume from {}", path.display()))?;
            job.budget.set(state.budget);
            say(&format!("resume: after step {}", state.position.step));
        }

        let interrupt = Interrupt::watch()?;
        let folder = match resumed {
            Some(folder) => folder.write_config(&job.settings).map(|()| folder)?,
            None => RunFolder::create(&job.settings)?,
        };
        folder.link_data(&job)?;
        say(&format!("run:    {}", folder.path().display()));
        let (position, logs) = match &checkpoint {
            Some(Checkpoint { path, state }) => {
                // The run may have been killed between saving it and these.
                folder.adopt(&job, path)?;
                folder.prune(&state.position, job.settings.run.keep_checkpoints)?;
                (state.position.clone(), Logs::open(&folder, &state.logs, state.elapsed_seconds)?)
            }
            None => (Position::default(), Logs::open(&folder, &Default::default(), 0.0)?),
        };
        let (page, progress) = (report::Live::new(folder.path()), Progress::new(position.step, steps));
        let is_saved = checkpoint.is_some();
        Ok(Self {
            job,
            method,
            weights,
            gradients,
            optimizer,
            origin,
            folder,
            logs,
            page,
            progress,
            interrupt,
            steps,
            position,
            is_saved,
        })
    }

    pub fn run(mut self) -> Result<()> {
        let result = self.all_steps();
        // The weights are sound, and what they have learned may have taken hours.
        if result.as_ref().is_err_and(|error| error.is::<RewardFailure>() || error.is::<OutOfMemory>()) {
            let message = self
                .save()
                .and_then(|()| self.save_merged())
                .map(|()| format!("the run stops early; {}", self.saved_so_far()));
            self.progress.warn(&message.unwrap_or_else(|error| format!("{error:#}")));
        }
        self.progress.clear();
        self.page.finish();
        if result.as_ref().is_err_and(|error| error.chain().any(|cause| cause.is::<std::io::Error>()))
            && !self.is_saved
            && self.folder.has_checkpoint()
        {
            note(&format!(
                "its last checkpoint is whole; to go on from there: {}",
                resume_command(self.folder.path())
            ));
        }
        result?;
        if self.position.step < self.steps {
            bail!("stopped after step {} of {}; {}", self.position.step, self.steps, self.saved_so_far());
        }
        History::read(self.folder.path()).iter().for_each(Progress::sum_up);
        say(&format!("saved the model in {}", self.folder.model_path().display()));
        if self.job.model.has_adapters() {
            say(&format!("saved the adapter in {}", self.folder.adapter_path().display()));
        }
        say(&format!("report: {}", self.page.path().display()));
        Ok(())
    }

    fn saved_so_far(&self) -> String {
        let (model, command) = (self.folder.model_path(), resume_command(self.folder.path()));
        format!("its model so far is saved in {}; to go on: {command}", model.display())
    }

    /// Until the last, or until it is asked to stop.
    fn all_steps(&mut self) -> Result<()> {
        let run = &self.job.settings.run;
        let (eval_every, save_every) = (run.eval_every, run.save_every);
        loop {
            let step = self.position.step;
            let is_last = step == self.steps;
            let is_stopping = !is_last && self.interrupt.is_asked();
            if (is_last || step.is_multiple_of(eval_every)) && !self.position.is_evaluated && !is_stopping {
                self.evaluate()?;
            }
            let is_best = self.position.best.is_some_and(|(best, _)| best == step);
            let is_due =
                save_every > 0 && step > 0 && step.is_multiple_of(save_every) && self.position.skipped == 0;
            // model/ is never ahead of the checkpoints, or resuming would replace it with an earlier one.
            let ends_with_one = is_last && (save_every > 0 || self.folder.has_checkpoint());
            if is_stopping || is_due || ends_with_one || save_every > 0 && is_best {
                self.save()?;
            } else if is_last {
                self.folder.save(&self.snapshot())?;
            }
            if is_last || is_stopping {
                return self.save_merged();
            }
            self.page.refresh();
            self.step(step + 1)?;
        }
    }

    fn snapshot(&self) -> Snapshot<'_> {
        Snapshot {
            job: &self.job,
            weights: &self.weights,
            extra_config: M::extra_config(&self.job),
            step: self.position.step,
        }
    }

    fn save(&mut self) -> Result<()> {
        if self.is_saved {
            return Ok(());
        }
        let (method, arrays) = self.method.state()?;
        let state = State {
            position: self.position.clone(),
            settings: binding(self.job.settings.to_table()?),
            origin: self.origin.clone(),
            updates: self.optimizer.updates,
            budget: (self.job.budget.tokens(), self.job.budget.cache_bytes()),
            logs: self.logs.lengths()?,
            elapsed_seconds: self.logs.elapsed_seconds(),
            method,
        };
        let path = self.folder.save_checkpoint(&self.snapshot(), &self.optimizer, &arrays, &state)?;
        self.is_saved = true;
        self.folder.adopt(&self.job, &path)
    }

    /// Only when the run ends or stops, since it takes as much space as the whole model.
    fn save_merged(&self) -> Result<()> {
        if self.job.model.has_adapters() { self.folder.save_merged(&self.snapshot()) } else { Ok(()) }
    }

    fn step(&mut self, step: usize) -> Result<()> {
        let flops_before = flops::total();
        let turn = Turn {
            job: &self.job,
            weights: &self.weights,
            logs: &self.logs,
            steps_done: step - 1,
            is_last: step == self.steps,
        };
        let batch = self.method.next_batch(turn)?;
        let Step { loss, tokens, is_declined, headline, round, warnings } =
            self.job.budget.fit(|is_again| {
                if is_again {
                    self.gradients.clear()?;
                }
                self.method.learn(turn, &batch, &mut self.gradients)
            })?;
        (self.position.step, self.position.is_evaluated, self.is_saved) = (step, false, false);

        let (norm, rate) =
            (self.gradients.norm()?, schedule::rate(&self.job.settings.optimizer, step, self.steps));
        if is_declined {
            self.gradients.clear()?;
        } else if !(loss.is_finite() && norm.is_finite()) {
            self.gradients.clear()?;
            self.position.skipped += 1;
            self.warn(&format!("step {step} is skipped: its loss or gradient is not finite"))?;
            if self.position.skipped >= MOST_SKIPPED.min(self.steps) {
                return Err(anyhow!(
                    "the loss or its gradient is not finite at step {step}; check the model's weights, or start again with a lower --lr"
                ));
            }
        } else {
            self.position.skipped = 0;
            let most = self.job.settings.optimizer.max_grad_norm;
            let scale = if most > 0.0 { (most / (norm + 1e-6)).min(1.0) } else { 1.0 };
            self.optimizer.step(&mut self.weights, &mut self.gradients, rate, scale)?;
        }

        let flops = (flops::total() - flops_before) as f64;
        let figures =
            [("loss", loss), ("grad_norm", norm), ("lr", rate), ("tokens", tokens as f64), ("flops", flops)];
        let peak = self.job.device.gpu().map(|gpu| ("gpu_bytes", gpu.peak_bytes() as f64));
        self.logs.log("step", step, &figures.into_iter().chain(peak).collect())?;
        round.map_or(Ok(()), |round| self.logs.log("round", step, &round))?;
        warnings.iter().try_for_each(|warning| self.warn(warning))?;
        self.progress.step(step, &[&headline, &figures[..2]].concat());
        Ok(())
    }

    fn warn(&self, message: &str) -> Result<()> {
        self.progress.warn(message);
        self.logs.log_with("warning", self.position.step, &Vec::new(), Some(("message", message)))
    }

    fn evaluate(&mut self) -> Result<()> {
        if self.job.data.held_out.is_none() {
            return Ok(());
        }
        let step = self.position.step;
        self.progress.evaluating();
        let mut evaluation = self.method.evaluate(&self.job, &self.weights)?;
        let rows = ("rows", evaluation.samples.len() as f64);
        self.logs.log("eval", step, &[&evaluation.figures[..], &[rows]].concat())?;
        for (source, figures) in &evaluation.by_source {
            self.logs.log_with("eval_source", step, figures, Some(("source", source)))?;
        }
        evaluation.samples.iter_mut().for_each(|sample| sample.step = step);
        self.logs.add_samples(&evaluation.samples)?;
        self.progress.evaluation(step, &evaluation);
        let merit = evaluation.merit();
        if step > 0 && merit.is_finite() && self.position.best.is_none_or(|(_, best)| merit > best) {
            self.position.best = Some((step, merit));
        }
        (self.position.is_evaluated, self.is_saved) = (true, false);
        Ok(())
    }
}
