//! How often responses are right, whatever rewards them.

use std::sync::LazyLock;

use regex::Regex;

use super::{Exchange, RewardName, matching, number};
use crate::batch::mean;
use crate::job::Job;
use crate::method::Figures;

/// Kinds of answer, in lower case. A target of one kind competes with all others of that kind.
static KINDS: LazyLock<[Regex; 5]> = LazyLock::new(|| {
    [r"\([a-z]\)", r"(\B-)?\b\d+([.,]\d+)*\b", r"\b(yes|no)\b", r"\b(true|false)\b", r"\b(in)?valid\b"]
        .map(|pattern| Regex::new(pattern).expect("it is valid"))
});

/// Over the rows that have a target; nothing if none has.
pub fn accuracies(job: &Job, batch: &[Exchange]) -> Figures {
    let judged: Vec<_> =
        batch.iter().filter_map(|exchange| Some((exchange, exchange.target().ok()?))).collect();
    if judged.is_empty() {
        return Figures::new();
    }
    let is_gsm8k = job.data.file.manifest().is_some_and(|manifest| manifest.recipe.name == "gsm8k");
    if is_gsm8k || job.settings.is_rewarded_by(RewardName::Number) {
        return vec![(
            "accuracy",
            mean(judged.iter().filter_map(|(exchange, _)| number::is_right(exchange).ok())),
        )];
    }
    let loose = judged.iter().map(|(exchange, target)| matching::contains(&exchange.response, target));
    let strict = judged.iter().map(|(exchange, target)| is_named_first(exchange, target));
    vec![("accuracy", mean(loose)), ("strict_accuracy", mean(strict))]
}

/// Whether the first option that the response names is the target, so that listing them all earns nothing.
fn is_named_first(exchange: &Exchange, target: &str) -> bool {
    let [prompt, response, target] =
        [&*exchange.prompt, &exchange.response, target].map(|text| text.trim().to_lowercase());
    let is_target = |kind: &Regex, text| kind.find(text).is_some_and(|first| first.as_str() == target);
    let options = listed_options(&prompt).filter(|options| is_target(options, &target));
    match options.as_ref().or_else(|| KINDS.iter().find(|kind| is_target(kind, &target))) {
        Some(kind) => is_target(kind, &response),
        None => response.trim_end_matches('.') == target.trim_end_matches('.'),
    }
}

/// Finds, as whole words, the options that a prompt lists on lines that start with a dash.
fn listed_options(prompt: &str) -> Option<Regex> {
    // A chain-of-thought prompt puts a full stop after the last one.
    let options =
        prompt.lines().filter_map(|line| Some(line.strip_prefix("- ")?.trim().trim_end_matches('.')));
    let mut options: Vec<_> = options.filter(|option| !option.is_empty()).map(regex::escape).collect();
    options.sort_by_key(|option| usize::MAX - option.len());
    Regex::new(&format!(r"\b{{start-half}}({})\b{{end-half}}", options.join("|")))
        .ok()
        .filter(|_| options.len() > 1)
}
