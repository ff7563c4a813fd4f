//! One file or folder per method, listed in [`MethodName`]. Each is an [`offline::Objective`] or an
//! [`online::Learner`], which make it a [`Method`].

mod dpo;
mod greedy;
mod grpo;
mod offline;
mod online;
mod ppo;
mod prm;
mod reward;
mod sft;

use std::fmt;
use std::ops::Range;

use anyhow::Result;
use clap::ValueEnum;
use rlhf_format::Kind;
use rlhf_models::{Stored, Task};
use rlhf_ops::{Array, Gradients, Weights};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Map, Value};

pub use dpo::{Dpo, DpoSettings};
pub use greedy::GreedySettings;
pub use grpo::{Grpo, GrpoSettings};
pub use offline::Offline;
pub use online::{Online, OnlineSettings};
pub use ppo::{Ppo, PpoSettings};
pub use prm::{Prm, STEP_SEPARATOR, chances_of_right, judge_steps};
pub use reward::{CHAT_OPTIONS, RewardModel};
pub use sft::Sft;

use crate::batch::Mean;
use crate::job::Job;
use crate::memory::Needs;
use crate::reward::RewardSettings;
use crate::run::Logs;
use crate::settings::{SUM, Settings, names};

/// The first of each kind of rows is the default for them.
#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum MethodName {
    /// Reinforcement learning with a value head
    Ppo,
    /// Reinforcement learning that compares a prompt's responses
    Grpo,
    /// Learning from preferences directly
    Dpo,
    /// A reward model, from preferences
    Reward,
    /// A process-reward model, from labelled steps
    Prm,
    /// Supervised fine-tuning
    Sft,
}

impl MethodName {
    /// The rows that it trains on.
    pub fn kind(self) -> Kind {
        match self {
            Self::Ppo | Self::Grpo => Kind::Prompts,
            Self::Dpo | Self::Reward => Kind::Preference,
            Self::Prm => Kind::Stepwise,
            Self::Sft => Kind::Sft,
        }
    }

    /// Where it differs from the declared defaults, in TOML.
    pub fn defaults(self, has_adapters: bool) -> String {
        let ((digit, exponent), others) = match self {
            Self::Ppo => ((1, -6), ""),
            Self::Grpo => ((1, -6), "group-size = 8\nppo-epochs = 1\nbatch-size = 64\nkl-coef = 0.04"),
            Self::Dpo => ((5, -7), ""),
            Self::Reward | Self::Prm | Self::Sft => ((1, -5), ""),
        };
        format!("epochs = 1\nlr = {digit}e{}\n{others}", exponent + i32::from(has_adapters))
    }

    /// The settings that it uses beyond the general ones.
    pub fn own_settings(self) -> Vec<String> {
        let online =
            |own| [own, names::<OnlineSettings>(), names::<RewardSettings>(), vec![SUM.into()]].concat();
        match self {
            Self::Ppo => online(names::<PpoSettings>()),
            Self::Grpo => online(names::<GrpoSettings>()),
            Self::Dpo => [names::<DpoSettings>(), names::<GreedySettings>()].concat(),
            Self::Sft => names::<GreedySettings>(),
            Self::Reward | Self::Prm => Vec::new(),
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

    /// Adds the gradient of this process's share of the batch into `gradients`. It is tried again if memory runs out.
    fn learn(&self, turn: Turn, batch: &Self::Batch, gradients: &mut Gradients) -> Result<Learned>;

    /// Ends a step, in which all processes together have `learned` so much.
    fn conclude(&mut self, turn: Turn, batch: &Self::Batch, learned: Learned) -> Step;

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

    /// Goes on from what [`Self::state`] was.
    fn restore(&mut self, _job: &Job, _state: &RawValue, _arrays: &Stored) -> Result<()> {
        Ok(())
    }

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
    /// The leader's.
    pub logs: Option<&'a Logs>,
    pub steps_done: usize,
    pub is_last: bool,
}

pub type Figures = Vec<(&'static str, f64)>;

/// What some of a batch has come to. Those of its pieces add up.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Learned {
    pub loss: f64,
    /// The tokens that went through the model.
    pub tokens: usize,
    /// Response tokens whose policy loss was the clipped one.
    pub clipped: f64,
    /// Of each response token's probability now to that when it was drawn.
    pub ratio: Mean,
}

impl std::iter::Sum for Learned {
    fn sum<I: Iterator<Item = Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |all, part| Self {
            loss: all.loss + part.loss,
            tokens: all.tokens + part.tokens,
            clipped: all.clipped + part.clipped,
            ratio: all.ratio.with(part.ratio),
        })
    }
}

#[derive(Default)]
pub struct Step {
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
