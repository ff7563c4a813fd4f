//! A judge behind an OpenAI-compatible chat endpoint.

use anyhow::{Context, Result, ensure};
use rlhf_ops::Weights;
use serde_json::{Value, json};

use super::{Question, Reading, SETTINGS, THINKING, messages, verdict};
use crate::job::Job;
use crate::reward::client::{self, Client};
use crate::reward::exchange::excerpt;
use crate::reward::settings::needed;
use crate::reward::{Exchange, Plan, Reward, RewardSettings, Scores};

const USER: &str = "a judge at --reward-url";
const ROUTE: &str = "/chat/completions";
const DEFAULT_CONCURRENCY: usize = 8;
/// The most that OpenAI's API and vLLM give.
const TOP_TOKENS: usize = 20;

struct Endpoint {
    client: Client,
    model: String,
    question: Question,
    reading: Reading,
    concurrency: usize,
}

pub fn plan(settings: &mut RewardSettings, question: Question, reading: Reading) -> Result<Plan> {
    settings.allow(USER, &[&SETTINGS[..], &client::SETTINGS, &["concurrency"]].concat())?;
    let mut client = Client::new(settings, USER)?;
    let base = client.url.path().trim_end_matches('/').trim_end_matches(ROUTE).to_owned();
    client.url.set_path(&(base + ROUTE));
    let model = needed(&settings.reward_model, USER, "reward-model")?;
    let concurrency = *settings.reward_concurrency.get_or_insert(DEFAULT_CONCURRENCY);
    let description = format!("{} by {model} at {}", reading.description(), client.shown);
    Ok(Plan::new(description, move |_| Ok(Endpoint { client, model, question, reading, concurrency })))
}

impl Endpoint {
    fn request(&self, exchange: &Exchange) -> Result<Value> {
        let messages = messages(self.question.about(exchange, 0)?);
        let mut request =
            json!({ "model": self.model, "messages": messages, "temperature": 0, "max_tokens": 1 });
        match self.reading {
            Reading::Probability => {
                (request["logprobs"], request["top_logprobs"]) = (true.into(), TOP_TOKENS.into())
            }
            Reading::Verdict { new_tokens } => request["max_tokens"] = new_tokens.into(),
        }
        Ok(request)
    }

    fn value(&self, answer: &str) -> Result<f64> {
        let completion: Value = serde_json::from_str(answer).unwrap_or_default();
        let choice = &completion["choices"][0];
        let reply = choice["message"]["content"].as_str().unwrap_or_default();
        let is_thinking = reply.is_empty() || (reply.contains(THINKING.0) && !reply.contains(THINKING.1));
        ensure!(
            !(is_thinking && choice["finish_reason"] == "length"),
            "it was cut off before it answered; a judge that thinks needs --reward-output verdict and more --reward-new-tokens"
        );
        let (value, lacking) = match self.reading {
            Reading::Probability => (
                chance(&choice["logprobs"]["content"][0]["top_logprobs"]),
                "top_logprobs, which --reward-output verdict does without",
            ),
            // A refusal has a message with no content, and says no yes.
            Reading::Verdict { .. } => {
                (choice["message"].is_object().then(|| verdict(reply)), "chat message")
            }
        };
        value.with_context(|| format!("its answer has no {lacking}: {}", excerpt(&self.client.hide(answer))))
    }
}

/// Over all spellings of the two words among the likeliest first tokens. A half if neither is there.
fn chance(likeliest: &Value) -> Option<f64> {
    let (mut yes, mut no) = (0.0, 0.0);
    for entry in likeliest.as_array().filter(|entries| !entries.is_empty())? {
        match &*entry["token"].as_str()?.trim().to_lowercase() {
            "yes" => yes += entry["logprob"].as_f64()?.exp(),
            "no" => no += entry["logprob"].as_f64()?.exp(),
            _ => {}
        }
    }
    Some(if yes + no > 0.0 { yes / (yes + no) } else { 0.5 })
}

impl Reward for Endpoint {
    fn score(&mut self, _: &Job, _: &Weights, batch: &[Exchange]) -> Result<Scores> {
        let requests: Vec<_> = batch.iter().map(|exchange| self.request(exchange)).collect::<Result<_>>()?;
        let answers = self.client.post(requests, self.concurrency)?;
        answers.iter().map(|answer| self.value(answer)).collect::<Result<_>>().map(Scores::plain)
    }
}
