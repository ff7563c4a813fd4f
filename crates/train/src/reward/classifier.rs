//! The probability or the logit that a text classifier gives one label.

use anyhow::{Result, anyhow, bail, ensure};
use rlhf_format::UsageError;
use rlhf_models::{Model, Task};
use rlhf_ops::Weights;

use super::scorer::{Described, Scorer};
use super::settings::Output;
use super::{Exchange, Plan, Reward, RewardSettings, Scores, first_target};
use crate::batch::Mean;
use crate::job::Job;
use crate::reading::Text;

const USER: &str = "--reward classifier";
/// The label that stands for each row's own.
const TARGET: &str = "{target}";
const NEGATIVE: &str = "negative";
const POSITIVE: &str = "positive";
/// Each control token, and what P(positive) after it is logged as.
const CONTROLS: [(&str, &str); 2] = [("0", "prob_positive_0"), ("1", "prob_positive_1")];

struct Classifier {
    scorer: Scorer,
    /// `None` for each row's target.
    class: Option<usize>,
    output: Output,
}

pub fn plan(settings: &mut RewardSettings, job: &Job) -> Result<Plan> {
    settings.allow(USER, &["model", "label", "output"])?;
    let own = Described::open(settings, USER, Task::Classify)?;
    let (repo, model, labels) = (&own.repo, &own.model, own.model.labels());
    if settings.reward_label.is_none() && job.data.has_control() {
        settings.reward_label = Some(TARGET.into());
        settings.reward_output.get_or_insert(Output::Logit);
    }
    let wanted = settings.reward_label.as_deref().unwrap_or(if labels.len() == 1 { "0" } else { POSITIVE });
    let class = if wanted == TARGET {
        class_of_target(job, &labels, &first_target(job, "--reward-label {target}")?)?;
        None
    } else {
        let advice = format!("set --reward-label to one of {}", labels.join(", "));
        let unknown = || UsageError(format!("{} has no label {wanted}; {advice}", repo.name()));
        Some(class_of(&labels, wanted).ok_or_else(unknown)?)
    };
    let label = class.map_or(TARGET, |class| &labels[class]);
    let usual =
        if model.config("problem_type") == "regression" { Output::Logit } else { Output::Probability };
    let output = *settings.reward_output.get_or_insert(usual);
    let description = match output {
        Output::Probability => format!("P({label}) by {}", repo.name()),
        Output::Logit => format!("the logit of {label} by {}", repo.name()),
        Output::Verdict => bail!(UsageError("a classifier's --reward-output is probability or logit".into())),
    };
    settings.reward_label = Some(label.into());
    Ok(own.plan(job, description, move |scorer| Classifier { scorer, class, output }))
}

/// By name, else by number.
fn class_of(labels: &[String], wanted: &str) -> Option<usize> {
    let by_name = labels.iter().position(|label| label == wanted);
    let by_name = by_name.or_else(|| labels.iter().position(|label| label.eq_ignore_ascii_case(wanted)));
    by_name.or(wanted.parse().ok().filter(|&class| class < labels.len()))
}

/// The control tokens mean negative and positive, wherever a classifier has those.
fn class_of_target(job: &Job, labels: &[String], target: &str) -> Result<usize> {
    if job.data.has_control() {
        if let [Some(negative), Some(positive)] = [NEGATIVE, POSITIVE].map(|name| class_of(labels, name)) {
            return Ok(if target == CONTROLS[0].0 { negative } else { positive });
        }
        ensure!(
            labels.len() == 2,
            "control tokens need two labels, or {NEGATIVE} and {POSITIVE}; the classifier has {}",
            labels.join(", ")
        );
    }
    class_of(labels, target).ok_or_else(|| {
        anyhow!("a row's target is `{target}`, and the classifier's labels are {}", labels.join(", "))
    })
}

impl Reward for Classifier {
    fn model(&self) -> Option<(&Model, &Weights)> {
        Some((&self.scorer.model, &self.scorer.weights))
    }

    fn score(&mut self, job: &Job, _: &Weights, batch: &[Exchange]) -> Result<Scores> {
        let Scorer { model, tokenizer, .. } = &self.scorer;
        let encode = |exchange: &Exchange| tokenizer.encode_end(&exchange.text, model.shape().context);
        let inputs: Vec<_> = batch.iter().map(encode).collect::<Result<_>>()?;
        let texts = Vec::from_iter(inputs.iter().map(|(ids, _)| Text {
            group: 0,
            ids: ids.clone(),
            places: vec![0],
        }));
        let logits = self.scorer.outputs(job, &texts)?;
        let labels = model.labels();
        let chances = if labels.len() == 1 || model.config("problem_type") == "multi_label_classification" {
            candle_nn::ops::sigmoid(&logits)?
        } else {
            candle_nn::ops::softmax(&logits, 1)?
        };
        let outputs = if self.output == Output::Logit { &logits } else { &chances }.to_vec2::<f64>()?;
        let value = |(exchange, outputs): (&Exchange, Vec<f64>)| {
            Ok(outputs[self.class.map_or_else(|| class_of_target(job, &labels, exchange.target()?), Ok)?])
        };
        let mut scores =
            Scores::of_inputs(batch.iter().zip(outputs).map(value).collect::<Result<_>>()?, &inputs);
        if job.data.has_control() {
            let positive = class_of(&labels, POSITIVE).unwrap_or(labels.len() - 1);
            scores.means = by_control(batch, &chances.get_on_dim(1, positive)?.to_vec1()?);
        }
        Ok(scores)
    }
}

fn by_control(batch: &[Exchange], chances: &[f64]) -> Vec<(String, Mean)> {
    let after = |control| {
        let pairs = batch.iter().zip(chances);
        Mean::of(
            pairs
                .filter(|(exchange, _)| exchange.row.target.as_deref() == Some(control))
                .map(|(_, &chance)| chance),
        )
    };
    CONTROLS.map(|(control, name)| (name.into(), after(control))).into()
}
