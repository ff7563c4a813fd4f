//! The settings that every method uses.

use std::path::PathBuf;

use clap::{Args, ValueEnum, value_parser};
use rlhf_ops::optimizer::{Hyperparameters, Rule};
use schemars::JsonSchema;
use serde::Serialize;

use super::value::{Layers, Switch, below_one, count, count_or_zero, not_negative, positive};
use crate::device::DeviceSettings;
use crate::method::MethodName;

#[derive(Args, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub struct RunSettings {
    /// The prepared file to train on, or a folder or glob of its shards
    #[arg(long, value_name = "FILE")]
    pub data: Option<PathBuf>,
    /// A hub id or a folder [default: the file's own]
    #[arg(long, value_name = "X")]
    pub model: Option<String>,
    /// How to train [default: by the file's kind]
    #[arg(long)]
    pub method: Option<MethodName>,
    /// Built-in settings: imdb, sql-dpo, sql-dpo-sft, prm, gsm8k, imdb-t5, imdb-zero-shot, imdb-control,
    /// bbh-answer, bbh-self-judge or none [default: by the file's recipe]
    #[arg(long, value_name = "NAME")]
    pub preset: Option<String>,
    /// Settings in TOML or JSON, named as the flags are
    #[arg(long, value_name = "FILE")]
    #[serde(skip)]
    pub config: Option<PathBuf>,
    /// The run's folder, which must be new or empty [default: a new one under runs/]
    #[arg(long, value_name = "FOLDER", visible_alias = "output-dir")]
    pub out: Option<PathBuf>,
    /// Go on with a stopped run, from its newest checkpoint
    #[arg(long, value_name = "RUN")]
    #[serde(skip)]
    pub resume: Option<PathBuf>,
    /// Print the resolved settings and the memory needed, and stop
    #[arg(long, switch = false)]
    #[serde(skip)]
    pub dry_run: bool,
    /// Seeds every random choice
    #[arg(long, value_name = "N", default_value_t = 0, value_parser = value_parser!(u64).range(..=i64::MAX as u64))]
    pub seed: u64,
    #[command(flatten)]
    #[serde(flatten)]
    pub device: DeviceSettings,
    /// Threads to work on, in each process [default: its share of the cores]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=1024))]
    pub threads: Option<u16>,
    /// The memory to plan for [default: what the machine, its control group or the GPU has free]
    #[arg(long, value_name = "X", value_parser = positive)]
    pub memory_gb: Option<f64>,
    /// Stop after this many optimizer steps
    #[arg(long, value_name = "N", value_parser = count, visible_alias = "max-steps")]
    pub steps: Option<usize>,
    /// Stop after this many passes over the file [default: 1]
    #[arg(long, value_name = "N", value_parser = count)]
    pub epochs: Option<usize>,
    /// Take the rows in the file's order
    #[arg(long, switch = false)]
    pub no_shuffle: bool,
    /// Evaluate at the start, at the end and every so many steps; 0 for never
    #[arg(long, value_name = "N", default_value_t = 100, value_parser = count_or_zero)]
    pub eval_every: usize,
    /// Evaluate on only the first so many held-out rows [default: all]
    #[arg(long, value_name = "N", value_parser = count)]
    pub eval_rows: Option<usize>,
    /// Save a checkpoint every so many steps, at the best evaluation and at the end; 0 saves only the final model
    #[arg(long, value_name = "N", default_value_t = 500, value_parser = count_or_zero)]
    pub save_every: usize,
    /// Keep this many of the newest checkpoints, and the best
    #[arg(long, value_name = "N", default_value_t = 2, value_parser = count)]
    pub keep_checkpoints: usize,
}

