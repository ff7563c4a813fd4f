//! One file per method, listed in [`MethodName`].

mod dpo;
mod ppo;
mod prm;

use std::fmt;

use anyhow::Result;
use clap::ValueEnum;
use rlhf_format::Kind;
use rlhf_models::Task;
use rlhf_ops::{Gradients, Weights};
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Map, Value};

pub use dpo::{Dpo, DpoSettings};
pub use ppo::{Ppo, PpoSettings};
pub use prm::Prm;

use crate::job::Job;
use crate::memory::Needs;
use crate::reward::RewardSettings;
use crate::run_folder::RunFolder;
use crate::settings::{Settings, names};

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
            Self::Ppo => [names::<PpoSettings>(), names::<RewardSettings>()].concat(),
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
    fn task(settings: &Settings) -> Task;

    /// Checks and completes the settings. Reads no weights.
    fn plan(job: &mut Job) -> Result<Outline>;

    /// `weights` are those of the starting model.
    fn start(job: &Job, weights: &Weights) -> Result<Self>;

    /// Adds the gradient of the next batch into `gradients`.
    fn step(&mut self, turn: Turn, gradients: &mut Gradients) -> Result<Step>;

    fn evaluate(&mut self, job: &Job, weights: &Weights) -> Result<Evaluation>;

    /// Keys to add to the saved model's config.json.
    fn extra_config(_job: &Job) -> Map<String, Value> {
        Map::new()
    }
}

/// What a run will be.
pub struct Outline {
    pub steps: usize,
    /// Follows the number of steps in the opening lines.
    pub length_detail: String,
    pub reward: Option<String>,
    pub needs: Needs,
}

/// What a method may use during one step.
#[derive(Clone, Copy)]
pub struct Turn<'a> {
    pub job: &'a Job,
    pub weights: &'a Weights,
    pub folder: &'a RunFolder,
    pub is_last: bool,
}

pub type Figures = Vec<(&'static str, f64)>;

#[derive(Default)]
pub struct Step {
    pub loss: f64,
    /// The tokens that went through the model. With none there is nothing to update.
    pub tokens: usize,
    /// For the progress bar.
    pub headline: Figures,
    /// The figures of the round that this step ends.
    pub round: Option<Figures>,
}

pub struct Evaluation {
    pub figures: Figures,
    /// One for each held-out row.
    pub samples: Vec<Sample>,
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
