//! One file or folder per method, listed in [`MethodName`]. Each is an [`offline::Objective`] or an
//! [`online::Learner`], which make it a [`Method`].

mod dpo;
mod evaluation;
mod greedy;
mod grpo;
mod name;
mod offline;
mod online;
mod ppo;
mod prm;
mod reward;
mod sft;

use std::cell::RefCell;
use std::collections::BTreeSet;

use anyhow::Result;
use rlhf_models::{Stored, Task};
use rlhf_ops::{Array, Gradients, Weights};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Map, Value};

pub use dpo::{Dpo, DpoSettings};
pub use evaluation::{Evaluation, Sample};
pub use greedy::GreedySettings;
pub use grpo::{Grpo, GrpoSettings};
pub use name::MethodName;
pub use offline::Offline;
pub use online::{DEFAULT_NEW_TOKENS, Online, OnlineSettings};
pub use ppo::{Ppo, PpoSettings};
pub use prm::{Prm, STEP_SEPARATOR, chances_of_right, judge_steps};
pub use reward::{CHAT_OPTIONS, RewardModel};
pub use sft::Sft;

use crate::batch::Mean;
use crate::job::Job;
use crate::memory::Needs;
use crate::run::Logs;
use crate::settings::Settings;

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

/// A name that the user chose, kept once for as long as the program runs.
pub fn figure_name(name: &str) -> &'static str {
    thread_local!(static NAMES: RefCell<BTreeSet<&'static str>> = RefCell::default());
    NAMES.with_borrow_mut(|names| {
        let kept = names.get(name).copied().unwrap_or_else(|| name.to_owned().leak());
        names.insert(kept);
        kept
    })
}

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
