//! The user's own server, which gets one POST for each batch.

use anyhow::Result;
use rlhf_ops::Weights;

use super::client::{self, Client};
use super::{Exchange, Plan, Reward, RewardSettings, Scores, records};
use crate::job::Job;

const USER: &str = "--reward http";

struct Server(Client);

pub fn plan(settings: &mut RewardSettings) -> Result<Plan> {
    settings.allow(USER, &client::SETTINGS)?;
    let client = Client::new(settings, USER)?;
    let plan = Plan::new(format!("the server at {}", client.shown), |_| Ok(Server(client)));
    Ok(Plan { reads_other_columns: true, ..plan })
}

impl Reward for Server {
    fn score(&mut self, _: &Job, _: &Weights, batch: &[Exchange]) -> Result<Scores> {
        let answer = self.0.post([records::request(batch)], 1)?.concat();
        records::scores(&answer, |text| self.0.hide(text)).map(Scores::plain)
    }
}
