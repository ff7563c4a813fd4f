//! The one training loop, which every process runs.

use anyhow::{Context, Result, anyhow, bail, ensure};
use rlhf_format::say;
use rlhf_ops::cluster::end_reading;
use rlhf_ops::cuda::OutOfMemory;
use rlhf_ops::optimizer::Optimizer;
use rlhf_ops::{Gradients, Weights, flops};

use crate::cluster::{self, FailedElsewhere};
use crate::interrupt::Interrupt;
use crate::job::Job;
use crate::launch::Briefing;
use crate::method::{Learned, Method, Turn};
use crate::reward::RewardFailure;
use crate::run::checkpoint::{Checkpoint, Position, Snapshot, State};
use crate::run::origin::Origin;
use crate::run::{Recorder, RunFolder};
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
    /// The leader's.
    recorder: Option<Recorder>,
    interrupt: Interrupt,
    steps: usize,
    position: Position,
    /// Whether the run has a checkpoint, and whether the newest is of this position.
    has_checkpoint: bool,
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
        let layout = job.model.layout();
        let mut weights = job.load(&job.repo)?;
        // The method takes its reference before the checkpoint's weights replace the starting ones.
        let mut method = M::start(&job, plan, &weights)?;
        let origin = Origin::of(&job, &weights, method.other_models()?)?;
        checkpoint.iter().try_for_each(|checkpoint| origin.check(&checkpoint.state.origin, &job))?;
        // All is downloaded, so the other processes can begin.
        if cluster::is_leader() {
            Briefing::send(&job, checkpoint.as_ref())?;
        }
        let run = &job.settings.run;
        let origins = cluster::gather((origin.clone(), steps, run.eval_every, run.save_every))?;
        if let Some(rank) =
            origins.iter().position(|other| *other != origins[0]).filter(|_| cluster::is_leader())
        {
            bail!(
                "process {rank} has other data, another model or another length; every process needs the same files and flags"
            );
        }

        let mut optimizer = Optimizer::new(layout, &mut weights, job.settings.optimizer.hyperparameters())?;
        let gradients = Gradients::zeros(layout, job.device)?;
        if let Some(checkpoint @ Checkpoint { path, state }) = &checkpoint {
            let restored = checkpoint.restore(&job, &mut weights, &mut optimizer);
            let restored = restored.and_then(|tensors| method.restore(&job, &state.method, &tensors));
            restored.with_context(|| format!("cannot resume from {}", path.display()))?;
            job.budget.set(state.budget);
            say(&format!("resume: after step {}", state.position.step));
        }
        let interrupt = Interrupt::watch()?;
        // Nobody is still reading what the leader is about to tidy, and a signal now finds all of them ready.
        cluster::gather(())?;
        let recorder =
            cluster::is_leader().then(|| Recorder::open(&job, steps, resumed, checkpoint.as_ref()));
        Ok(Self {
            recorder: recorder.transpose()?,
            has_checkpoint: checkpoint.is_some(),
            is_saved: checkpoint.is_some(),
            position: checkpoint.map(|checkpoint| checkpoint.state.position).unwrap_or_default(),
            job,
            method,
            weights,
            gradients,
            optimizer,
            origin,
            interrupt,
            steps,
        })
    }

    pub fn run(mut self) -> Result<()> {
        let mut result = self.all_steps();
        // The weights are sound, and what they have learned may have taken hours.
        if let Err(error) = &result
            && (error.is::<RewardFailure>() || error.is::<OutOfMemory>() || error.is::<FailedElsewhere>())
        {
            if !error.is::<FailedElsewhere>() {
                cluster::report_failure(error)?;
            }
            let saved = self.save().and_then(|()| self.save_merged());
            match &self.recorder {
                Some(recorder) => recorder.progress.warn(&saved.map_or_else(
                    |error| format!("{error:#}"),
                    |()| format!("the run stops early; {}", recorder.saved_so_far()),
                )),
                // The leader says what went wrong.
                None => result = saved,
            }
        }
        match self.recorder {
            Some(recorder) => recorder.close(&self.job, (&self.position, self.steps), self.is_saved, result),
            None => result,
        }
    }

    /// Until the last, or until it is asked to stop.
    fn all_steps(&mut self) -> Result<()> {
        let run = &self.job.settings.run;
        let (eval_every, save_every) = (run.eval_every, run.save_every);
        loop {
            let step = self.position.step;
            let is_last = step == self.steps;
            let is_stopping = !is_last && cluster::gather(self.interrupt.is_asked())?.contains(&true);
            if (is_last || step.is_multiple_of(eval_every)) && !self.position.is_evaluated && !is_stopping {
                self.evaluate()?;
            }
            let is_best = self.position.best.is_some_and(|(best, _)| best == step);
            let is_due =
                save_every > 0 && step > 0 && step.is_multiple_of(save_every) && self.position.skipped == 0;
            // model/ is never ahead of the checkpoints, or resuming would replace it with an earlier one.
            let ends_with_one = is_last && (save_every > 0 || self.has_checkpoint);
            if is_stopping || is_due || ends_with_one || save_every > 0 && is_best {
                self.save()?;
            } else if is_last {
                self.write(|recorder, snapshot| recorder.folder.save(snapshot))?;
            }
            if is_last || is_stopping {
                return self.save_merged();
            }
            self.recorder.iter_mut().for_each(|recorder| recorder.page.refresh());
            self.step(step + 1)?;
        }
    }

    /// The leader writes, and the others send it their shares as it reads them.
    fn write<T: Default>(&self, write: impl FnOnce(&Recorder, &Snapshot) -> Result<T>) -> Result<T> {
        let Some(recorder) = &self.recorder else {
            return self.optimizer.serve(&self.weights).map(|()| T::default());
        };
        let Self { job, weights, position: Position { step, .. }, .. } = self;
        let written =
            write(recorder, &Snapshot { job, weights, extra_config: M::extra_config(job), step: *step });
        // The others cannot be told of this failure, so it must not pass for one after which all save together.
        let written =
            written.map_err(|error| if error.is::<OutOfMemory>() { anyhow!("{error:#}") } else { error })?;
        end_reading();
        Ok(written)
    }

    fn save(&mut self) -> Result<()> {
        if self.is_saved {
            return Ok(());
        }
        let path = self.write(|Recorder { folder, logs, .. }, snapshot| {
            let (method, arrays) = self.method.state()?;
            let state = State {
                position: self.position.clone(),
                settings: binding(self.job.settings.to_table()?),
                origin: self.origin.clone(),
                updates: self.optimizer.updates,
                budget: self.job.budget.get(),
                logs: logs.lengths()?,
                elapsed_seconds: logs.elapsed_seconds(),
                method,
            };
            folder.save_checkpoint(snapshot, &self.optimizer, &arrays, &state)
        })?;
        (self.has_checkpoint, self.is_saved) = (true, true);
        self.recorder.iter().try_for_each(|recorder| recorder.folder.adopt(&self.job, &path))
    }

    /// Only when the run ends or stops, since it takes as much space as the whole model.
    fn save_merged(&self) -> Result<()> {
        if self.job.model.has_adapters() {
            self.write(|recorder, snapshot| recorder.folder.save_merged(snapshot))
        } else {
            Ok(())
        }
    }

    fn step(&mut self, step: usize) -> Result<()> {
        let (job, flops_before) = (&self.job, flops::total());
        let logs = self.recorder.as_ref().map(|recorder| &recorder.logs);
        let turn =
            Turn { job, weights: &self.weights, logs, steps_done: step - 1, is_last: step == self.steps };
        let batch = self.method.next_batch(turn)?;
        let shares = job.budget.fit_together(|is_again| {
            if is_again {
                self.gradients.clear()?;
            }
            let learned = self.method.learn(turn, &batch, &mut self.gradients);
            // Also after running out of memory, because the others are waiting.
            self.gradients.add_up()?;
            Ok((learned?, self.gradients.norm()?, (flops::total() - flops_before) as f64))
        })?;
        let learned: Learned = shares.iter().map(|(learned, ..)| *learned).sum();
        let (norm, flops) =
            shares.iter().fold((0f64, 0.0), |(norm, flops), own| (norm.hypot(own.1), flops + own.2));
        let outcome = self.method.conclude(turn, &batch, learned);
        (self.position.step, self.position.is_evaluated, self.is_saved) = (step, false, false);

        let rate = schedule::rate(&job.settings.optimizer, step, self.steps);
        if outcome.is_declined {
            self.gradients.clear()?;
        } else if !(learned.loss.is_finite() && norm.is_finite()) {
            self.gradients.clear()?;
            self.position.skipped += 1;
            // The leader's failure ends the others.
            if let Some(recorder) = &self.recorder {
                recorder
                    .warn(step, &format!("step {step} is skipped: its loss or gradient is not finite"))?;
                ensure!(
                    self.position.skipped < MOST_SKIPPED.min(self.steps),
                    "the loss or its gradient is not finite at step {step}; check the model's weights, or start again with a lower --lr"
                );
            }
        } else {
            self.position.skipped = 0;
            let most = job.settings.optimizer.max_grad_norm;
            let scale = if most > 0.0 { (most / (norm + 1e-6)).min(1.0) } else { 1.0 };
            self.optimizer.step(&mut self.weights, &mut self.gradients, rate, scale)?;
        }

        let (loss, tokens) = (learned.loss, learned.tokens as f64);
        let mut figures =
            vec![("loss", loss), ("grad_norm", norm), ("lr", rate), ("tokens", tokens), ("flops", flops)];
        figures.extend(job.device.gpu().map(|gpu| ("gpu_bytes", gpu.peak_bytes() as f64)));
        self.recorder.iter_mut().try_for_each(|recorder| recorder.step(step, &figures, &outcome))
    }

    fn evaluate(&mut self) -> Result<()> {
        if self.job.data.held_out.is_none() {
            return Ok(());
        }
        let step = self.position.step;
        self.recorder.iter().for_each(|recorder| recorder.progress.evaluating());
        let evaluation = self.method.evaluate(&self.job, &self.weights)?;
        // Machines may round differently, and all must agree on whether to save.
        let merit = cluster::gather(evaluation.merit())?[0];
        self.recorder.as_ref().map_or(Ok(()), |recorder| recorder.evaluation(step, evaluation))?;
        if step > 0 && merit.is_finite() && self.position.best.is_none_or(|(_, best)| merit > best) {
            self.position.best = Some((step, merit));
        }
        (self.position.is_evaluated, self.is_saved) = (true, false);
        Ok(())
    }
}
