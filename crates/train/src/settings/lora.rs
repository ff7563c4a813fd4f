//! The settings of low-rank adapters, which every method can train in place of the weights.

use anyhow::{Result, ensure};
use clap::{Args, value_parser};
use rlhf_format::UsageError;
use rlhf_models::Lora;
use schemars::JsonSchema;
use serde::Serialize;

use super::value::positive;

const EVERY_LAYER: &str = "all-linear";

#[derive(Args, Default, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub struct LoraSettings {
    /// Freeze the weights, and train adapters of this rank; 0 for none
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(..=4096), visible_alias = "lora-r")]
    lora_rank: Option<u16>,
    /// An adapter's output is multiplied by this over its rank [default: twice the rank]
    #[arg(long, value_name = "X", value_parser = positive)]
    lora_alpha: Option<f64>,
    /// The layers to adapt, by the ends of their names with commas between, as in q_proj,v_proj [default: all-linear]
    #[arg(long, value_name = "NAMES", visible_alias = "lora-target-modules")]
    lora_targets: Option<String>,
}

impl LoraSettings {
    pub fn is_on(&self) -> bool {
        self.lora_rank.is_some_and(|rank| rank > 0)
    }

    /// Fills in the defaults.
    pub fn settle(&mut self) -> Result<Option<Lora>> {
        let is_plain = self.lora_alpha.is_none() && self.lora_targets.is_none();
        ensure!(
            is_plain || self.lora_rank.is_some(),
            UsageError("--lora-alpha and --lora-targets need --lora-rank".into())
        );
        let Some(rank) = self.lora_rank.filter(|_| self.is_on()) else { return Ok(None) };
        let alpha = *self.lora_alpha.get_or_insert(2.0 * f64::from(rank));
        let names = self.lora_targets.get_or_insert(EVERY_LAYER.into());
        let mut targets =
            Vec::from_iter(names.split([',', ' ']).filter(|name| !name.is_empty()).map(String::from));
        ensure!(!targets.is_empty(), UsageError("--lora-targets names no layer".into()));
        if targets == [EVERY_LAYER] {
            targets.clear();
        }
        Ok(Some(Lora { rank: rank.into(), alpha, targets }))
    }
}
