//! Adapters on disk, as PEFT stores them.

use std::collections::HashSet;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use rlhf_hub::{ADAPTER_CONFIG, MERGED_CONFIG, Repo};
use rlhf_ops::linear::Stored as Order;
use rlhf_ops::{Entry, Weights};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value as Json};

use super::{Stored, Unwritten, Written, write_tensors};
use crate::head::VALUE_HEAD_PREFIX;
use crate::lora::{self, last_names, tensor_names};
use crate::{Model, Task, Trained};

/// The key of the saved config that tells whether the model under the adapter is still the same.
pub const BASE_HASH: &str = "adapter_base_hash";
const TENSORS: &str = "adapter_model.safetensors";
/// What PEFT puts before a model's own tensor names.
const PREFIX: &str = "base_model.model.";

#[derive(Serialize, Deserialize)]
struct Config {
    peft_type: String,
    task_type: String,
    base_model_name_or_path: String,
    r: usize,
    lora_alpha: f64,
    target_modules: Json,
    /// Heads, which are stored whole.
    modules_to_save: Option<Vec<String>>,
    fan_in_fan_out: bool,
}

impl Model {
    /// Writes the config, with `extra` keys added, and the adapters that belong on the model `base`.
    pub fn save_adapter(
        &self,
        weights: &Weights,
        base: &str,
        extra: &Map<String, Json>,
        folder: &Path,
    ) -> Result<Written> {
        let (plan, lora) = (&self.plan, self.plan.lora.as_ref().context("the model has no adapters")?);
        let mut extra = extra.clone();
        extra.insert(BASE_HASH.into(), self.base_hash.get().map(u128::to_string).into());
        self.save_config(&extra, &folder.join(MERGED_CONFIG))?;
        let is_saved = |entry: &&Entry| entry.param.trained && !entry.name.starts_with(VALUE_HEAD_PREFIX);
        let saved = || self.layout().entries().iter().filter(is_saved);
        let heads = saved().filter(|entry| !plan.is_adapter(entry.param));
        let mut heads =
            Vec::from_iter(heads.filter_map(|entry| Some(entry.name.split_once('.')?.0.to_owned())));
        heads.dedup();
        let layers = plan.adapted.iter().map(|adapted| &*adapted.layer);
        let targets = match plan.trained {
            Trained::All if lora.targets.is_empty() => last_names(layers),
            Trained::All => lora.targets.iter().map(String::as_str).collect(),
            _ => layers.collect(),
        };
        let task = match self.task {
            Task::Language(_) if self.start_token().is_some() => "SEQ_2_SEQ_LM",
            Task::Language(_) => "CAUSAL_LM",
            Task::Steps => "TOKEN_CLS",
            Task::Score | Task::Classify => "SEQ_CLS",
        };
        let config = Config {
            peft_type: "LORA".into(),
            task_type: task.into(),
            base_model_name_or_path: base.into(),
            r: lora.rank,
            lora_alpha: lora.alpha,
            target_modules: targets.into(),
            modules_to_save: Some(heads).filter(|heads| !heads.is_empty()),
            fan_in_fan_out: plan.adapted.iter().any(|adapted| adapted.stored == Order::InOut),
        };
        fs::write(folder.join(ADAPTER_CONFIG), serde_json::to_string_pretty(&config)? + "\n")?;
        let tensors = saved().map(|Entry { name, shape, param }| {
            Unwritten::new(&format!("{PREFIX}{name}"), shape, || weights.read(*param))
        });
        write_tensors(&folder.join(TENSORS), tensors.collect())
    }
}

/// A saved adapter, which is merged into its base model's weights as those are read.
pub struct Overlay {
    config: Config,
    tensors: Stored,
}

impl Overlay {
    /// With the model that it was trained on.
    pub fn open(repo: &Repo) -> Result<(Self, Repo)> {
        let config: Config =
            serde_json::from_slice(&fs::read(repo.file(ADAPTER_CONFIG)?)?).context(ADAPTER_CONFIG)?;
        let base = Repo::model(&config.base_model_name_or_path)
            .context("it needs the model that it was trained on")?;
        Ok((Self { config, tensors: Stored::open_file(&repo.file(TENSORS)?)? }, base))
    }

    /// Fails if it holds a tensor that would not be read for these parameters.
    pub fn check_unread(&self, entries: &[Entry]) -> Result<()> {
        let layers = entries.iter().filter_map(|entry| entry.name.strip_suffix(".weight"));
        let read: HashSet<_> =
            layers.flat_map(tensor_names).chain(entries.iter().map(|entry| entry.name.clone())).collect();
        let heads = self.config.modules_to_save.as_deref().unwrap_or_default();
        let is_read = |name: &str| read.contains(name) || heads.iter().any(|head| name.starts_with(head));
        let unread =
            self.tensors.names().filter(|name| !name.strip_prefix(PREFIX).is_some_and(is_read)).min();
        ensure!(unread.is_none(), "its adapter has {}, which fits no layer", unread.unwrap_or_default());
        Ok(())
    }

    /// Where a head's tensor is, if the adapter has it.
    pub fn whole(&self, name: &str) -> Option<(&Stored, String)> {
        let name = format!("{PREFIX}{name}");
        self.tensors.shape(&name).map(|_| (&self.tensors, name))
    }

    pub fn adapts(&self, entry: &Entry) -> bool {
        entry.name.strip_suffix(".weight").is_some_and(|layer| self.whole(&tensor_names(layer)[0]).is_some())
    }

    /// Adds a weight's adapter to it, if it has one.
    pub fn merge(&self, entry: &Entry, weight: &mut [f32]) -> Result<()> {
        let (Some(layer), &[rows, cols]) = (entry.name.strip_suffix(".weight"), &*entry.shape) else {
            return Ok(());
        };
        let [down, up] = tensor_names(layer).map(|name| format!("{PREFIX}{name}"));
        let (rank, shapes) = (self.config.r, [&down, &up].map(|name| self.tensors.shape(name)));
        let (order, inputs, outputs) =
            if self.config.fan_in_fan_out { (Order::InOut, rows, cols) } else { (Order::OutIn, cols, rows) };
        if shapes == [None, None] {
            return Ok(());
        }
        ensure!(
            shapes == [Some(&[rank, inputs][..]), Some(&[outputs, rank])],
            "its adapter does not fit {layer}"
        );
        let halves = [self.tensors.whole(&down)?, self.tensors.whole(&up)?];
        lora::merge(
            weight,
            order,
            [&halves[0], &halves[1]],
            rank,
            (self.config.lora_alpha / rank as f64) as f32,
        )
    }
}
