//! `rlhf-train generate`: responses to prompts, or the best of several under a reward.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader};
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use arrow::datatypes::DataType;
use clap::Args;
use rlhf_format::{Kind, Order, PreparedFile, PromptRow, Row, UsageError, Writer, printable, say};
use rlhf_hub::Repo;
use rlhf_models::{Prompt, Response, Task};
use rlhf_text::{Chat, ChatTemplate, Message, Speaker, Tokenizer};
use serde_json::{Value, json};

use super::output::{Output, OutputOptions};
use super::stopwatch::Stopwatch;
use crate::batch::mean;
use crate::data::batches;
use crate::job::Job;
use crate::method::DEFAULT_NEW_TOKENS;
use crate::progress::{number, shortened};
use crate::reward::{Exchange, SumPlan, accuracies};
use crate::settings::Settings;
use crate::settings::value::count;

/// Responses generated, scored and written at a time.
const BATCH: usize = 128;
const MOST_CANDIDATES: usize = 4096;

/// Answers prompts, given as arguments, in a text file, or in a prepared file
#[derive(Args)]
pub struct Generate {
    /// Their responses are printed as text; those of a file as JSON Lines
    #[arg(value_name = "PROMPT", conflicts_with_all = ["data", "prompts"])]
    texts: Vec<String>,
    /// A text file with a prompt on each line; `rlhf-data prompts` reads any other layout
    #[arg(long, value_name = "FILE", conflicts_with = "data")]
    prompts: Option<PathBuf>,
    /// Sample this many responses to each prompt, and keep the one that --reward scores highest
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = count)]
    best_of: usize,
    /// Take the likeliest token each time
    #[arg(long, conflicts_with_all = ["best_of", "temperature", "top_k", "top_p"])]
    greedy: bool,
    /// Continue the text as it stands, also if the model has a chat template
    #[arg(long, conflicts_with = "data")]
    no_chat_template: bool,
    /// A system message before each prompt
    #[arg(long, value_name = "TEXT", conflicts_with_all = ["data", "no_chat_template"])]
    system: Option<String>,
    #[command(flatten)]
    output: OutputOptions,
}

fn result(Exchange { row, prompt, response, finished, .. }: &Exchange, reward: Option<f64>) -> Value {
    let mut result = json!({ "prompt": prompt, "completion": response, "finished": finished });
    row.target.iter().for_each(|target| result["target"] = target.as_str().into());
    reward.into_iter().for_each(|reward| result["reward"] = reward.into());
    result
}

impl Generate {
    pub fn run(&self, mut settings: Settings) -> Result<()> {
        let has_reward = settings.has_reward();
        ensure!(
            has_reward || self.best_of == 1,
            UsageError("--best-of needs a --reward to choose by".into())
        );
        ensure!(
            self.best_of <= MOST_CANDIDATES,
            UsageError(format!("--best-of takes up to {MOST_CANDIDATES}"))
        );
        let scratch = tempfile::tempdir()?;
        let is_typed = !self.texts.is_empty() || self.prompts.is_some();
        let file = match (&settings.run.data, &settings.run.model) {
            (_, Some(model)) if is_typed => self.prepare(model, scratch.path().join("prompts"))?,
            (Some(path), _) if !is_typed => PreparedFile::open(path)?,
            _ => {
                bail!(UsageError("name the --model and give prompts, or a prepared file with --data".into()))
            }
        };
        settings.for_inference(&file)?;
        let mut job = Job::open(settings, file, Kind::Prompts, Task::Language(None))?;
        let mut columns =
            vec![("prompt", DataType::Utf8), ("completion", DataType::Utf8), ("finished", DataType::Boolean)];
        columns.extend(job.data.file.has_column("target").then_some(("target", DataType::Utf8)));
        columns.extend(has_reward.then_some(("reward", DataType::Float64)));
        let mut output = Output::create(&self.output, columns)?;
        rlhf_format::note(&format!("model: {}", job.repo.name()));
        let plan = has_reward.then(|| SumPlan::new(&mut job)).transpose()?;
        let weights = job.load(&job.repo)?;
        let mut reward = plan.map(|plan| plan.start(job.device)).transpose()?;

        let sampling = &job.settings.online;
        let sampler = || {
            if self.greedy {
                sampling.greedy_sampler(job.greedy())
            } else {
                sampling.rollout_sampler(job.greedy())
            }
        };
        let stopwatch = Stopwatch::start();
        let (mut drawn, mut totals) = (0, BTreeMap::<_, f64>::new());
        for rows in batches::<PromptRow>(
            job.data.file.stream(Kind::Prompts, Order::File)?,
            (BATCH / self.best_of).max(1),
        ) {
            let rows = rows?;
            let prompts =
                Vec::from_iter(rows.iter().zip((drawn..).step_by(self.best_of)).map(|(row, first)| {
                    Prompt {
                        tokens: &row.prompt_ids,
                        new_tokens: sampling
                            .new_tokens
                            .unwrap_or(DEFAULT_NEW_TOKENS)
                            .min(job.model.room_after(row.prompt_ids.len()))
                            .max(1),
                        seeds: (first..first + self.best_of)
                            .map(|index| job.seed("generation", index))
                            .collect(),
                    }
                }));
            let keep = |response: Response| (response.tokens(), response.finished);
            let responses = job.budget.fit(|_| job.model.generate(&weights, sampler(), &prompts, keep))?;
            drawn += responses.len();
            let exchanges = Exchange::all(
                &job,
                (&rows, self.best_of),
                responses.iter().map(|(ids, finished)| (&ids[..], *finished)),
            )?;
            let scores = reward
                .as_mut()
                .map(|reward| reward.score(&job, &weights, &exchanges))
                .transpose()?
                .map(|scores| scores.values);
            let places = Vec::from_iter((0..rows.len()).map(|row| self.best(row, scores.as_deref())));
            let kept = Vec::from_iter(places.iter().map(|&place| exchanges[place].clone()));
            let rewards = scores.map(|scores| Vec::from_iter(places.iter().map(|&place| scores[place])));
            let reward_figure = rewards.iter().map(|rewards| ("reward", mean(rewards.iter().copied())));
            for (name, value) in reward_figure.chain(accuracies(&job, &kept)) {
                *totals.entry(name).or_default() += value * rows.len() as f64;
            }
            let results = Vec::from_iter(
                kept.iter()
                    .enumerate()
                    .map(|(row, exchange)| result(exchange, rewards.as_ref().map(|all| all[row]))),
            );
            if !self.texts.is_empty() && self.output.out.is_none() {
                results.iter().for_each(|result| self.show(result));
            } else if !output.push(&results)? {
                break;
            }
        }
        if self.texts.is_empty() {
            for (name, total) in totals {
                rlhf_format::note(&format!("mean {name}: {}", number(total / (drawn / self.best_of) as f64)));
            }
            stopwatch.report();
        }
        output.finish()
    }

