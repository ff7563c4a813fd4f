//! What the methods share that learn from a file's rows as they are, one batch a step.

use anyhow::Result;
use rlhf_format::Row;
use rlhf_models::Task;
use rlhf_ops::{Gradients, Weights};
use serde_json::{Map, Value};

use super::{Evaluation, Learned, Method, Outline, Step, Turn};
use crate::batch::{learn_in_pieces, pieces};
use crate::cluster;
use crate::data::Stream;
use crate::job::Job;
use crate::memory::Needs;
use crate::settings::Settings;

pub trait Objective: Sized {
    type Row: TryFrom<Row> + Clone;
    const TASK: Task;

    /// Checks and completes the settings. `needs` start as those of one pass over each row.
    fn plan(_job: &mut Job, needs: Needs) -> Result<Needs> {
        Ok(needs)
    }

    /// `weights` are those of the starting model.
    fn start(job: &Job, weights: &Weights) -> Result<Self>;

    /// How many of a row's tokens go through the model.
    fn tokens(job: &Job, row: &Self::Row) -> usize;

    /// Adds the gradient of a piece of the batch into `gradients`. Gives its part of the batch's loss, and the tokens
    /// that it computed.
    fn learn(
        &self,
        job: &Job,
        weights: &Weights,
        piece_and_batch: (&[Self::Row], &[Self::Row]),
        gradients: &mut Gradients,
    ) -> Result<(f64, usize)>;

    /// As [`Method::evaluate`], always on the same `rows`.
    fn evaluate(&mut self, job: &Job, weights: &Weights, rows: &[Self::Row]) -> Result<Evaluation>;

    /// As [`Method::extra_config`].
    fn extra_config(_job: &Job) -> Map<String, Value> {
        Map::new()
    }
}

pub struct Offline<O: Objective> {
    objective: O,
    /// Opened by the first step, wherever a resumed run stands.
    rows: Option<Stream>,
    held_out: Vec<O::Row>,
}

fn steps_per_epoch(job: &Job) -> usize {
    job.data.rows().div_ceil(job.settings.optimizer.batch_size)
}

impl<O: Objective> Method for Offline<O> {
    type Batch = Vec<O::Row>;
    type Plan = ();

    fn task(_: &Settings) -> Task {
        O::TASK
    }

    fn plan(job: &mut Job) -> Result<(Outline, ())> {
        let batch = job.data.largest_batch(job.settings.optimizer.batch_size, 0)?;
        let needs = O::plan(job, Needs { row_tokens: job.longest_row.1, batch, ..Needs::default() })?;
        let (run, per_epoch) = (&job.settings.run, steps_per_epoch(job));
        let by_epochs = run.epochs.map(|epochs| epochs.saturating_mul(per_epoch));
        let steps = by_epochs.into_iter().chain(run.steps).min().unwrap_or(per_epoch);
        let reads_reference = needs.has_reference;
        Ok((Outline { steps, length_detail: String::new(), reward: None, reads_reference, needs }, ()))
    }

    fn start(job: &Job, (): (), weights: &Weights) -> Result<Self> {
        Ok(Self { objective: O::start(job, weights)?, rows: None, held_out: job.data.held_out_rows()? })
    }

    fn next_batch(&mut self, Turn { job, steps_done, .. }: Turn) -> Result<Self::Batch> {
        let (size, per_epoch) = (job.settings.optimizer.batch_size, steps_per_epoch(job));
        let taken = steps_done / per_epoch * job.data.rows() + steps_done % per_epoch * size;
        self.rows.get_or_insert_with(|| job.data.stream(taken)).batch(size)
    }

    fn learn(
        &self,
        Turn { job, weights, .. }: Turn,
        batch: &Self::Batch,
        gradients: &mut Gradients,
    ) -> Result<Learned> {
        let tokens = |row: &O::Row| O::tokens(job, row);
        let own = cluster::own(batch, tokens);
        learn_in_pieces(pieces(&own, job.budget.tokens(), tokens), gradients, |piece, gradients| {
            let (loss, tokens) = self.objective.learn(job, weights, (piece, batch), gradients)?;
            Ok(Learned { loss, tokens, ..Learned::default() })
        })
    }

    fn conclude(&mut self, _: Turn, _: &Self::Batch, learned: Learned) -> Step {
        let is_declined = learned.tokens == 0;
        let warnings =
            Vec::from_iter(is_declined.then(|| "a step is skipped: its rows have nothing to learn".into()));
        Step { is_declined, warnings, ..Step::default() }
    }

    fn evaluate(&mut self, job: &Job, weights: &Weights) -> Result<Evaluation> {
        self.objective.evaluate(job, weights, &self.held_out)
    }

    fn extra_config(job: &Job) -> Map<String, Value> {
        O::extra_config(job)
    }
}
