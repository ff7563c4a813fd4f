//! One file or folder per reward, listed in [`RewardName`]. A run's reward is a [`Sum`] of one or more.

mod accuracy;
mod classifier;
mod client;
mod command;
mod exchange;
mod http;
mod judge;
mod matching;
mod model;
mod number;
mod prm;
mod process;
mod records;
mod scorer;
mod settings;
mod sum;

use std::collections::BTreeSet;

use anyhow::Result;
use clap::ValueEnum;
use rlhf_format::{Row, UsageError};
use rlhf_models::Model;
use rlhf_ops::{Device, Weights};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::accuracy::accuracies;
pub use self::exchange::Exchange;
pub use self::settings::RewardSettings;
pub use self::sum::{RewardFailure, Sum, SumPlan};
use crate::batch::Mean;
use crate::job::Job;
use crate::method::figure_name;

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum RewardName {
    /// A text classifier reads the prompt and the response
    Classifier,
    /// A language model answers a yes-or-no question about them
    Judge,
    /// 1 if the row's target occurs in the response, letter case aside
    Match,
    /// 1 if the response's final number is the target's
    Number,
    /// A reward model scores the prompt and the response
    Model,
    /// A process-reward model judges the response's steps
    Prm,
    /// A program of yours reads and writes JSON Lines
    Command,
    /// A server of yours answers a POST
    Http,
}

impl RewardName {
    /// Checks and completes the settings. Reads no weights, and starts nothing.
    fn plan(self, settings: &mut RewardSettings, job: &Job) -> Result<Plan> {
        match self {
            Self::Classifier => classifier::plan(settings, job),
            Self::Judge => judge::plan(settings, job),
            Self::Match => matching::plan(settings, job),
            Self::Number => number::plan(settings, job),
            Self::Model => model::plan(settings, job),
            Self::Prm => prm::plan(settings, job),
            Self::Command => command::plan(settings),
            Self::Http => http::plan(settings),
        }
    }
}

trait Reward {
    /// It is asked once for each batch, so it fits its own work to the budget. `reference` is the
    /// starting model.
    fn score(&mut self, job: &Job, reference: &Weights, batch: &[Exchange]) -> Result<Scores>;

    /// A model that it holds itself.
    fn model(&self) -> Option<(&Model, &Weights)> {
        None
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct Scores {
    pub values: Vec<f64>,
    /// The places of the inputs that lost their start to a model's context.
    pub cut_inputs: BTreeSet<usize>,
    /// Means over the batch, to log beside the reward.
    means: Vec<(String, Mean)>,
    pub placed: Vec<Placed>,
}

/// A part of a response's value that was earned at one of its tokens.
#[derive(Serialize, Deserialize)]
pub struct Placed {
    pub response: usize,
    pub token: usize,
    pub amount: f64,
}

impl Scores {
    pub fn figures(&self) -> impl Iterator<Item = (&'static str, f64)> {
        self.means.iter().map(|(name, mean)| (figure_name(name), mean.value()))
    }

    /// Takes in the scores of the responses at `places`.
    fn include(&mut self, places: &[usize], part: Self) {
        places.iter().zip(part.values).for_each(|(&place, value)| self.values[place] = value);
        self.cut_inputs.extend(part.cut_inputs.into_iter().map(|own| places[own]));
        self.placed
            .extend(part.placed.into_iter().map(|own| Placed { response: places[own.response], ..own }));
        for (name, mean) in part.means {
            match self.means.iter_mut().find(|(other, _)| *other == name) {
                Some((_, all)) => *all = all.with(mean),
                None => self.means.push((name, mean)),
            }
        }
    }

    fn plain(values: Vec<f64>) -> Self {
        Self { values, ..Self::default() }
    }

    /// `inputs` are a model's, each with whether it was cut.
    fn of_inputs(values: Vec<f64>, inputs: &[(Vec<u32>, bool)]) -> Self {
        Self {
            cut_inputs: (0..inputs.len()).filter(|&place| inputs[place].1).collect(),
            ..Self::plain(values)
        }
    }
}

type Start = Box<dyn FnOnce(Device) -> Result<Box<dyn Reward>>>;

/// What a reward will be.
struct Plan {
    description: String,
    bytes: usize,
    reads_other_columns: bool,
    reads_reference: bool,
    start: Start,
}

impl Plan {
    fn new<R: Reward + 'static>(
        description: String,
        start: impl FnOnce(Device) -> Result<R> + 'static,
    ) -> Self {
        let start: Start = Box::new(|device| Ok(Box::new(start(device)?)));
        Self { description, bytes: 0, reads_other_columns: false, reads_reference: false, start }
    }
}

fn frozen_bytes(model: &Model, job: &Job) -> usize {
    model.layout().frozen_len() * job.device.precision().bytes()
}

/// The first row's target. `user` is what needs each row to have one.
fn first_target(job: &Job, user: &str) -> Result<String> {
    let path = job.data.file.path().display();
    let target = match job.data.first_row()? {
        Row::Prompt(row) => row.target,
        _ => None,
    };
    Ok(target
        .ok_or_else(|| UsageError(format!("{user} needs a `target` in each row, and {path} has none")))?)
}
