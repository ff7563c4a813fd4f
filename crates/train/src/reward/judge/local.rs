//! A judge that runs here: a model of its own, or the frozen starting model.

use anyhow::{Context, Result, ensure};
use rlhf_format::UsageError;
use rlhf_hub::Repo;
use rlhf_models::{Model, Prompt, Sampler, Task, Trained};
use rlhf_ops::{Tape, Weights};
use rlhf_text::{ChatTemplate, Tokenizer};

use super::{Question, Reading, SETTINGS, THINKING, messages, verdict};
use crate::batch::{Answers, pieces};
use crate::job::Job;
use crate::reward::{Exchange, Plan, Reward, RewardSettings, Scores, frozen_bytes};

/// The `--reward-model` that means the starting model.
const STARTING_MODEL: &str = "self";

struct Judge {
    /// `None` for the starting model, which the job and its reference already hold.
    own: Option<(Own, Weights)>,
    asking: Asking,
}

struct Own {
    repo: Repo,
    model: Model,
    tokenizer: Tokenizer,
    stops: Vec<u32>,
}

/// How questions are put to one model.
struct Asking {
    question: Question,
    chat: Option<ChatTemplate>,
    reading: Reading,
    /// The ids of Yes and of No. A verdict needs none.
    answers: [Vec<u32>; 2],
    /// The most ids in a question.
    room: usize,
}

pub fn plan(settings: &mut RewardSettings, job: &Job, question: Question, reading: Reading) -> Result<Plan> {
    settings.allow("a judge without --reward-url", &SETTINGS)?;
    let name = settings.reward_model.as_deref().filter(|&name| name != STARTING_MODEL);
    let own = name.map(Own::open).transpose()?;
    let (repo, model, tokenizer) = own
        .as_ref()
        .map_or((&job.repo, &job.model, &job.tokenizer), |own| (&own.repo, &own.model, &own.tokenizer));
    let asking = Asking::new(question, reading, (repo, model, tokenizer))
        .with_context(|| format!("{} cannot be the judge", repo.name()))?;
    let name = own.as_ref().map(|own| own.repo.name());
    settings.reward_model = Some(name.unwrap_or(STARTING_MODEL).into());
    let description = format!("{} by {}", reading.description(), name.unwrap_or("the starting model"));
    let bytes = own.as_ref().map_or(0, |own| frozen_bytes(&own.model, job));
    let reads_reference = own.is_none();
    let start = |device| {
        let load = |own: Own| own.model.load(&own.repo, device, 0).map(|weights| (own, weights));
        Ok(Judge { own: own.map(load).transpose()?, asking })
    };
    Ok(Plan { bytes, reads_reference, ..Plan::new(description, start) })
}

impl Own {
    fn open(name: &str) -> Result<Self> {
        let repo = Repo::model(name)?;
        let model = Model::describe(&repo, Task::Language(None), Trained::Nothing)?;
        let tokenizer = Tokenizer::load(&repo)?;
        let stops = tokenizer.special().eos.into_iter().chain(model.end_tokens(&repo)?).collect();
        Ok(Self { repo, model, tokenizer, stops })
    }
}

impl Asking {
    fn new(
        question: Question,
        reading: Reading,
        (repo, model, tokenizer): (&Repo, &Model, &Tokenizer),
    ) -> Result<Self> {
        let chat = ChatTemplate::load(repo, tokenizer)?.map(|chat| chat.with("enable_thinking", false));
        let mut asking = Self { question, chat, reading, answers: Default::default(), room: 0 };
        ensure!(
            asking.chat.is_none() || !asking.framed(String::new())?.trim_end().ends_with(THINKING.0),
            UsageError(
                "its chat template makes it think before it answers; choose a judge that answers at once"
                    .into()
            )
        );
        let is_causal = model.start_token().is_none();
        let answer_tokens = match reading {
            Reading::Verdict { new_tokens } => new_tokens,
            Reading::Probability => {
                asking.answers =
                    [asking.answer(tokenizer, "Yes", is_causal)?, asking.answer(tokenizer, "No", is_causal)?];
                asking.answers[0].len().max(asking.answers[1].len())
            }
        };
        let (context, blank) =
            (model.shape().context, asking.encode(tokenizer, asking.question.blank())?.len());
        asking.room = if is_causal { context.saturating_sub(answer_tokens) } else { context };
        ensure!(
            blank < asking.room && answer_tokens <= context,
            UsageError(format!(
                "its context of {context} tokens cannot hold a response beside the {blank} of --reward-template \
                 and the {answer_tokens} of its answer"
            ))
        );
        Ok(asking)
    }

