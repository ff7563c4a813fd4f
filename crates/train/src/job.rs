//! What a run works with, checked to fit together before any weight is read.

use anyhow::{Context, Result, ensure};
use rlhf_format::{Kind, Manifest, PreparedFile, Survey, UsageError};
use rlhf_hub::Repo;
use rlhf_models::{Model, Sampler, Task};
use rlhf_ops::vocabulary::Filter;
use rlhf_ops::{Device, Tape, Weights};
use rlhf_text::Tokenizer;

use crate::budget::Budget;
use crate::data::Data;
use crate::device::Hardware;
use crate::settings::Settings;

pub struct Job {
    pub settings: Settings,
    pub device: Device,
    pub hardware: Hardware,
    pub budget: Budget,
    pub data: Data,
    pub repo: Repo,
    pub model: Model,
    pub tokenizer: Tokenizer,
    /// The tokens that end an answer, the data's own first.
    pub stops: Vec<u32>,
    /// The longest row, trained on or held out: where it is, and its tokens.
    pub longest_row: (String, usize),
}

impl Job {
    pub fn open(mut settings: Settings, file: PreparedFile, kind: Kind, task: Task) -> Result<Self> {
        let (device, hardware) = Hardware::open(&mut settings.run)?;
        let budget = Budget::new(&hardware, &settings.optimizer);
        let repo = Repo::model(settings.run.model.as_deref().context("no model is named")?)?;
        settings.run.model = Some(repo.name().into());
        let mut tokenizer = Tokenizer::load(&repo)?;
        if let Some(manifest) = file.manifest() {
            check_vocabulary(&file, manifest, &repo, &tokenizer)?;
            manifest.chat_template.iter().for_each(|source| tokenizer.set_chat_template(source));
        }
        let end_of_turn =
            file.manifest().map_or(tokenizer.special().eos, |manifest| manifest.special_ids.end_of_turn);
        let model = Model::describe_adapted(
            &repo,
            task,
            settings.optimizer.unfrozen_layers.into(),
            settings.lora.settle()?,
        )?;
        model.check_adapters(&repo).map_err(|error| UsageError(error.to_string()))?;
        let others = model.end_tokens(&repo)?.into_iter().filter(|&token| Some(token) != end_of_turn);
        let stops = end_of_turn.into_iter().chain(others).collect();
        let data = Data::new(file, kind, &settings)?;

        let (name, shape) = (repo.name(), model.shape());
        let mut longest_row = (String::new(), 0);
        for (file, Survey { longest_row: tokens, longest_row_index, largest_id }) in data.surveys()? {
            let path = file.path().display();
            ensure!(
                (largest_id as usize) < shape.vocabulary,
                "{path} holds the token id {largest_id}, and the vocabulary of {name} has only {}; \
                 prepare the data with this model",
                shape.vocabulary
            );
            let place = file.place(longest_row_index);
            ensure!(
                tokens <= shape.context,
                "{place} has {tokens} tokens, and the context of {name} is {0}; \
                 prepare the data with --max-length {0}",
                shape.context
            );
            if tokens > longest_row.1 {
                longest_row = (place, tokens);
            }
        }
        Ok(Self { settings, device, hardware, budget, data, repo, model, tokenizer, stops, longest_row })
    }

    /// The weights of its model, or of another of the same architecture.
    pub fn load(&self, repo: &Repo) -> Result<Weights> {
        // A head that is tied to the embeddings would load, and write nonsense.
        let fault = match self.model.saved_task().filter(|_| self.model.vocabulary(1.0).is_ok()) {
            Some(Task::Score) => "a reward model, for --method reward or --reward model",
            Some(Task::Steps) => "a process-reward model, for --method prm or --reward prm",
            _ => return self.model.load(repo, self.device, self.seed("head", 0)),
        };
        anyhow::bail!(UsageError(format!("{} writes no text: it is {fault}", self.repo.name())))
    }

    /// The seed of one random stream. No stream depends on how much another has drawn.
    pub fn seed(&self, purpose: &str, index: usize) -> u64 {
        xxhash_rust::xxh3::xxh3_64_with_seed(format!("{purpose} {index}").as_bytes(), self.settings.run.seed)
    }

    /// For a pass that is learned from.
    pub fn tape<'a>(&self, weights: &'a Weights) -> Tape<'a> {
        if self.settings.optimizer.recompute == Some(true) {
            Tape::recomputing(weights)
        } else {
            Tape::recording(weights)
        }
    }

    /// Takes the likeliest token each time.
    pub fn greedy(&self) -> Sampler<'_> {
        Sampler {
            temperature: 1.0,
            filter: Filter::GREEDY,
            stops: &self.stops,
            cache_bytes: self.budget.cache_bytes(),
            piece_tokens: self.budget.tokens(),
        }
    }

    /// What so many tokens take in generation's cache.
    pub fn cache_bytes(&self, tokens: usize) -> usize {
        tokens.saturating_mul(self.model.cache_bytes_per_token(self.hardware.precision))
    }
}

fn check_vocabulary(
    file: &PreparedFile,
    manifest: &Manifest,
    repo: &Repo,
    tokenizer: &Tokenizer,
) -> Result<()> {
    let (theirs, ours) = (manifest.special_ids, tokenizer.special());
    let difference = if manifest.vocabulary != tokenizer.fingerprint() {
        "vocabulary"
    } else if (theirs.bos, theirs.eos) != (ours.bos, ours.eos) {
        "set of special tokens"
    } else {
        return Ok(());
    };
    anyhow::bail!(
        "{} was made for {}, and {} has another {difference}; prepare the data again with --model {2}",
        file.path().display(),
        manifest.model,
        repo.name()
    )
}
