//! A run's reward: the sum of `weight × (value + offset)` over its parts.

use std::fmt;
use std::mem::take;

use anyhow::{Context, Result, bail, ensure};
use clap::ValueEnum;
use rlhf_format::UsageError;
use rlhf_ops::{Device, Weights};

use super::{Exchange, Placed, Plan, Reward, RewardSettings, Scores};
use crate::batch::Mean;
use crate::cluster;
use crate::job::Job;
use crate::settings::SUM;

/// What metrics.jsonl already has beside the parts.
const TAKEN_NAMES: &str = "event step source message elapsed_s round rows reward kl kl_coef entropy clip_fraction response_length \
    cut_off reward_input_cut skipped_batches accuracy strict_accuracy steps";

/// Marks the error of a reward, after which the model is still worth saving.
#[derive(Debug)]
pub struct RewardFailure(String);

impl fmt::Display for RewardFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the reward failed ({})", self.0)
    }
}

struct Term {
    /// With the weight and offset.
    description: String,
    /// What its value is logged as.
    name: Option<String>,
    weight: f64,
    offset: f64,
}

pub struct SumPlan(Vec<(Term, Plan)>);

impl SumPlan {
    /// Checks and completes the job's reward settings.
    pub fn new(job: &mut Job) -> Result<Self> {
        let (mut only, mut several) = (take(&mut job.settings.reward), take(&mut job.settings.rewards));
        let mut sum = Self(Vec::new());
        if several.is_empty() {
            sum.add(&mut only, false, job)?;
        } else if let Some(stray) = only.given()?.first() {
            bail!(UsageError(format!("the config adds up `{SUM}`, so {stray} belongs in one of them")));
        }
        for (number, part) in (1..).zip(&mut several) {
            sum.add(part, true, job).with_context(|| format!("in reward {number} of the config"))?;
        }
        (job.settings.reward, job.settings.rewards) = (only, several);
        if sum.0.iter().any(|(_, plan)| plan.reads_other_columns) {
            job.data.read_other_columns();
        }
        Ok(sum)
    }

    fn add(&mut self, settings: &mut RewardSettings, is_part: bool, job: &Job) -> Result<()> {
        let Some(kind) = settings.reward else {
            bail!(UsageError(
                "this needs a reward; add --reward classifier, judge, match, number, model, prm, command or http".into()
            ));
        };
        let plan = kind.plan(settings, job)?;
        let is_taken = |name: &str| {
            TAKEN_NAMES
                .split(' ')
                .chain(self.0.iter().filter_map(|(term, _)| term.name.as_deref()))
                .any(|taken| taken == name)
        };
        if let Some(name) = settings.reward_name.as_deref().filter(|name| name.is_empty() || is_taken(name)) {
            bail!(UsageError(format!("a reward cannot be logged as `{name}`; choose another --reward-name")));
        }
        if is_part && settings.reward_name.is_none() {
            let plain = format!("reward_{}", kind.to_possible_value().context("it is hidden")?.get_name());
            let numbered = (2..).map(|number| format!("{plain}_{number}"));
            settings.reward_name = [plain.clone()].into_iter().chain(numbered).find(|name| !is_taken(name));
        }
        let (weight, offset) = (settings.reward_weight.unwrap_or(1.0), settings.reward_offset.unwrap_or(0.0));
        let mut description = plan.description.clone();
        if offset != 0.0 {
            description =
                format!("({description} {} {})", if offset < 0.0 { '-' } else { '+' }, offset.abs());
        }
        if weight != 1.0 {
            description = format!("{weight} × {description}");
        }
        let name = settings.reward_name.clone();
        self.0.push((Term { description, name, weight, offset }, plan));
        Ok(())
    }

    pub fn description(&self) -> String {
        self.0.iter().map(|(term, _)| &*term.description).collect::<Vec<_>>().join(" + ")
    }

    /// Whether the starting model is a judge.
    pub fn reads_reference(&self) -> bool {
        self.0.iter().any(|(_, plan)| plan.reads_reference)
    }

    pub fn bytes(&self) -> usize {
        self.0.iter().map(|(_, plan)| plan.bytes).sum()
    }

    pub fn start(self, device: Device) -> Result<Sum> {
        self.0
            .into_iter()
            .map(|(term, plan)| Ok((term, (plan.start)(device)?)))
            .collect::<Result<_>>()
            .map(Sum)
    }
}

pub struct Sum(Vec<(Term, Box<dyn Reward>)>);

impl Sum {
    pub fn fingerprints(&self) -> Result<Vec<String>> {
        self.0
            .iter()
            .filter_map(|(_, reward)| reward.model())
            .map(|(model, weights)| model.fingerprint(weights))
            .collect()
    }

    /// Call it outside [`Budget::fit`](crate::budget::Budget::fit): a user's reward may count or charge
    /// for each call. `reference` is the starting model. Each process scores some whole groups.
    pub fn score(&mut self, job: &Job, reference: &Weights, batch: &[Exchange]) -> Result<Scores> {
        let places = Vec::from_iter(0..batch.len());
        let groups = Vec::from_iter(places.chunk_by(|&a, &b| batch[a].group == batch[b].group));
        let groups = cluster::own(&groups, |group| group.iter().map(|&place| batch[place].text.len()).sum());
        let numbered = (0..).zip(&groups).flat_map(|(group, places)| {
            places.iter().map(move |&place| Exchange { group, ..batch[place].clone() })
        });
        let (own, places) = (Vec::from_iter(numbered), groups.concat());
        let mut total = Scores::plain(vec![0.0; own.len()]);
        for (term, reward) in self.0.iter_mut().filter(|_| !own.is_empty()) {
            let added = reward.score(job, reference, &own).and_then(|part| term.add(part, &mut total));
            added.with_context(|| RewardFailure(term.description.clone()))?;
        }
        let mut all = Scores::plain(vec![0.0; batch.len()]);
        cluster::gather((places, total))?.into_iter().for_each(|(places, part)| all.include(&places, part));
        Ok(all)
    }
}

impl Term {
    fn add(&self, part: Scores, total: &mut Scores) -> Result<()> {
        let (given, wanted) = (part.values.len(), total.values.len());
        ensure!(given == wanted, "it gave {given} scores for {wanted} responses");
        for (place, (sum, value)) in total.values.iter_mut().zip(&part.values).enumerate() {
            *sum += self.weight * (value + self.offset);
            ensure!(
                (*sum as f32).is_finite(),
                "it gave {value:e} for response {}, which is not finite or too large",
                place + 1
            );
        }
        total.placed.extend(
            part.placed
                .into_iter()
                .map(|own| Placed { amount: self.weight * (own.amount + self.offset), ..own }),
        );
        total.cut_inputs.extend(part.cut_inputs);
        for figure in
            self.name.clone().map(|name| (name, Mean::of(part.values))).into_iter().chain(part.means)
        {
            if total.means.iter().all(|(name, _)| *name != figure.0) {
                total.means.push(figure);
            }
        }
        Ok(())
    }
}