#[derive(Args, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub struct OptimizerSettings {
    /// Rows or responses per optimizer step, over all processes [default: 16; 64 for GRPO]
    #[arg(long, value_name = "N", default_value_t = 16, hide_default_value = true, value_parser = count)]
    pub batch_size: usize,
    /// Work through a batch in pieces of about this many tokens; changes memory, not the gradient
    /// [default: 1280 on a CPU and 16384 on a GPU, or what memory allows]
    #[arg(long, value_name = "N", value_parser = count)]
    pub piece_tokens: Option<usize>,
    /// Compute each layer again in the backward pass, rather than keep its activations [default: if memory needs it]
    #[arg(long, optional_switch(), visible_alias = "gradient-checkpointing")]
    pub recompute: Option<bool>,
    /// Generate in waves whose cache stays under this size [default: 1024 on a CPU and an eighth of a GPU, or what memory allows]
    #[arg(long, value_name = "N", value_parser = count)]
    pub generation_mb: Option<usize>,
    /// The learning rate [default: 5e-7 for DPO, 1e-6 for PPO and GRPO, else 1e-5; ten times that with LoRA]
    #[arg(long, value_name = "X", default_value_t = 1e-5, hide_default_value = true, value_parser = not_negative)]
    #[arg(visible_alias = "learning-rate")]
    pub lr: f64,
    /// The update rule
    #[arg(long, default_value = "adamw")]
    pub optimizer: OptimizerName,
    /// How the rate falls after the warm-up
    #[arg(long, default_value = "constant")]
    pub schedule: Curve,
    /// Steps over which the rate rises from zero [default: a tenth of the run, up to 100]
    #[arg(long, value_name = "N", value_parser = count_or_zero)]
    pub warmup: Option<usize>,
    /// The rate that a linear or cosine schedule falls to
    #[arg(long, value_name = "X", default_value_t = 0.0, value_parser = not_negative)]
    pub final_lr: f64,
    /// The steps, warm-up included, after which it has fallen that far [default: the run's]
    #[arg(long, value_name = "N", value_parser = count)]
    pub schedule_steps: Option<usize>,
    /// Applies to every trained weight
    #[arg(long, value_name = "X", default_value_t = 0.0, value_parser = not_negative)]
    pub weight_decay: f64,
    /// Scale a larger gradient down to this norm; 0 for never
    #[arg(long, value_name = "X", default_value_t = 1.0, value_parser = not_negative)]
    pub max_grad_norm: f64,
    /// Adam's decay of the gradient's mean
    #[arg(long, value_name = "X", default_value_t = 0.9, value_parser = below_one)]
    pub adam_beta1: f64,
    /// Adam's decay of the gradient's square
    #[arg(long, value_name = "X", default_value_t = 0.999, value_parser = below_one)]
    pub adam_beta2: f64,
    /// RMSprop's decay of the gradient's square
    #[arg(long, value_name = "X", default_value_t = 0.99, value_parser = below_one)]
    pub rmsprop_alpha: f64,
    /// Added to Adam's and RMSprop's denominator
    #[arg(long, value_name = "X", default_value = "1e-8", value_parser = positive)]
    pub adam_epsilon: f64,
    /// Train only this many top layers, and freeze all below them
    #[arg(long, value_name = "N|all", default_value = "all")]
    pub unfrozen_layers: Layers,
}

#[derive(Clone, Copy, ValueEnum, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum OptimizerName {
    Adamw,
    Adam,
    Rmsprop,
}

#[derive(Clone, Copy, ValueEnum, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Curve {
    Constant,
    Linear,
    Cosine,
}

impl OptimizerSettings {
    pub fn hyperparameters(&self) -> Hyperparameters {
        Hyperparameters {
            rule: match self.optimizer {
                OptimizerName::Adamw => Rule::AdamW,
                OptimizerName::Adam => Rule::Adam,
                OptimizerName::Rmsprop => Rule::RmsProp,
            },
            beta1: self.adam_beta1,
            beta2: if matches!(self.optimizer, OptimizerName::Rmsprop) {
                self.rmsprop_alpha
            } else {
                self.adam_beta2
            },
            epsilon: self.adam_epsilon,
            weight_decay: self.weight_decay,
        }
    }
}
