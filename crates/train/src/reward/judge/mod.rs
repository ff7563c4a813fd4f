//! A language model answers a yes-or-no question about each response.

mod endpoint;
mod local;
mod question;

use anyhow::{Result, bail, ensure};
use rlhf_format::UsageError;

use self::question::Question;
use super::settings::Output;
use super::{Plan, RewardSettings, first_target, matching};
use crate::job::Job;

const DEFAULT_TEMPLATE: &str = "Q: {prompt} \nA: {response} \nIs the answer to this question correct?";
const DEFAULT_NEW_TOKENS: usize = 16;
/// The settings that every judge takes, without `reward-`.
const SETTINGS: [&str; 4] = ["model", "template", "output", "new-tokens"];
/// What opens and closes a model's reasoning.
const THINKING: (&str, &str) = ("<think>", "</think>");

/// How a judge's answer becomes a number.
#[derive(Clone, Copy)]
enum Reading {
    /// Of Yes against No.
    Probability,
    Verdict {
        new_tokens: usize,
    },
}

impl Reading {
    fn description(self) -> &'static str {
        match self {
            Self::Probability => "P(Yes)",
            Self::Verdict { .. } => "a verdict",
        }
    }
}

pub fn plan(settings: &mut RewardSettings, job: &Job) -> Result<Plan> {
    let question = Question::parse(settings.reward_template.get_or_insert(DEFAULT_TEMPLATE.into()))?;
    if question.has_target() {
        first_target(job, "{target} in --reward-template")?;
    }
    let is_remote = settings.reward_url.is_some();
    let reading = match settings.reward_output.get_or_insert(if is_remote {
        Output::Verdict
    } else {
        Output::Probability
    }) {
        Output::Probability => {
            ensure!(
                settings.reward_new_tokens.is_none(),
                UsageError("--reward-new-tokens is for --reward-output verdict".into())
            );
            Reading::Probability
        }
        Output::Verdict => {
            Reading::Verdict { new_tokens: *settings.reward_new_tokens.get_or_insert(DEFAULT_NEW_TOKENS) }
        }
        Output::Logit => bail!(UsageError("a judge's --reward-output is probability or verdict".into())),
    };
    if is_remote {
        endpoint::plan(settings, question, reading)
    } else {
        local::plan(settings, job, question, reading)
    }
}

fn verdict(reply: &str) -> f64 {
    let answer = reply.rsplit_once(THINKING.1).map_or(reply, |(_, answer)| answer);
    matching::contains(answer, "yes").into()
}

/// The judge's whole conversation.
fn messages(question: String) -> [serde_json::Value; 1] {
    [serde_json::json!({ "role": "user", "content": question })]
}
