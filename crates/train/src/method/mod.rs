//! One file per method, listed in [`MethodName`].

mod dpo;
mod ppo;
mod prm;

use std::fmt;
use std::ops::Range;

use anyhow::Result;
use clap::ValueEnum;
use rlhf_format::Kind;
use rlhf_models::{Stored, Task};
use rlhf_ops::{Array, Gradients, Weights};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Map, Value};

pub use dpo::{Dpo, DpoSettings};
pub use ppo::{Ppo, PpoSettings};
pub use prm::{Prm, judge_steps};

use crate::job::Job;
use crate::memory::Needs;
use crate::reward::RewardSettings;
use crate::run::Logs;
use crate::settings::{SUM, Settings, names};

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum MethodName {
    Ppo,
    Dpo,
    Prm,
}

impl MethodName {
    /// The rows that it trains on.
    pub fn kind(self) -> Kind {
        match self {
            Self::Ppo => Kind::Prompts,
            Self::Dpo => Kind::Preference,
            Self::Prm => Kind::Stepwise,
        }
    }

    /// Where it differs from the declared defaults, in TOML.
    pub fn defaults(self) -> &'static str {
        match self {
            Self::Ppo => "epochs = 1\nlr = 1e-6",
            Self::Dpo => "epochs = 1\nlr = 5e-7",
            Self::Prm => "epochs = 1",
        }
    }

    /// The settings that it uses beyond the general ones.
    pub fn own_settings(self) -> Vec<String> {
        match self {
            Self::Ppo => [names::<PpoSettings>(), names::<RewardSettings>(), vec![SUM.into()]].concat(),
            Self::Dpo => names::<DpoSettings>(),
            Self::Prm => Vec::new(),
        }
    }
}

impl fmt::Display for MethodName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

pub trait Method: Sized {
    type Batch;
    /// What planning opened that starting needs.
    type Plan;

    fn task(settings: &Settings) -> Task;

    /// Checks and completes the settings. Reads no weights.
    fn plan(job: &mut Job) -> Result<(Outline, Self::Plan)>;

    /// `weights` are those of the starting model.
    fn start(job: &Job, plan: Self::Plan, weights: &Weights) -> Result<Self>;

    fn next_batch(&mut self, turn: Turn) -> Result<Self::Batch>;

    /// Adds the batch's gradient into `gradients`. It is tried again if it runs out of memory, so it
    /// changes nothing else until it can no longer fail.
    fn learn(&mut self, turn: Turn, batch: &Self::Batch, gradients: &mut Gradients) -> Result<Step>;

    /// It fits its own work to the budget, because not all of it may be done twice.
    fn evaluate(&mut self, job: &Job, weights: &Weights) -> Result<Evaluation>;

    /// A fingerprint of each model beside the starting one that its results depend on.
    fn other_models(&self) -> Result<Vec<String>> {
        Ok(Vec::new())
    }

    /// What a checkpoint must keep that the number of steps does not tell. It is also asked after a step
    /// has failed, and is then as it was before that step.
    fn state(&self) -> Result<Kept> {
        Ok((RawValue::NULL.to_owned(), Vec::new()))
    }

    /// Goes on from after `steps` steps, given what [`Self::state`] was then.
    fn restore(&mut self, job: &Job, steps: usize, state: &RawValue, arrays: &Stored) -> Result<()>;

    /// Keys to add to the saved model's config.json.
    fn extra_config(_job: &Job) -> Map<String, Value> {
        Map::new()
    }
}

/// A method's state, and its arrays by name.
pub type Kept = (Box<RawValue>, Vec<(String, Array)>);

/// What a run will be.
pub struct Outline {
    pub steps: usize,
    /// Follows the number of steps in the opening lines.
    pub length_detail: String,
    pub reward: Option<String>,
    /// Whether evaluation uses the starting model.
    pub reads_reference: bool,
    pub needs: Needs,
}

/// What a method may use during one step.
#[derive(Clone, Copy)]
pub struct Turn<'a> {
    pub job: &'a Job,
    pub weights: &'a Weights,
    pub logs: &'a Logs,
    pub is_last: bool,
}

pub type Figures = Vec<(&'static str, f64)>;

#[derive(Default)]
pub struct Step {
    pub loss: f64,
    /// The tokens that went through the model. With none there is nothing to update.
    pub tokens: usize,
    /// The method wants no update from this batch.
    pub is_declined: bool,
    /// For the progress bar.
    pub headline: Figures,
    /// The figures of the round that this step ends.
    pub round: Option<Figures>,
    pub warnings: Vec<String>,
}

pub struct Evaluation {
    pub figures: Figures,
    /// Those of each source of a mix.
    pub by_source: Vec<(String, Figures)>,
    /// One for each held-out row.
    pub samples: Vec<Sample>,
}

impl Evaluation {
    /// Higher is better: the reward, or without one the loss negated.
    pub fn merit(&self) -> f64 {
        let figure = |wanted| self.figures.iter().find(|(name, _)| *name == wanted).map(|(_, value)| *value);
        figure("reward").or(figure("loss").map(|loss| -loss)).unwrap_or(f64::NAN)
    }

    /// `figures` sums up some of the samples, which it is given with their positions.
    pub fn new(
        job: &Job,
        samples: Vec<Sample>,
        figures: impl Fn(&[Sample], Range<usize>) -> Figures,
    ) -> Self {
        let (mut by_source, mut start) = (Vec::new(), 0);
        for (name, rows) in job.data.held_out_parts() {
            let own = start..start + rows.count();
            start = own.end;
            let count = ("rows", own.len() as f64);
            by_source.extend(
                name.map(|name| (name.into(), [figures(&samples[own.clone()], own), vec![count]].concat())),
            );
        }
        Self { figures: figures(&samples, 0..samples.len()), by_source, samples }
    }
}

/// A line of samples.jsonl.
#[derive(Default, Serialize)]
pub struct Sample {
    pub step: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt: Option<String>,
    pub completion: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reward: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub target: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub labels: Vec<u32>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub step_rewards: Vec<f64>,
}
