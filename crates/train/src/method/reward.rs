//! A Bradley-Terry reward model: `loss = -log σ(the chosen answer's score - the rejected one's)`.

use anyhow::Result;
use candle_core::Tensor;
use rlhf_format::PreferenceRow;
use rlhf_models::Task;
use rlhf_ops::{Gradients, Weights};
use rlhf_text::ChatTemplate;
use serde_json::{Map, Value};

use super::offline::Objective;
use super::{Evaluation, Sample};
use crate::batch::{backpropagate, column, log_sigmoid, mean};
use crate::cluster;
use crate::job::Job;
use crate::memory::Needs;
use crate::reading::{self, Text};

/// The key of a saved config that holds the chat template's options, or false if the texts went through none.
pub const CHAT_OPTIONS: &str = "reward_chat_options";

pub struct RewardModel;

/// Each row's chosen text, then its rejected one.
fn texts(rows: &[PreferenceRow]) -> Vec<Text> {
    let both = |(group, row): (usize, &PreferenceRow)| {
        [&row.chosen_ids, &row.rejected_ids]
            .map(|answer| Text::read_at_end(group, [&row.prompt_ids[..], answer].concat()))
    };
    rows.iter().enumerate().flat_map(both).collect()
}

fn margins(scores: &Tensor) -> candle_core::Result<Tensor> {
    let pairs = scores.reshape(((), 2))?;
    pairs.narrow(1, 0, 1)? - pairs.narrow(1, 1, 1)?
}

impl Objective for RewardModel {
    type Row = PreferenceRow;
    const TASK: Task = Task::Score;

    fn plan(_: &mut Job, needs: Needs) -> Result<Needs> {
        Ok(Needs { row_tokens: 2 * needs.row_tokens, ..needs })
    }

    fn start(_: &Job, _: &Weights) -> Result<Self> {
        Ok(Self)
    }

    fn tokens(job: &Job, row: &PreferenceRow) -> usize {
        let prompts = if reading::shares_prefixes(&job.model) { 1 } else { 2 };
        prompts * row.prompt_ids.len() + row.chosen_ids.len() + row.rejected_ids.len()
    }

    fn learn(
        &self,
        job: &Job,
        weights: &Weights,
        (piece, batch): (&[PreferenceRow], &[PreferenceRow]),
        gradients: &mut Gradients,
    ) -> Result<(f64, usize)> {
        let mut tape = job.tape(weights);
        let (scores, tokens) = reading::outputs(&job.model, &mut tape, &texts(piece))?;
        let loss = backpropagate(tape, [&scores], gradients, |[scores]| {
            log_sigmoid(&margins(scores)?)?.sum_all()? / -(batch.len() as f64)
        })?;
        Ok((loss, tokens))
    }

    fn evaluate(&mut self, job: &Job, weights: &Weights, rows: &[PreferenceRow]) -> Result<Evaluation> {
        let of_own = |own: &[_]| {
            Ok(reading::all_outputs(job, (&job.model, weights), &texts(own))?.reshape(((), 2))?.to_vec2()?)
        };
        let scores = column(cluster::map(rows, |row| Self::tokens(job, row), of_own)?.concat())?;
        let margins = margins(&scores)?;
        let [scores, losses, margins] =
            [scores, log_sigmoid(&margins)?.neg()?, margins].map(|all| all.flatten_all()?.to_vec1::<f64>());
        let (scores, losses, margins) = (scores?, losses?, margins?);
        let sample = |(row, &score): (&PreferenceRow, &f64)| {
            Ok(Sample {
                prompt: Some(job.tokenizer.decode(&row.prompt_ids)?),
                completion: job.tokenizer.decode(&row.chosen_ids)?,
                reward: Some(score),
                ..Sample::default()
            })
        };
        let samples = rows.iter().zip(scores.iter().step_by(2)).map(sample).collect::<Result<_>>()?;
        Ok(Evaluation::new(job, samples, |_, own| {
            let margins = || margins[own.clone()].iter().copied();
            vec![
                ("loss", mean(losses[own.clone()].iter().copied())),
                ("accuracy", mean(margins().map(|margin| margin > 0.0))),
                ("margin", mean(margins())),
            ]
        }))
    }

    fn extra_config(job: &Job) -> Map<String, Value> {
        let mut config = Map::new();
        if let Some(manifest) = job.data.file.manifest() {
            let mut options = manifest.recipe.options.clone();
            options.retain(|name, _| ChatTemplate::OPTIONS.contains(&name.as_str()));
            config.insert(
                CHAT_OPTIONS.into(),
                manifest.chat_template.as_ref().map_or(false.into(), |_| options.into()),
            );
        }
        if job.model.start_token().is_none() {
            // `transformers` scores the last token that is not this one, so it must never end a text.
            let special = job.tokenizer.special();
            let pad = special.pad.filter(|pad| special.eos != Some(*pad) && !job.stops.contains(pad));
            config.insert("pad_token_id".into(), pad.into());
        }
        config
    }
}