    /// The ids of `word` as this model would write it: at the start of a text, or after the question.
    fn answer(&self, tokenizer: &Tokenizer, word: &str, is_causal: bool) -> Result<Vec<u32>> {
        let before = if is_causal { self.framed(self.question.blank())? } else { String::new() };
        let is_open = self.chat.is_none() && is_causal && !before.ends_with(char::is_whitespace);
        let word = format!("{}{word}", if is_open { " " } else { "" });
        let together = tokenizer.encode(&format!("{before}{word}"))?;
        let ids = match together.strip_prefix(&tokenizer.encode(&before)?[..]) {
            Some(added) => added.to_vec(),
            None => tokenizer.encode(&word)?,
        };
        let is_known = !ids.is_empty() && tokenizer.unknown_characters(&word, &ids)?.is_empty();
        ensure!(is_known, "its tokenizer cannot spell `{}`", word.trim());
        Ok(ids)
    }

    fn framed(&self, question: String) -> Result<String> {
        match &self.chat {
            Some(chat) => chat.render(&messages(question), true),
            None => Ok(question),
        }
    }

    fn encode(&self, tokenizer: &Tokenizer, question: String) -> Result<Vec<u32>> {
        let text = self.framed(question)?;
        if self.chat.is_some() {
            tokenizer.encode(&text)
        } else {
            tokenizer.encode_with_special_tokens(&text)
        }
    }

    /// Each input's probability of Yes, given that the answer is Yes or No.
    fn chances(
        &self,
        model: &Model,
        weights: &Weights,
        inputs: &[(Vec<u32>, bool)],
        piece_tokens: usize,
    ) -> Result<Vec<f64>> {
        let ([yes, no], mut chances) = (&self.answers, Vec::new());
        for piece in pieces(inputs, piece_tokens, |(ids, _)| ids.len()) {
            let mut answers = Answers::default();
            piece.iter().for_each(|(ids, _)| answers.push(ids, &[yes, no]));
            let log_probs = answers.log_probs(model, &mut Tape::inference(weights), None)?;
            for both in log_probs.array().to_vec()?.chunks(yes.len() + no.len()) {
                let [yes, no] =
                    [&both[..yes.len()], &both[yes.len()..]].map(|word| f64::from(word.iter().sum::<f32>()));
                chances.push(1.0 / (1.0 + (no - yes).exp()));
            }
        }
        Ok(chances)
    }
}

impl Reward for Judge {
    fn model(&self) -> Option<(&Model, &Weights)> {
        self.own.as_ref().map(|(own, weights)| (&own.model, weights))
    }

    fn score(&mut self, job: &Job, reference: &Weights, batch: &[Exchange]) -> Result<Scores> {
        let (model, tokenizer, stops, weights) = match &self.own {
            Some((own, weights)) => (&own.model, &own.tokenizer, &own.stops, weights),
            None => (&job.model, &job.tokenizer, &job.stops, reference),
        };
        let asking = &self.asking;
        let input =
            |exchange| asking.question.fitted(exchange, asking.room, |text| asking.encode(tokenizer, text));
        let inputs: Vec<_> = batch.iter().map(input).collect::<Result<_>>()?;
        for (ids, _) in &inputs {
            let is_readable = ids.iter().max().is_some_and(|&id| (id as usize) < model.shape().vocabulary);
            ensure!(is_readable, "a question is empty, or has a token that the judge's vocabulary lacks");
        }
        let values = job.budget.fit(|_| match asking.reading {
            Reading::Probability => asking.chances(model, weights, &inputs, job.budget.tokens()),
            Reading::Verdict { new_tokens } => {
                let prompts: Vec<_> =
                    inputs.iter().map(|(tokens, _)| Prompt { tokens, new_tokens, seeds: vec![0] }).collect();
                let replies =
                    model.generate(weights, Sampler { stops, ..job.greedy() }, &prompts, |reply| {
                        reply.tokens()
                    })?;
                replies.iter().map(|reply| Ok(verdict(&tokenizer.decode(reply)?))).collect()
            }
        })?;
        Ok(Scores::of_inputs(values, &inputs))
    }
}
