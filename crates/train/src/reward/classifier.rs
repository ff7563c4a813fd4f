//! The probability that a text classifier gives one label.

use anyhow::{Result, bail};
use rlhf_format::UsageError;
use rlhf_hub::Repo;
use rlhf_models::{Model, Task, Trained};
use rlhf_ops::{Forest, Tape, Weights};
use rlhf_text::Tokenizer;

use super::{Reward, RewardOutline, RewardSettings, Scores};
use crate::batch::{doubled, pieces};

/// Nothing is kept for a backward pass, so a piece can be as large as keeps the products fast.
const PIECE_TOKENS: usize = 2048;

pub struct Classifier {
    model: Model,
    weights: Weights,
    tokenizer: Tokenizer,
    class: usize,
}

impl Classifier {
    pub fn plan(settings: &mut RewardSettings) -> Result<RewardOutline> {
        let (repo, model, class) = describe(settings)?;
        Tokenizer::load(&repo)?;
        let label = model.labels().swap_remove(class);
        let description = format!("P({label}) by {}", repo.name());
        (settings.reward_model, settings.reward_label) = (Some(repo.name().into()), Some(label));
        Ok(RewardOutline { description, bytes: model.layout().frozen_len() * size_of::<f32>() })
    }

    pub fn load(settings: &RewardSettings) -> Result<Self> {
        let (repo, model, class) = describe(settings)?;
        Ok(Self { weights: model.load(&repo, 0)?, tokenizer: Tokenizer::load(&repo)?, model, class })
    }
}

fn describe(settings: &RewardSettings) -> Result<(Repo, Model, usize)> {
    let Some(name) = &settings.reward_model else {
        bail!(UsageError("--reward classifier needs --reward-model".into()));
    };
    let repo = Repo::model(name)?;
    let model = Model::describe(&repo, Task::Classify, Trained::Nothing)?;
    let labels = model.labels();
    let wanted = settings.reward_label.as_deref().unwrap_or(if labels.len() == 1 { "0" } else { "positive" });
    let by_name = labels.iter().position(|label| label == wanted);
    let by_name = by_name.or_else(|| labels.iter().position(|label| label.eq_ignore_ascii_case(wanted)));
    let Some(class) = by_name.or(wanted.parse().ok().filter(|&class| class < labels.len())) else {
        bail!(UsageError(format!(
            "{name} has no label {wanted}; set --reward-label to one of {}",
            labels.join(", ")
        )));
    };
    Ok((repo, model, class))
}

impl Reward for Classifier {
    fn score(&self, texts: &[String]) -> Result<Scores> {
        let encode = |text: &String| self.tokenizer.encode_end(text, self.model.shape().context);
        let inputs: Vec<_> = texts.iter().map(encode).collect::<Result<_>>()?;
        let mut values = Vec::new();
        for piece in pieces(&inputs, PIECE_TOKENS, |(ids, _)| ids.len()) {
            let (mut forest, mut firsts) = (Forest::default(), Vec::new());
            for (ids, _) in piece {
                firsts.push(forest.len() as u32);
                forest.push_root(ids);
            }
            let mut tape = Tape::inference(&self.weights);
            let states = self.model.states(&mut tape, &forest, None, &firsts)?;
            let logits = doubled(&self.model.head()?.forward(&mut tape, &states)?)?;
            let chances = match logits.dim(1)? {
                1 => candle_nn::ops::sigmoid(&logits)?,
                _ => candle_nn::ops::softmax(&logits, 1)?,
            };
            values.extend(chances.get_on_dim(1, self.class)?.to_vec1::<f64>()?);
        }
        Ok(Scores { values, cut_inputs: inputs.iter().filter(|(_, is_cut)| *is_cut).count() })
    }
}
