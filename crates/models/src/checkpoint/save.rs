//! Writes what `from_pretrained` loads.

use std::borrow::Cow;
use std::fs;
use std::path::Path;

use anyhow::Result;
use rlhf_ops::{Entry, Weights};
use serde_json::{Map, Value as Json, json};

use super::{Unwritten, WEIGHTS_FILE, Written, write_tensors};
use crate::head::VALUE_HEAD_PREFIX;
use crate::lora::{Adapted, merge};
use crate::{Model, Task};

impl Model {
    /// Whether a saved model has this weight as it is. A value head is of use only in training, and adapters
    /// are merged.
    pub fn saves(&self, entry: &Entry) -> bool {
        !entry.name.starts_with(VALUE_HEAD_PREFIX) && !self.plan.is_adapter(entry.param)
    }

    /// Writes the weights and config.json, with `extra` keys added, into an existing folder.
    pub fn save(&self, weights: &Weights, extra: &Map<String, Json>, folder: &Path) -> Result<Written> {
        self.save_config(extra, &folder.join("config.json"))?;
        let entries = self.layout().entries().iter().filter(|entry| self.saves(entry));
        let tensors =
            entries.map(|entry| Unwritten::new(&entry.name, &entry.shape, || self.merged(weights, entry)));
        write_tensors(&folder.join(WEIGHTS_FILE), tensors.collect())
    }

    /// A weight with all its digits, and its adapter added.
    fn merged<'a>(&self, weights: &'a Weights, entry: &Entry) -> Result<Cow<'a, [f32]>> {
        let mut weight = match self.origin.get().filter(|_| !weights.is_exact(entry.param)) {
            Some(source) => {
                let mut floats = vec![0.0; entry.shape.iter().product()];
                self.read_stored(entry, source, &mut floats).map(|_| floats.into())?
            }
            None => weights.read(entry.param)?,
        };
        if let Some(Adapted { adapter, stored, .. }) = self.plan.adapted(entry) {
            let (down, up) = (weights.read(adapter.down)?, weights.read(adapter.up)?);
            merge(weight.to_mut(), *stored, [&down, &up], adapter.down.rows, adapter.scale)?;
        }
        Ok(weight)
    }

    pub(super) fn save_config(&self, extra: &Map<String, Json>, path: &Path) -> Result<()> {
        Ok(fs::write(path, format!("{:#}\n", Json::from(self.saved_config(extra))))?)
    }

    fn saved_config(&self, extra: &Map<String, Json>) -> Map<String, Json> {
        let mut config = self.config.as_object().cloned().unwrap_or_default();
        config.insert("architectures".into(), json!([self.parts.heads.architecture]));
        config.insert("dtype".into(), json!("float32"));
        config.retain(|key, _| !["torch_dtype", super::adapter::BASE_HASH].contains(&key.as_str()));
        // `transformers` 5 calls every T5 tied, and earlier versions would drop the head of one that is not.
        if self.parts.heads.vocabulary.is_some_and(|(head, _)| head != self.parts.body.embeddings.tokens) {
            config.insert("tie_word_embeddings".into(), json!(false));
        }
        let labels: &[_] = match self.task {
            Task::Steps => &["wrong", "right"],
            Task::Score => &["reward"],
            Task::Language(_) | Task::Classify => &[],
        };
        if !labels.is_empty() {
            config.retain(|key, _| !matches!(key.as_str(), "num_labels" | "_num_labels"));
            let numbered = || labels.iter().copied().enumerate();
            config.insert("id2label".into(), numbered().map(|(id, label)| (id.to_string(), label)).collect());
            config.insert("label2id".into(), numbered().map(|(id, label)| (label, id)).collect());
        }
        config.extend(extra.clone());
        config
    }
}
