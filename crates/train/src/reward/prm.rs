//! What a process-reward model makes of a response's steps.

use anyhow::{Context, Result, ensure};
use rlhf_format::{UsageError, unescaped};
use rlhf_models::{Model, Task};
use rlhf_ops::Weights;
use rlhf_text::StepLayout;

use super::scorer::{Described, Scorer};
use super::settings::Aggregation;
use super::{Exchange, Placed, Plan, Reward, RewardSettings, Scores};
use crate::batch::{Mean, mean};
use crate::job::Job;
use crate::method::{STEP_SEPARATOR, chances_of_right};
use crate::reading::Text;

const USER: &str = "--reward prm";

struct Steps {
    scorer: Scorer,
    layout: StepLayout,
    delimiter: String,
    aggregation: Aggregation,
}

pub fn plan(settings: &mut RewardSettings, job: &Job) -> Result<Plan> {
    settings.allow(USER, &["model", "step-delimiter", "step-aggregation"])?;
    let own = Described::open(settings, USER, Task::Steps)?;
    let (name, saved) = (own.repo.name(), own.model.config(STEP_SEPARATOR).as_str());
    let delimiter = settings.step_delimiter.as_deref().map(unescaped).or(saved.map(String::from));
    let delimiter = delimiter.with_context(|| {
        UsageError(format!("{name} was saved with no step separator; name it with --step-delimiter"))
    })?;
    ensure!(!delimiter.is_empty(), UsageError("--step-delimiter is empty".into()));
    let layout = StepLayout::new(&own.tokenizer, saved.unwrap_or(&delimiter))
        .map_err(|error| UsageError(format!("the step separator of {name}: {error}")))?;
    let aggregation = *settings.step_aggregation.get_or_insert(Aggregation::Min);
    let which = match aggregation {
        Aggregation::Min => "the lowest",
        Aggregation::Product => "the product of each",
        Aggregation::Mean => "the mean",
        Aggregation::Last => "the last",
    };
    let description = format!("{which} step's P(correct) by {name}");
    Ok(own.plan(job, description, move |scorer| Steps { scorer, layout, delimiter, aggregation }))
}

impl Steps {
    /// Adds what the model must read, and gives the byte of the response at which each step ends and whether
    /// any step lost the start of what came before it.
    fn lay_out(&self, exchange: &Exchange, texts: &mut Vec<Text>) -> Result<(Vec<usize>, bool)> {
        let (tokenizer, group) = (&self.scorer.tokenizer, exchange.group);
        let mut ids = self.layout.opening(tokenizer, &exchange.prompt)?;
        let (mut places, mut ends, mut end) = (Vec::new(), Vec::new(), 0);
        for step in exchange.response.split(&self.delimiter) {
            end += step.len() + self.delimiter.len();
            if !step.trim().is_empty() {
                self.layout.push(tokenizer, &mut ids, step)?;
                places.push(ids.len() - 1);
                ends.push(end);
            }
        }
        // Each step past the context has a window of its own, so that going on never pushes a wrong step out.
        let late =
            places.split_off(places.partition_point(|&place| place < self.scorer.model.shape().context));
        texts.extend(places.last().copied().map(|last| Text { group, ids: ids[..=last].into(), places }));
        texts.extend(late.iter().map(|&place| Text::read_at_end(group, self.scorer.end_of(&ids[..=place]))));
        Ok((ends, !late.is_empty()))
    }
}

impl Reward for Steps {
    fn model(&self) -> Option<(&Model, &Weights)> {
        Some((&self.scorer.model, &self.scorer.weights))
    }

    fn score(&mut self, job: &Job, _: &Weights, batch: &[Exchange]) -> Result<Scores> {
        let mut texts = Vec::new();
        let laid_out: Vec<_> =
            batch.iter().map(|exchange| self.lay_out(exchange, &mut texts)).collect::<Result<_>>()?;
        let chances =
            if texts.is_empty() { Vec::new() } else { chances_of_right(&self.scorer.outputs(job, &texts)?)? };
        let (mut chances, mut scores) = (chances.into_iter(), Scores::default());
        for (response, (exchange, (ends, is_cut))) in batch.iter().zip(laid_out).enumerate() {
            let own: Vec<_> = chances.by_ref().take(ends.len()).collect();
            scores.cut_inputs.extend(is_cut.then_some(response));
            let lowest = (0..own.len()).min_by(|&a, &b| own[a].total_cmp(&own[b]));
            scores.values.push(match (self.aggregation, lowest) {
                // Saying nothing must not be a way to avoid a wrong step.
                (_, None) => 0.0,
                (Aggregation::Product, _) => own.iter().product(),
                (Aggregation::Mean, _) => mean(own),
                (Aggregation::Last, _) => own[own.len() - 1],
                (Aggregation::Min, Some(step)) => {
                    let token = exchange.token_ending(job, ends[step]);
                    scores.placed.push(Placed { response, token, amount: own[step] });
                    own[step]
                }
            });
        }
        let steps: usize = texts.iter().map(|text| text.places.len()).sum();
        scores.means.push(("steps".into(), Mean { sum: steps as f64, count: batch.len() as f64 }));
        Ok(scores)
    }
}
