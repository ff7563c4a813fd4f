//! `rlhf-train eval`: a method's held-out figures, for any model.

use anyhow::Result;
use clap::Args;
use rlhf_format::{PreparedFile, note, say};
use rlhf_hub::Repo;
use serde_json::{Value, json};

use super::stopwatch::Stopwatch;
use crate::job::Job;
use crate::method::{Figures, Method, MethodName};
use crate::progress::evaluation_lines;
use crate::settings::Settings;

/// Evaluates a model on a prepared file's held-out rows, or on all its rows if it has none
#[derive(Args)]
pub struct Eval {
    /// The model that DPO's margins are measured from, and that judges as `self` [default: --config's, else the file's own]
    #[arg(long, value_name = "X")]
    reference: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Eval {
    /// `model` is the one that a run's config names.
    pub fn starting_from(self, model: Option<String>) -> Self {
        Self { reference: self.reference.or(model), ..self }
    }

    pub fn run<M: Method>(&self, mut settings: Settings, file: PreparedFile) -> Result<()> {
        let file = file.held_out()?.unwrap_or(file);
        settings.for_inference(&file)?;
        let (method, task) = (settings.method(), M::task(&settings));
        let mut job = Job::open(settings, file.clone(), method.kind(), task)?;
        job.data.held_out = Some(file.clone());
        let (outline, plan) = M::plan(&mut job)?;
        note(&format!("evaluating {} on {}", job.repo.name(), file.path().display()));
        outline.reward.iter().for_each(|reward| note(&format!("reward: {reward}")));

        if matches!(method, MethodName::Prm | MethodName::Reward) && !job.model.has_every_weight(&job.repo)? {
            note(
                "warning: the model has no head for this method, so these are the figures of an untrained one",
            );
        }
        let load = |repo| job.load(repo);
        let weights = load(&job.repo)?;
        let own = file.manifest().map(|manifest| manifest.model.as_str());
        let reference = self
            .reference
            .as_deref()
            .or(own)
            .filter(|_| outline.reads_reference)
            .map(Repo::model)
            .transpose()?;
        let reference = reference.filter(|repo| repo.name() != job.repo.name());
        match &reference {
            Some(repo) => note(&format!("reference: {}", repo.name())),
            None if method == MethodName::Dpo && outline.reads_reference => {
                note("the model is its own reference, so every margin is 0; --reference names another")
            }
            None => {}
        }
        let starting = reference.as_ref().map(load).transpose()?;
        let mut method = M::start(&job, plan, starting.as_ref().unwrap_or(&weights))?;
        drop(starting);
        let stopwatch = Stopwatch::start();
        let evaluation = method.evaluate(&job, &weights)?;
        stopwatch.report();

        let object = |figures: &Figures| Value::from_iter(figures.iter().copied());
        if self.json {
            let mut all = object(&evaluation.figures);
            all["rows"] = evaluation.samples.len().into();
            evaluation.by_source.iter().for_each(|(name, figures)| all["sources"][name] = object(figures));
            say(&json!(all).to_string());
        } else {
            evaluation_lines(&format!("{} rows", evaluation.samples.len()), &evaluation)
                .iter()
                .for_each(|line| say(line));
        }
        Ok(())
    }
}
