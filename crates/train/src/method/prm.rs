//! A process-reward model: two classes at each step's last token, with cross-entropy averaged over the
//! batch's labelled steps.

use anyhow::Result;
use candle_core::{Device, Tensor};
use rlhf_format::{IGNORE, LabelledRow};
use rlhf_models::{Stored, Task};
use rlhf_ops::{Forest, Gradients, Tape, Value, Weights};
use serde_json::value::RawValue;
use serde_json::{Map, Value as Json};

use super::{Evaluation, Figures, Method, Outline, Sample, Step, Turn};
use crate::batch::{backpropagate, mean, pieces};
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
        // In a causal model, what follows the last label cannot change the loss.
        let is_causal = job.model.is_causal();
        let needed = move |row: &LabelledRow| {
            steps(row)
                .next_back()
                .map_or(0, |(position, _)| if is_causal { position + 1 } else { row.input_ids.len() })
        };
        pieces(rows, job.budget.tokens(), needed).map(move |rows| {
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

    fn logits(&self, job: &Job, tape: &mut Tape) -> Result<Value> {
        let states = job.model.states(tape, &self.forest, None, &self.rows)?;
        job.model.head()?.forward(tape, &states)
    }

    /// One for each step.
    fn losses(&self, logits: &Tensor) -> candle_core::Result<Tensor> {
        let labels = Tensor::new(&*self.labels, &Device::Cpu)?.unsqueeze(1)?;
        candle_nn::ops::log_softmax(logits, 1)?.gather(&labels, 1)?.flatten_all()?.neg()
    }
}

impl Method for Prm {
    type Batch = Vec<LabelledRow>;
    type Plan = ();

    fn task(_: &Settings) -> Task {
        Task::Steps
    }

    fn plan(job: &mut Job) -> Result<(Outline, ())> {
        let needs = Needs {
            row_tokens: job.longest_row.1,
            batch: job.data.largest_batch(job.settings.optimizer.batch_size, 0)?,
            has_reference: false,
            other_bytes: 0,
            passing_bytes: 0,
        };
        Ok((
            Outline {
                steps: job.steps_over_rows(),
                length_detail: String::new(),
                reward: None,
                reads_reference: false,
                needs,
            },
            (),
        ))
    }

    fn start(job: &Job, (): (), _: &Weights) -> Result<Self> {
        Ok(Self { rows: job.data.stream(0), held_out: job.data.held_out_rows()? })
    }

    fn restore(&mut self, job: &Job, steps: usize, _: &RawValue, _: &Stored) -> Result<()> {
        self.rows = job.data.stream(job.rows_taken(steps));
        Ok(())
    }

    fn next_batch(&mut self, turn: Turn) -> Result<Self::Batch> {
        self.rows.batch(turn.job.settings.optimizer.batch_size)
    }

    fn learn(
        &mut self,
        Turn { job, weights, .. }: Turn,
        rows: &Self::Batch,
        gradients: &mut Gradients,
    ) -> Result<Step> {
        let labelled = rows.iter().flat_map(steps).count() as f64;
        let mut step = Step::default();
        for piece in Solutions::all(job, rows) {
            let mut tape = job.tape(weights);
            let logits = piece.logits(job, &mut tape)?;
            step.tokens += piece.forest.len();
            step.loss += backpropagate(tape, [&logits], gradients, |[logits]| {
                piece.losses(logits)?.sum_all()? / labelled
            })?;
        }
        Ok(step)
    }

    fn evaluate(&mut self, job: &Job, weights: &Weights) -> Result<Evaluation> {
        let (samples, losses) = judge_steps(job, weights, &self.held_out)?;
        let manifest = job.data.held_out.as_ref().and_then(|file| file.manifest());
        let cut_rows = manifest.map_or(&[][..], |manifest| &manifest.cut_rows);
        let in_file = job.data.held_out_parts().into_iter().flat_map(|(_, rows)| rows);
        let is_cut: Vec<bool> = in_file.map(|row| cut_rows.binary_search(&row).is_ok()).collect();
        let steps_before = |row| self.held_out[..row].iter().flat_map(steps).count();
        Ok(Evaluation::new(job, samples, |samples, rows| {
            let loss = mean(losses[steps_before(rows.start)..steps_before(rows.end)].iter().copied());
            [vec![("loss", loss)], accuracies(samples, &is_cut[rows])].concat()
        }))
    }

    /// Whoever scores with the model must end each step as its training did.
    fn extra_config(job: &Job) -> Map<String, Json> {
        let options = job.data.file.manifest().map(|manifest| &manifest.recipe.options);
        let separator = options.and_then(|options| options.get_key_value("step_separator"));
        separator.map(|(key, value)| (key.clone(), value.clone())).into_iter().collect()
    }
}

/// Each row with the chance that each of its steps is right, and every step's loss.
pub fn judge_steps(job: &Job, weights: &Weights, rows: &[LabelledRow]) -> Result<(Vec<Sample>, Vec<f64>)> {
    let (losses, chances) = job.budget.fit(|_| {
        let (mut losses, mut chances) = (Vec::<f64>::new(), Vec::<f64>::new());
        for piece in Solutions::all(job, rows) {
            let logits = piece.logits(job, &mut Tape::inference(weights))?.array().to_tensor()?;
            losses.extend(piece.losses(&logits)?.to_vec1::<f64>()?);
            chances.extend(
                candle_nn::ops::softmax(&logits, 1)?.get_on_dim(1, RIGHT as usize)?.to_vec1::<f64>()?,
            );
        }
        Ok((losses, chances))
    })?;
    let mut chances = chances.into_iter();
    let mut samples = Vec::new();
    for row in rows {
        let labels: Vec<u32> = steps(row).map(|(_, label)| label).collect();
        let step_rewards = chances.by_ref().take(labels.len()).collect();
        samples.push(Sample {
            completion: job.tokenizer.decode(&row.input_ids)?,
            labels,
            step_rewards,
            ..Sample::default()
        });
    }
    Ok((samples, losses))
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
