//! Writes what `from_pretrained` loads.

use std::collections::HashMap;
use std::fs;
use std::path::Path;

use anyhow::Result;
use rlhf_ops::Weights;
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Map, Value as Json, json};

use super::WEIGHTS_FILE;
use crate::head::VALUE_HEAD_PREFIX;
use crate::{Model, Task};

impl Model {
    /// Writes the weights and config.json, with `extra` keys added, into an existing folder.
    pub fn save(&self, weights: &Weights, extra: &Map<String, Json>, folder: &Path) -> Result<()> {
        let config_path = folder.join("config.json");
        fs::write(&config_path, format!("{:#}\n", Json::from(self.saved_config(extra))))?;

        let entries =
            self.layout().entries().iter().filter(|entry| !entry.name.starts_with(VALUE_HEAD_PREFIX));
        let views = entries.map(|entry| {
            let bytes = bytemuck::cast_slice(weights.get(entry.param));
            Ok((&entry.name, TensorView::new(Dtype::F32, entry.shape.clone(), bytes)?))
        });
        let format = HashMap::from([("format".to_owned(), "pt".to_owned())]);
        let path = folder.join(WEIGHTS_FILE);
        safetensors::serialize_to_file(views.collect::<Result<Vec<_>>>()?, Some(format), &path)?;
        // The library writes through a temporary file, which only its owner may read.
        Ok(fs::set_permissions(path, fs::metadata(config_path)?.permissions())?)
    }

    fn saved_config(&self, extra: &Map<String, Json>) -> Map<String, Json> {
        let mut config = self.config.as_object().cloned().unwrap_or_default();
        config.insert("architectures".into(), json!([self.heads.architecture]));
        config.insert("dtype".into(), json!("float32"));
        config.shift_remove("torch_dtype");
        if self.task == Task::Steps {
            config.retain(|key, _| !matches!(key.as_str(), "num_labels" | "_num_labels"));
            config.insert("id2label".into(), json!({ "0": "wrong", "1": "right" }));
            config.insert("label2id".into(), json!({ "wrong": 0, "right": 1 }));
        }
        config.extend(extra.clone());
        config
    }
}
