//! `rlhf-train score`: a reward for each answer of a prepared file, or a chance for each of its steps.

use anyhow::{Context, Result, bail, ensure};
use arrow::datatypes::DataType;
use clap::Args;
use rlhf_format::{Kind, LabelledRow, Order, PreparedFile, PromptRow, Row, UsageError};
use rlhf_models::Task;
use rlhf_ops::{Layout, Weights};
use serde_json::{Value, json};

use super::output::{Output, OutputOptions};
use super::stopwatch::Stopwatch;
use crate::data::batches;
use crate::job::Job;
use crate::method::judge_steps;
use crate::reward::{Exchange, SumPlan};
use crate::settings::Settings;

const BATCH: usize = 128;

/// Scores each row of a prepared file: its answers by --reward, or its steps by a process-reward --model
#[derive(Args)]
pub struct Score {
    #[command(flatten)]
    output: OutputOptions,
}

impl Score {
    pub fn run(&self, mut settings: Settings) -> Result<()> {
        let path = settings
            .run
            .data
            .clone()
            .context(UsageError("name the file to score with --data; `rlhf-data` makes one".into()))?;
        let file = PreparedFile::open(&path)?;
        settings.for_inference(&file)?;
        let (kinds, has_reward) = (file.kinds(), settings.has_reward());
        match kinds.iter().find(|kind| has_reward == matches!(kind, Kind::Preference | Kind::Sft)) {
            Some(Kind::Stepwise) => self.steps(Job::open(settings, file, Kind::Stepwise, Task::Steps)?),
            Some(&kind @ (Kind::Preference | Kind::Sft)) => {
                self.answers(Job::open(settings, file, kind, Task::Language(None))?, kind)
            }
            _ => bail!(UsageError(match kinds[0] {
                Kind::Prompts =>
                    "a prompts file has no answers to score; `generate --reward` writes and scores some"
                        .into(),
                Kind::Stepwise =>
                    "steps are scored by a process-reward --model, and not by a --reward".into(),
                kind => format!("name the --reward that scores the answers of a {kind} file"),
            })),
        }
    }

    fn steps(&self, job: Job) -> Result<()> {
        let list = |item| DataType::new_list(item, true);
        let columns = vec![
            ("row", DataType::Int64),
            ("text", DataType::Utf8),
            ("labels", list(DataType::Int32)),
            ("step_rewards", list(DataType::Float64)),
        ];
        let mut output = Output::create(&self.output, columns)?;
        let is_trained = job.model.has_every_weight(&job.repo)?;
        ensure!(
            is_trained,
            UsageError(format!(
                "{} is not a process-reward model; name a trained one with --model",
                job.repo.name()
            ))
        );
        let weights = job.load(&job.repo)?;
        let (mut numbers, stopwatch) = (1.., Stopwatch::start());
        for rows in batches::<LabelledRow>(job.data.file.stream(Kind::Stepwise, Order::File)?, BATCH) {
            let (samples, _) = judge_steps(&job, &weights, &rows?)?;
            let result = |(sample, row): (crate::method::Sample, u64)| json!({ "row": row, "text": sample.completion, "labels": sample.labels, "step_rewards": sample.step_rewards });
            if !output.push(&Vec::from_iter(samples.into_iter().zip(&mut numbers).map(result)))? {
                break;
            }
        }
        stopwatch.report();
        output.finish()
    }

    fn answers(&self, mut job: Job, kind: Kind) -> Result<()> {
        let sides: &[_] = if kind == Kind::Sft {
            &[("completion", "reward")]
        } else {
            &[("chosen", "chosen_reward"), ("rejected", "rejected_reward")]
        };
        let of_sides =
            sides.iter().flat_map(|&(text, reward)| [(text, DataType::Utf8), (reward, DataType::Float64)]);
        let columns =
            [("row", DataType::Int64), ("prompt", DataType::Utf8)].into_iter().chain(of_sides).collect();
        let mut output = Output::create(&self.output, columns)?;
        let plan = SumPlan::new(&mut job)?;
        let weights = if plan.reads_reference() {
            job.load(&job.repo)?
        } else {
            Weights::zeros(&Layout::default(), job.device)?
        };
        let (mut reward, mut numbers) = (plan.start(job.device)?, 1u64..);
        let stopwatch = Stopwatch::start();
        for rows in batches::<Row>(job.data.file.stream(kind, Order::File)?, BATCH) {
            let (prompts, answers): (Vec<_>, Vec<_>) = rows?.into_iter().map(prompt_and_answers).unzip();
            let ended =
                answers.iter().flatten().map(|ids| (&ids[..], ids.iter().any(|id| job.stops.contains(id))));
            let exchanges = Exchange::all(&job, (&prompts, sides.len()), ended)?;
            let scores = reward.score(&job, &weights, &exchanges)?.values;
            let result = |((exchanges, scores), row): ((&[Exchange], &[f64]), u64)| {
                let mut result = json!({ "row": row, "prompt": exchanges[0].prompt });
                for ((text, reward), (exchange, score)) in sides.iter().zip(exchanges.iter().zip(scores)) {
                    (result[text], result[reward]) = (exchange.response.as_str().into(), Value::from(*score));
                }
                result
            };
            let by_row = exchanges.chunks(sides.len()).zip(scores.chunks(sides.len()));
            if !output.push(&Vec::from_iter(by_row.zip(&mut numbers).map(result)))? {
                break;
            }
        }
        stopwatch.report();
        output.finish()
    }
}

fn prompt_and_answers(row: Row) -> (PromptRow, Vec<Vec<u32>>) {
    let (prompt_ids, answers) = match row {
        Row::Prompt(row) => (row.prompt_ids, Vec::new()),
        Row::Preference(row) => (row.prompt_ids, vec![row.chosen_ids, row.rejected_ids]),
        Row::Labelled(row) => {
            let (prompt, answer) = row.last_exchange();
            (prompt.into(), vec![answer.into()])
        }
    };
    (PromptRow { prompt_ids, ..PromptRow::default() }, answers)
}
