//! Writes what `from_pretrained` loads.

use std::borrow::Cow;
use std::fs;
use std::path::Path;

use anyhow::Result;
use rlhf_ops::Weights;
use serde_json::{Map, Value as Json, json};

use super::{Unwritten, WEIGHTS_FILE, write_tensors};
use crate::head::VALUE_HEAD_PREFIX;
use crate::{Model, Task};

impl Model {
    /// Whether a saved model has the weight of this name. A value head is of use only in training.
    pub fn saves(&self, name: &str) -> bool {
        !name.starts_with(VALUE_HEAD_PREFIX)
    }

    /// Writes the weights and config.json, with `extra` keys added, into an existing folder.
    pub fn save(&self, weights: &Weights, extra: &Map<String, Json>, folder: &Path) -> Result<()> {
        fs::write(folder.join("config.json"), format!("{:#}\n", Json::from(self.saved_config(extra))))?;
        let entries = self.layout().entries().iter().filter(|entry| self.saves(&entry.name));
        let tensors = entries.map(|entry| {
            Unwritten::new(&entry.name, &entry.shape, move || {
                match self.origin.get().filter(|_| !weights.is_exact(entry.param)) {
                    Some(stored) => self.original(entry, stored).map(Cow::Owned),
                    None => weights.read(entry.param),
                }
            })
        });
        write_tensors(&folder.join(WEIGHTS_FILE), tensors.collect())
    }

    fn saved_config(&self, extra: &Map<String, Json>) -> Map<String, Json> {
        let mut config = self.config.as_object().cloned().unwrap_or_default();
        config.insert("architectures".into(), json!([self.parts.heads.architecture]));
        config.insert("dtype".into(), json!("float32"));
        config.shift_remove("torch_dtype");
        // `transformers` 5 calls every T5 tied, and earlier versions would drop the head of one that is not.
        if self.parts.heads.vocabulary.is_some_and(|(head, _)| head != self.parts.body.embeddings.tokens) {
            config.insert("tie_word_embeddings".into(), json!(false));
        }
        if self.task == Task::Steps {
            config.retain(|key, _| !matches!(key.as_str(), "num_labels" | "_num_labels"));
            config.insert("id2label".into(), json!({ "0": "wrong", "1": "right" }));
            config.insert("label2id".into(), json!({ "wrong": 0, "right": 1 }));
        }
        config.extend(extra.clone());
        config
    }
}
