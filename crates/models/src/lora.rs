//! Low-rank adapters: which layers get one, and their names in PEFT.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use candle_core::{Device, Tensor};
use rlhf_ops::adapter::Adapter;
use rlhf_ops::linear::Stored;

#[derive(Clone, Debug, PartialEq)]
pub struct Lora {
    pub rank: usize,
    pub alpha: f64,
    /// The ends of layers' names. None stands for every linear layer but the heads.
    pub targets: Vec<String>,
}

/// A checkpoint's linear layer with its adapter.
pub struct Adapted {
    pub layer: String,
    pub adapter: Adapter,
    pub stored: Stored,
}

impl Lora {
    pub(crate) fn scale(&self) -> f32 {
        (self.alpha / self.rank as f64) as f32
    }

    pub(crate) fn wants(&self, layer: &str) -> bool {
        self.targets.is_empty() || self.targets.iter().any(|target| is_named(layer, target))
    }

    /// `layers` are those that could have an adapter.
    pub(crate) fn check_targets(&self, layers: &[String]) -> Result<()> {
        ensure!(!layers.is_empty(), "--unfrozen-layers 0 leaves no layer for an adapter");
        for target in &self.targets {
            ensure!(
                layers.iter().any(|layer| is_named(layer, target)),
                "--lora-targets names {target}, and the trained linear layers are {}",
                last_names(layers.iter().map(String::as_str)).join(", ")
            );
        }
        Ok(())
    }
}

/// PEFT's rule.
fn is_named(layer: &str, target: &str) -> bool {
    layer.strip_suffix(target).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}

/// Each once.
pub fn last_names<'a>(layers: impl Iterator<Item = &'a str>) -> Vec<&'a str> {
    Vec::from_iter(BTreeSet::from_iter(layers.filter_map(|layer| layer.rsplit('.').next())))
}

/// Those of a layer's `down` and `up` matrices.
pub fn tensor_names(layer: &str) -> [String; 2] {
    ["A", "B"].map(|half| format!("{layer}.lora_{half}.weight"))
}

/// Adds `scale × up × down` to a layer's `weight`.
pub fn merge(
    weight: &mut [f32],
    stored: Stored,
    [down, up]: [&[f32]; 2],
    rank: usize,
    scale: f32,
) -> Result<()> {
    let down = Tensor::from_slice(down, (rank, ()), &Device::Cpu)?;
    let up = Tensor::from_slice(up, ((), rank), &Device::Cpu)?;
    let change = match stored {
        Stored::OutIn => up.matmul(&down)?,
        Stored::InOut => down.t()?.matmul(&up.t()?)?,
    };
    let change: Vec<f32> = change.flatten_all()?.to_vec1()?;
    weight.iter_mut().zip(change).for_each(|(weight, change)| *weight += scale * change);
    Ok(())
}