    /// The first of a row's responses that has the highest score.
    fn best(&self, row: usize, scores: Option<&[f64]>) -> usize {
        let own = row * self.best_of..(row + 1) * self.best_of;
        scores
            .and_then(|scores| own.clone().rev().max_by(|&a, &b| scores[a].total_cmp(&scores[b])))
            .unwrap_or(own.start)
    }

    fn show(&self, result: &Value) {
        let text = |name| result[name].as_str().unwrap_or_default();
        if self.texts.len() > 1 {
            say(&format!("> {}", printable(text("prompt"))));
        }
        text("completion").split('\n').for_each(|line| say(&line.replace('\t', "    ")));
        result["reward"]
            .as_f64()
            .into_iter()
            .for_each(|reward| rlhf_format::note(&format!("reward {reward:.3}")));
    }

    /// Writes the typed prompts as a prepared file, so that they take the path of any others.
    fn prepare(&self, model: &str, path: PathBuf) -> Result<PreparedFile> {
        let repo = Repo::model(model)?;
        let tokenizer = Tokenizer::load(&repo)?;
        let template = if self.no_chat_template { None } else { ChatTemplate::load(&repo, &tokenizer)? };
        let chat = template.map(|template| Chat::new(template, &tokenizer)).transpose()?;
        ensure!(
            chat.is_some() || self.system.is_none(),
            UsageError(format!("--system needs a chat template, and {model} has none"))
        );
        let row = |text: String| {
            let system = self.system.iter().map(|system| Message::new(Speaker::System, system));
            let messages: Vec<_> = system.chain([Message::new(Speaker::User, &text)]).collect();
            let prompt_ids = match &chat {
                Some(chat) => tokenizer.encode(&chat.prompt(&messages, None)?.text)?,
                None => tokenizer.encode_prompt(&text)?,
            };
            ensure!(!prompt_ids.is_empty(), UsageError("a prompt is empty".into()));
            let (length, context) = (prompt_ids.len(), tokenizer.model_context().unwrap_or(usize::MAX));
            ensure!(
                length < context,
                "the prompt \"{}\" has {length} tokens, which leave no room in the model's context of {context}",
                shortened(&text)
            );
            Ok(Row::Prompt(PromptRow { prompt: Some(text), prompt_ids, ..PromptRow::default() }))
        };
        let mut texts = self.texts.clone();
        if let Some(path) = &self.prompts {
            let lines = File::open(path).and_then(|file| {
                let text = encoding_rs_io::DecodeReaderBytesBuilder::new()
                    .utf8_passthru(true)
                    .strip_bom(true)
                    .build(file);
                BufReader::new(text).lines().collect::<Result<Vec<_>, _>>()
            });
            texts =
                lines.with_context(|| format!("cannot read {} as lines of UTF-8 text", path.display()))?;
            texts = texts.iter().flat_map(|line| line.split('\r')).map(String::from).collect();
            texts.retain(|line| !line.trim().is_empty());
            ensure!(!texts.is_empty(), "{} has no prompt", path.display());
            let is_json =
                |line: &String| serde_json::from_str::<Value>(line).is_ok_and(|value| value.is_object());
            ensure!(
                !texts.iter().all(is_json),
                "{} is JSON Lines; prepare it with `rlhf-data prompts`, and name the result with --data",
                path.display()
            );
        }
        let mut writer = Writer::create(&path, Kind::Prompts, false, &[])?;
        writer.append(writer.encoder().encode(&texts.into_iter().map(row).collect::<Result<Vec<_>>>()?)?)?;
        writer.finish_bare()?.publish()?;
        PreparedFile::open(path)
    }
}
