//! 1 if the row's target occurs in the response, letter case aside.

use anyhow::Result;
use rlhf_ops::Weights;

use super::{Exchange, Plan, Reward, RewardSettings, Scores, first_target};
use crate::job::Job;

struct Match;

pub fn plan(settings: &RewardSettings, job: &Job) -> Result<Plan> {
    settings.allow("--reward match", &[])?;
    first_target(job, "--reward match")?;
    Ok(Plan::new("a match of the target".into(), |_| Ok(Match)))
}

pub fn contains(response: &str, target: &str) -> bool {
    response.to_lowercase().contains(&target.to_lowercase())
}

impl Reward for Match {
    fn score(&mut self, _: &Job, _: &Weights, batch: &[Exchange]) -> Result<Scores> {
        let value = |exchange: &Exchange| Ok(contains(&exchange.response, exchange.target()?).into());
        batch.iter().map(value).collect::<Result<_>>().map(Scores::plain)
    }
}
