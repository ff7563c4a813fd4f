//! A saved model: what `from_pretrained` and `--model` load.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rlhf_models::Written;
use rlhf_ops::Weights;
use serde_json::{Map, Value, json};

use super::checkpoint::OWN_FILES;
use super::{RunFolder, cannot_write, card, sync};
use crate::job::Job;

/// A model as it stands after some step.
pub struct Snapshot<'a> {
    pub job: &'a Job,
    pub weights: &'a Weights,
    pub extra_config: Map<String, Value>,
    pub step: usize,
}

impl Snapshot<'_> {
    /// Into an existing folder. A model with adapters is only those, unless it `is_merged`. Gives the file of weights.
    pub(super) fn write(&self, folder: &Path, is_merged: bool) -> Result<Written> {
        let Self { job, weights, extra_config, step } = self;
        ensure!(weights.is_finite()?, "the weights have overflowed, so they are not saved; lower --lr");
        let is_adapter = job.model.has_adapters() && !is_merged;
        let written = if is_adapter {
            job.model.save_adapter(weights, job.repo.name(), extra_config, folder)?
        } else {
            job.model.save(weights, extra_config, folder)?
        };
        job.tokenizer.save(folder)?;
        fs::write(
            folder.join("README.md"),
            card::text(job, *step, if is_adapter { "peft" } else { "transformers" })?,
        )?;
        if job.model.vocabulary(1.0).is_ok() {
            let ends = if job.stops.len() > 1 { json!(job.stops) } else { json!(job.stops.first()) };
            let mut generation = json!({ "bos_token_id": job.tokenizer.special().bos, "eos_token_id": ends });
            if let Some(token) = job.model.start_token() {
                generation["decoder_start_token_id"] = token.into();
            }
            fs::write(folder.join("generation_config.json"), format!("{generation:#}\n"))?;
        }
        Ok(written)
    }
}

impl RunFolder {
    pub fn model_path(&self) -> PathBuf {
        self.path.join("model")
    }

    pub fn adapter_path(&self) -> PathBuf {
        self.path.join("adapter")
    }

    /// Where what is trained goes.
    fn trained_path(&self, job: &Job) -> PathBuf {
        if job.model.has_adapters() { self.adapter_path() } else { self.model_path() }
    }

    pub fn save(&self, snapshot: &Snapshot) -> Result<()> {
        self.replace_model(self.trained_path(snapshot.job), |draft| snapshot.write(draft, false).map(drop))
    }

    pub fn save_merged(&self, snapshot: &Snapshot) -> Result<()> {
        self.replace_model(self.model_path(), |draft| snapshot.write(draft, true).map(drop))
    }

    /// Makes a checkpoint's model or adapter the run's. The weights take no further space where a file can have two names.
    pub fn adopt(&self, job: &Job, checkpoint: &Path) -> Result<()> {
        self.replace_model(self.trained_path(job), |draft| {
            for entry in fs::read_dir(checkpoint)?.collect::<Result<Vec<_>, _>>()? {
                let (name, path) = (entry.file_name(), entry.path());
                let is_linked = || {
                    path.extension().is_some_and(|ending| ending == "safetensors")
                        && fs::hard_link(&path, draft.join(&name)).is_ok()
                };
                if !OWN_FILES.iter().any(|own| name == *own) && !is_linked() {
                    fs::copy(&path, draft.join(&name))?;
                }
            }
            Ok(())
        })
    }

    /// The folder `model` is whole at every moment that it exists.
    fn replace_model(&self, model: PathBuf, write: impl Fn(&Path) -> Result<()>) -> Result<()> {
        let replace = || {
            let draft = self.draft()?;
            write(draft.path())?;
            let files = fs::read_dir(draft.path())?.collect::<Result<Vec<_>, _>>()?;
            files.iter().try_for_each(|file| sync(&file.path()))?;
            if model.exists() {
                // Only the weights matter from one save to the next, so files can be replaced one by one.
                files.iter().try_for_each(|file| fs::rename(file.path(), model.join(file.file_name())))?;
            } else {
                fs::rename(draft.path(), &model)?;
            }
            sync(&model).and_then(|()| sync(&self.path))
        };
        replace().with_context(|| cannot_write(&model))
    }
}
