//! Supervised fine-tuning: cross-entropy, averaged over the batch's labelled tokens.

use anyhow::Result;
use rlhf_format::LabelledRow;
use rlhf_models::Task;
use rlhf_ops::{Gradients, Tape, Weights};

use super::offline::Objective;
use super::{Evaluation, Step, greedy};
use crate::batch::{Answers, backpropagate, mean, pieces};
use crate::job::Job;
use crate::memory::Needs;

pub struct Sft;

/// Nothing predicts a row's first token.
fn learned(row: &LabelledRow) -> impl DoubleEndedIterator<Item = (usize, u32)> {
    row.labelled().filter(|&(place, _)| place > 0)
}

fn in_pieces<'a>(job: &Job, rows: &'a [LabelledRow]) -> impl Iterator<Item = Answers> + use<'a> {
    let needed = |row: &LabelledRow| learned(row).next_back().map_or(0, |(place, _)| place);
    let answers = pieces(rows, job.budget.tokens(), needed).map(|rows| {
        let mut answers = Answers::default();
        rows.iter().for_each(|row| answers.push_labelled(&row.input_ids, &Vec::from_iter(learned(row))));
        answers
    });
    answers.filter(|answers| !answers.targets.is_empty())
}

impl Objective for Sft {
    type Row = LabelledRow;
    const TASK: Task = Task::Language(None);

    fn plan(job: &mut Job, needs: Needs) -> Result<Needs> {
        Ok(Needs { passing_bytes: greedy::cache_bytes(job), ..needs })
    }

    fn start(_: &Job, _: &Weights) -> Result<Self> {
        Ok(Self)
    }

    fn learn(
        &self,
        job: &Job,
        weights: &Weights,
        rows: &[LabelledRow],
        gradients: &mut Gradients,
    ) -> Result<Step> {
        let (count, mut step) = (rows.iter().flat_map(learned).count() as f64, Step::default());
        for answers in in_pieces(job, rows) {
            let mut tape = job.tape(weights);
            let log_probs = answers.log_probs(&job.model, &mut tape, None)?;
            step.tokens += answers.forest.len();
            step.loss +=
                backpropagate(tape, [&log_probs], gradients, |[log_probs]| log_probs.sum_all()? / -count)?;
        }
        Ok(step)
    }

    fn evaluate(&mut self, job: &Job, weights: &Weights, rows: &[LabelledRow]) -> Result<Evaluation> {
        let of_piece = |answers: Answers| {
            answers.log_probs(&job.model, &mut Tape::inference(weights), None)?.array().to_vec()
        };
        let log_probs =
            job.budget.fit(|_| in_pieces(job, rows).map(of_piece).collect::<Result<Vec<_>>>())?.concat();
        let before = |row| rows[..row].iter().flat_map(learned).count();
        let samples =
            greedy::samples(job, weights, &Vec::from_iter(rows.iter().map(LabelledRow::last_exchange)))?;
        Ok(Evaluation::new(job, samples, |samples, own| {
            let loss = -mean(log_probs[before(own.start)..before(own.end)].iter().copied());
            [("loss", loss), ("perplexity", loss.exp())]
                .into_iter()
                .chain(greedy::exact_match(job, samples))
                .collect()
        }))
    }
}
