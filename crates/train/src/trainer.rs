//! The one training loop.

use std::time::Instant;

use anyhow::{Result, ensure};
use indicatif::HumanCount;
use rlhf_format::{PreparedFile, Split, note, say};
use rlhf_ops::optimizer::Optimizer;
use rlhf_ops::{Gradients, Weights, flops};

use crate::job::Job;
use crate::method::{Method, Outline, Step, Turn};
use crate::report::Report;
use crate::run_folder::RunFolder;
use crate::settings::Settings;
use crate::{memory, schedule};

/// This many skipped steps in a row end a run.
const MOST_SKIPPED: usize = 3;

pub fn train<M: Method>(settings: Settings, file: PreparedFile) -> Result<()> {
    RunFolder::check(&settings)?;
    let task = M::task(&settings);
    let mut job = Job::open(settings, file, task)?;
    let outline = M::plan(&mut job)?;
    job.settings.optimizer.warmup.get_or_insert(schedule::default_warmup(outline.steps));
    announce(&job, &outline);
    if job.settings.run.dry_run {
        say(&format!("memory: about {:.1} GB", memory::estimate(&job, &outline.needs) as f64 / 1e9));
        say("");
        job.settings.to_toml()?.lines().for_each(say);
        return Ok(());
    }

    let weights = job.model.load(&job.repo, job.seed("head", 0))?;
    let method = M::start(&job, &weights)?;
    let folder = RunFolder::create(&job.settings, Instant::now())?;
    say(&format!("run:    {}", folder.path().display()));
    let trainer = Trainer {
        gradients: Gradients::zeros(job.model.layout()),
        optimizer: Optimizer::new(job.model.layout(), job.settings.optimizer.hyperparameters()),
        report: Report::new(outline.steps),
        steps: outline.steps,
        skipped: 0,
        job,
        method,
        weights,
        folder,
    };
    trainer.run()
}

fn announce(job: &Job, outline: &Outline) {
    let (run, layout) = (&job.settings.run, job.model.layout());
    let count = |only_trained: bool| {
        let params =
            layout.entries().iter().map(|entry| entry.param).filter(|param| param.trained || !only_trained);
        HumanCount(params.map(|param| (param.rows * param.cols) as u64).sum())
    };
    say(&format!("method: {} (preset {})", job.settings.method(), run.preset.as_deref().unwrap_or_default()));
    say(&format!("model:  {}, training {} of {} weights", job.repo.name(), count(true), count(false)));
    outline.reward.iter().for_each(|reward| say(&format!("reward: {reward}")));
    let (batch, rows) = (job.settings.optimizer.batch_size, job.data.rows());
    say(&format!(
        "length: {} steps of batch {batch}{}, on {rows} rows",
        outline.steps, outline.length_detail
    ));
    if job.data.file.manifest().is_some_and(|manifest| manifest.split == Split::HeldOut) {
        note(
            "warning: --data names a held-out file, so the rows that were kept from training are trained on",
        );
    } else if run.eval_every > 0 && job.data.held_out.is_none() {
        note("no held-out file lies beside the data, so nothing is evaluated");
    }
}

struct Trainer<M> {
    job: Job,
    method: M,
    weights: Weights,
    gradients: Gradients,
    optimizer: Optimizer,
    folder: RunFolder,
    report: Report,
    steps: usize,
    skipped: usize,
}

impl<M: Method> Trainer<M> {
    fn run(mut self) -> Result<()> {
        let run = &self.job.settings.run;
        let (eval_every, save_every) = (run.eval_every, run.save_every);
        let extra_config = M::extra_config(&self.job);
        self.evaluate(0)?;
        for step in 1..self.steps {
            self.step(step)?;
            if step.is_multiple_of(save_every) && self.skipped == 0 {
                self.folder.save_model(&self.job, &self.weights, &extra_config)?;
            }
            if step.is_multiple_of(eval_every) {
                self.evaluate(step)?;
            }
        }
        self.step(self.steps)?;
        let model = self.folder.save_model(&self.job, &self.weights, &extra_config)?;
        self.evaluate(self.steps)?;
        self.report.finish();
        say(&format!("saved the model in {}", model.display()));
        Ok(())
    }

    fn step(&mut self, step: usize) -> Result<()> {
        let flops_before = flops::total();
        let turn = Turn {
            job: &self.job,
            weights: &self.weights,
            folder: &self.folder,
            is_last: step == self.steps,
        };
        let Step { loss, tokens, headline, round } = self.method.step(turn, &mut self.gradients)?;

        let settings = &self.job.settings.optimizer;
        let (norm, rate) = (self.gradients.norm(), schedule::rate(settings, step, self.steps));
        if !(loss.is_finite() && norm.is_finite()) {
            self.gradients.clear();
            self.skipped += 1;
            ensure!(
                self.skipped < MOST_SKIPPED.min(self.steps),
                "the loss or its gradient is not finite at step {step}; check the model's weights, or lower --lr"
            );
            self.report.warn(&format!("step {step} is skipped: its loss or gradient is not finite"));
        } else if tokens > 0 {
            self.skipped = 0;
            let scale = if settings.max_grad_norm > 0.0 {
                (settings.max_grad_norm / (norm + 1e-6)).min(1.0)
            } else {
                1.0
            };
            self.optimizer.step(&mut self.weights, &mut self.gradients, rate, scale);
        }

        let flops = (flops::total() - flops_before) as f64;
        let figures =
            [("loss", loss), ("grad_norm", norm), ("lr", rate), ("tokens", tokens as f64), ("flops", flops)];
        self.folder.log("step", step, &figures.into())?;
        round.map_or(Ok(()), |round| self.folder.log("round", step, &round))?;
        self.report.step(step, &[&headline, &figures[..2]].concat());
        Ok(())
    }

    fn evaluate(&mut self, step: usize) -> Result<()> {
        if self.job.data.held_out.is_none() {
            return Ok(());
        }
        self.report.evaluating();
        let mut evaluation = self.method.evaluate(&self.job, &self.weights)?;
        let rows = ("rows", evaluation.samples.len() as f64);
        self.folder.log("eval", step, &[&evaluation.figures[..], &[rows]].concat())?;
        evaluation.samples.iter_mut().for_each(|sample| sample.step = step);
        self.folder.append("samples.jsonl", &evaluation.samples)?;
        self.report.evaluation(step, evaluation);
        Ok(())
    }
}
