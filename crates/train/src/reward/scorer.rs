//! A frozen model with a head, as the rewards that have one hold it.

use anyhow::{Result, ensure};
use candle_core::Tensor;
use rlhf_format::UsageError;
use rlhf_hub::Repo;
use rlhf_models::{Model, Task, Trained};
use rlhf_ops::Weights;
use rlhf_text::Tokenizer;

use super::settings::needed;
use super::{Plan, Reward, RewardSettings, frozen_bytes};
use crate::job::Job;
use crate::reading::{Text, all_outputs};

/// Before its weights are read.
pub struct Described {
    pub repo: Repo,
    pub model: Model,
    pub tokenizer: Tokenizer,
    user: &'static str,
}

pub struct Scorer {
    pub model: Model,
    pub weights: Weights,
    pub tokenizer: Tokenizer,
}

fn untrained(repo: &Repo, user: &str, saved: Option<Task>) -> String {
    let advice = match saved {
        Some(Task::Score) => "it is a reward model, for --reward model",
        Some(Task::Steps) => "it is a process-reward model, for --reward prm",
        _ => "`--method reward` and `--method prm` train one",
    };
    format!("{} has no trained head for {user}; {advice}", repo.name())
}

impl Described {
    /// The `--reward-model` of the reward `user`.
    pub fn open(settings: &mut RewardSettings, user: &'static str, task: Task) -> Result<Self> {
        let repo = Repo::model(&needed(&settings.reward_model, user, "reward-model")?)?;
        settings.reward_model = Some(repo.name().into());
        let model = Model::describe(&repo, task, Trained::Nothing)?;
        ensure!(
            task == Task::Classify || model.saved_task().is_none_or(|saved| saved == task),
            UsageError(untrained(&repo, user, model.saved_task()))
        );
        Ok(Self { tokenizer: Tokenizer::load(&repo)?, repo, model, user })
    }

    pub fn plan<R: Reward + 'static>(
        self,
        job: &Job,
        description: String,
        reward: impl FnOnce(Scorer) -> R + 'static,
    ) -> Plan {
        let Self { repo, model, tokenizer, user } = self;
        let bytes = frozen_bytes(&model, job);
        let start = move |device| {
            let weights = model.load(&repo, device, 0)?;
            ensure!(model.has_every_weight(&repo)?, UsageError(untrained(&repo, user, None)));
            Ok(reward(Scorer { model, weights, tokenizer }))
        };
        Plan { bytes, ..Plan::new(description, start) }
    }
}

impl Scorer {
    /// A row for each place of each text.
    pub fn outputs(&self, job: &Job, texts: &[Text]) -> Result<Tensor> {
        all_outputs(job, (&self.model, &self.weights), texts)
    }

    /// Without as much of their start, a beginning-of-text token aside, as it takes to fit the context.
    pub fn end_of(&self, ids: &[u32]) -> Vec<u32> {
        let context = self.model.shape().context;
        let kept =
            usize::from(context > 1 && ids.first().copied() == self.tokenizer.special().bos).min(ids.len());
        [&ids[..kept], &ids[kept + ids.len().saturating_sub(context)..]].concat()
    }
}
