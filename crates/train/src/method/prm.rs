//! A process-reward model: two classes at each step's last token, with cross-entropy averaged over the
//! batch's labelled steps.

use anyhow::Result;
use candle_core::{Device, Tensor};
use rlhf_format::LabelledRow;
use rlhf_models::Task;
use rlhf_ops::{Gradients, Weights};
use serde_json::{Map, Value as Json};

use super::offline::Objective;
use super::{Evaluation, Figures, Sample};
use crate::batch::{backpropagate, mean};
use crate::cluster;
use crate::job::Job;
use crate::reading::{self, Text};

/// The key of a saved config, and of the recipe's options.
pub const STEP_SEPARATOR: &str = "step_separator";
const RIGHT: u32 = 1;

pub struct Prm;

/// In a causal model, what follows the last label cannot change the loss.
fn needed<'a>(job: &Job, row: &'a LabelledRow) -> &'a [u32] {
    let end = |(place, _)| if job.model.is_causal() { place + 1 } else { row.input_ids.len() };
    &row.input_ids[..row.labelled().next_back().map_or(0, end)]
}

fn texts(job: &Job, rows: &[LabelledRow]) -> Vec<Text> {
    let text = |(group, row)| Text {
        group,
        ids: needed(job, row).into(),
        places: row.labelled().map(|(place, _)| place).collect(),
    };
    rows.iter().enumerate().map(text).collect()
}

/// One for each step.
fn losses(rows: &[LabelledRow], logits: &Tensor) -> candle_core::Result<Tensor> {
    let labels = rows.iter().flat_map(LabelledRow::labelled).map(|(_, label)| label);
    let labels = Tensor::from_iter(labels, &Device::Cpu)?.unsqueeze(1)?;
    candle_nn::ops::log_softmax(logits, 1)?.gather(&labels, 1)?.flatten_all()?.neg()
}

pub fn chances_of_right(logits: &Tensor) -> candle_core::Result<Vec<f64>> {
    candle_nn::ops::softmax(logits, 1)?.get_on_dim(1, RIGHT as usize)?.to_vec1()
}

impl Objective for Prm {
    type Row = LabelledRow;
    const TASK: Task = Task::Steps;

    fn start(_: &Job, _: &Weights) -> Result<Self> {
        Ok(Self)
    }

    fn tokens(job: &Job, row: &LabelledRow) -> usize {
        needed(job, row).len()
    }

    fn learn(
        &self,
        job: &Job,
        weights: &Weights,
        (piece, batch): (&[LabelledRow], &[LabelledRow]),
        gradients: &mut Gradients,
    ) -> Result<(f64, usize)> {
        let (mut tape, labelled) =
            (job.tape(weights), batch.iter().flat_map(LabelledRow::labelled).count() as f64);
        let (logits, tokens) = reading::outputs(&job.model, &mut tape, &texts(job, piece))?;
        let loss = backpropagate(tape, [&logits], gradients, |[logits]| {
            losses(piece, logits)?.sum_all()? / labelled
        })?;
        Ok((loss, tokens))
    }

    fn evaluate(&mut self, job: &Job, weights: &Weights, held_out: &[LabelledRow]) -> Result<Evaluation> {
        let (samples, losses) = judge_steps(job, weights, held_out)?;
        let manifest = job.data.held_out.as_ref().and_then(|file| file.manifest());
        let cut_rows = manifest.map_or(&[][..], |manifest| &manifest.cut_rows);
        let in_file = job.data.held_out_parts().into_iter().flat_map(|(_, rows)| rows);
        let is_cut: Vec<bool> = in_file.map(|row| cut_rows.binary_search(&row).is_ok()).collect();
        let steps_before = |row| held_out[..row].iter().flat_map(LabelledRow::labelled).count();
        Ok(Evaluation::new(job, samples, |samples, rows| {
            let loss = mean(losses[steps_before(rows.start)..steps_before(rows.end)].iter().copied());
            [vec![("loss", loss)], accuracies(samples, &is_cut[rows])].concat()
        }))
    }

    /// Whoever scores with the model must end each step as its training did.
    fn extra_config(job: &Job) -> Map<String, Json> {
        let options = job.data.file.manifest().map(|manifest| &manifest.recipe.options);
        let separator = options.and_then(|options| options.get_key_value(STEP_SEPARATOR));
        separator.map(|(key, value)| (key.clone(), value.clone())).into_iter().collect()
    }
}

/// Each row with the chance that each of its steps is right, and every step's loss.
pub fn judge_steps(job: &Job, weights: &Weights, rows: &[LabelledRow]) -> Result<(Vec<Sample>, Vec<f64>)> {
    let of_own = |own: &[LabelledRow]| {
        let mut logits =
            reading::all_outputs(job, (&job.model, weights), &texts(job, own))?.to_vec2::<f64>()?.into_iter();
        Ok(own.iter().map(|row| Vec::from_iter(logits.by_ref().take(row.labelled().count()))).collect())
    };
    let logits =
        Tensor::new(cluster::map(rows, |row| Prm::tokens(job, row), of_own)?.concat(), &Device::Cpu)?;
    let mut chances = chances_of_right(&logits)?.into_iter();
    let mut samples = Vec::new();
    for row in rows {
        let labels: Vec<u32> = row.labelled().map(|(_, label)| label).collect();
        let step_rewards = chances.by_ref().take(labels.len()).collect();
        samples.push(Sample {
            completion: job.tokenizer.decode(&row.input_ids)?,
            labels,
            step_rewards,
            ..Sample::default()
        });
    }
    Ok((samples, losses(rows, &logits)?.to_vec1()?))
}

/// A figure that needs a class with no example is NaN.
fn accuracies(samples: &[Sample], is_cut: &[bool]) -> Figures {
    /// Whether each step is right, and whether the model says so.
    fn verdicts(sample: &Sample) -> impl Iterator<Item = (bool, bool)> {
        sample.labels.iter().zip(&sample.step_rewards).map(|(&label, &chance)| (label == RIGHT, chance > 0.5))
    }
    let all = || samples.iter().flat_map(verdicts);
    let recall =
        |class| mean(all().filter(|&(truth, _)| truth == class).map(|(_, said)| u8::from(said == class)));

    // A row that was cut short may have lost its first wrong step.
    let whole = samples.iter().zip(is_cut).filter(|(_, is_cut)| !**is_cut).map(|(sample, _)| sample);
    let first_wrong =
        |sample| (verdicts(sample).position(|step| !step.0), verdicts(sample).position(|step| !step.1));
    let found: Vec<_> = whole.map(first_wrong).collect();
    let [on_right, on_wrong] = [false, true].map(|has_error| {
        mean(
            found
                .iter()
                .filter(|(truth, _)| truth.is_some() == has_error)
                .map(|(truth, said)| u8::from(truth == said)),
        )
    });
    vec![
        ("accuracy", mean(all().map(|(truth, said)| u8::from(truth == said)))),
        ("balanced_accuracy", (recall(true) + recall(false)) / 2.0),
        (
            "f1",
            if on_right + on_wrong == 0.0 { 0.0 } else { 2.0 * on_right * on_wrong / (on_right + on_wrong) },
        ),
    ]
}
