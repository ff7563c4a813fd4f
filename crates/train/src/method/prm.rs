//! A process-reward model: two classes at each step's last token, with cross-entropy averaged over the
//! batch's labelled steps.

use anyhow::Result;
use candle_core::{Device, Tensor};
use rlhf_format::{IGNORE, LabelledRow};
use rlhf_models::Task;
use rlhf_ops::{Forest, Gradients, Tape, Value, Weights};
use serde_json::{Map, Value as Json};

use super::{Evaluation, Figures, Method, Outline, Sample, Step, Turn};
use crate::batch::{backpropagate, doubled, mean, pieces};
use crate::data::Stream;
use crate::job::Job;
use crate::memory::Needs;
use crate::settings::Settings;

const RIGHT: u32 = 1;

pub struct Prm {
    rows: Stream,
    held_out: Vec<LabelledRow>,
}

/// Each labelled step's position and label.
fn steps(row: &LabelledRow) -> impl DoubleEndedIterator<Item = (usize, u32)> {
    let labelled = row.labels.iter().enumerate().filter(|(_, label)| **label != IGNORE);
    labelled.map(|(position, label)| (position, label.cast_unsigned()))
}

/// One piece of a batch.
#[derive(Default)]
struct Solutions {
    forest: Forest,
    rows: Vec<u32>,
    labels: Vec<u32>,
}

impl Solutions {
    fn all<'a>(job: &Job, rows: &'a [LabelledRow]) -> impl Iterator<Item = Self> + use<'a> {
        // What follows the last label cannot change the loss.
        let needed = |row: &LabelledRow| steps(row).next_back().map_or(0, |(position, _)| position + 1);
        pieces(rows, job.settings.optimizer.piece_tokens, needed).map(move |rows| {
            let mut piece = Self::default();
            for row in rows {
                for (position, label) in steps(row) {
                    piece.rows.push((piece.forest.len() + position) as u32);
                    piece.labels.push(label);
                }
                piece.forest.push_root(&row.input_ids[..needed(row)]);
            }
            piece
        })
    }

    fn logits<'a>(&'a self, job: &Job, tape: &mut Tape<'a>) -> Result<Value> {
        let states = job.model.states(tape, &self.forest, None, &self.rows)?;
        job.model.head()?.forward(tape, &states)
    }

    fn summed_loss(&self, logits: &Tensor) -> candle_core::Result<Tensor> {
        let labels = Tensor::new(&*self.labels, &Device::Cpu)?.unsqueeze(1)?;
        candle_nn::ops::log_softmax(logits, 1)?.gather(&labels, 1)?.sum_all()?.neg()
    }
}

impl Method for Prm {
    fn task(_: &Settings) -> Task {
        Task::Steps
    }

    fn plan(job: &mut Job) -> Result<Outline> {
        let needs =
            Needs { row_tokens: job.longest_row.1, has_reference: false, other_bytes: 0, passing_bytes: 0 };
        Ok(Outline { steps: job.steps_over_rows(), length_detail: String::new(), reward: None, needs })
    }

    fn start(job: &Job, _: &Weights) -> Result<Self> {
        Ok(Self { rows: job.data.stream(), held_out: job.data.held_out_rows()? })
    }

    fn step(&mut self, Turn { job, weights, .. }: Turn, gradients: &mut Gradients) -> Result<Step> {
        let rows: Vec<LabelledRow> = self.rows.batch(job.settings.optimizer.batch_size)?;
        let labelled = rows.iter().flat_map(steps).count() as f64;
        let mut step = Step::default();
        for piece in Solutions::all(job, &rows) {
            let mut tape = Tape::recording(weights);
            let logits = piece.logits(job, &mut tape)?;
            step.tokens += piece.forest.len();
            step.loss +=
                backpropagate(tape, [&logits], gradients, |[logits]| piece.summed_loss(logits)? / labelled)?;
        }
        Ok(step)
    }

    fn evaluate(&mut self, job: &Job, weights: &Weights) -> Result<Evaluation> {
        let (mut loss, mut chances) = (0.0, Vec::<f64>::new());
        for piece in Solutions::all(job, &self.held_out) {
            let logits = doubled(&piece.logits(job, &mut Tape::inference(weights))?)?;
            loss += piece.summed_loss(&logits)?.to_scalar::<f64>()?;
            chances.extend(
                candle_nn::ops::softmax(&logits, 1)?.get_on_dim(1, RIGHT as usize)?.to_vec1::<f64>()?,
            );
        }
        let mut figures = vec![("loss", loss / chances.len() as f64)];
        let mut chances = chances.into_iter();
        let mut samples = Vec::new();
        for row in &self.held_out {
            let labels: Vec<u32> = steps(row).map(|(_, label)| label).collect();
            let step_rewards = chances.by_ref().take(labels.len()).collect();
            samples.push(Sample {
                completion: job.tokenizer.decode(&row.input_ids)?,
                labels,
                step_rewards,
                ..Sample::default()
            });
        }
        let manifest = job.data.held_out.as_ref().and_then(|file| file.manifest());
        figures.extend(accuracies(&samples, manifest.map_or(&[], |manifest| &manifest.cut_rows)));
        Ok(Evaluation { figures, samples })
    }

    /// Whoever scores with the model must end each step as its training did.
    fn extra_config(job: &Job) -> Map<String, Json> {
        let options = job.data.file.manifest().map(|manifest| &manifest.recipe.options);
        let separator = options.and_then(|options| options.get_key_value("step_separator"));
        separator.map(|(key, value)| (key.clone(), value.clone())).into_iter().collect()
    }
}

/// A figure that needs a class with no example is NaN.
fn accuracies(samples: &[Sample], cut_rows: &[u64]) -> Figures {
    /// Whether each step is right, and whether the model says so.
    fn verdicts(sample: &Sample) -> impl Iterator<Item = (bool, bool)> {
        sample.labels.iter().zip(&sample.step_rewards).map(|(&label, &chance)| (label == RIGHT, chance > 0.5))
    }
    let all = || samples.iter().flat_map(verdicts);
    let recall =
        |class| mean(all().filter(|&(truth, _)| truth == class).map(|(_, said)| u8::from(said == class)));

    // A row that was cut short may have lost its first wrong step.
    let whole =
        (0..).zip(samples).filter(|(row, _)| cut_rows.binary_search(row).is_err()).map(|(_, sample)| sample);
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
