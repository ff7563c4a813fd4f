//! One file per model family, listed in [`FAMILIES`]. Each reads its config and declares its parameters.

mod bart;
mod bert;
mod gpt2;
mod llama;
mod t5;

use anyhow::{Context, Result, bail, ensure};
use rlhf_ops::activation::Activation;
use serde::de::DeserializeOwned;
use serde_json::Value as Json;

use crate::head::{Heads, Task};
use crate::plan::Plan;
use crate::shape::Shape;
use crate::stack::Stack;

type Declare = fn(&Json, Task, &mut Plan) -> Result<Declared>;

/// By `model_type` in config.json.
const FAMILIES: &[(&str, Declare)] = &[
    ("bart", bart::declare),
    ("bert", bert::declare),
    ("distilbert", bert::declare),
    ("gpt2", gpt2::declare),
    ("llama", llama::declare),
    ("mistral", llama::declare),
    ("qwen2", llama::declare),
    ("qwen3", llama::declare),
    ("roberta", bert::declare),
    ("t5", t5::declare),
];

pub struct Declared {
    pub shape: Shape,
    /// What the heads sit on.
    pub body: Stack,
    pub encoder: Option<Encoder>,
    pub heads: Heads,
    /// What the names of the body's tensors start with, unless it was saved without a head.
    pub prefix: String,
}

pub struct Encoder {
    pub stack: Stack,
    /// The decoder's first input.
    pub start_token: u32,
}

pub fn declare(config: &Json, task: Task, plan: &mut Plan) -> Result<Declared> {
    let model_type = model_type(config)?;
    let Some((_, declare)) = FAMILIES.iter().find(|(name, _)| *name == model_type) else {
        let known: Vec<_> = FAMILIES.iter().map(|(name, _)| *name).collect();
        bail!("its model_type is `{model_type}`, and the supported ones are {}", known.join(", "));
    };
    refuse(config, &["quantization_config", "per_layer_config", "pruned_heads"])?;
    let parts = declare(config, task, plan)?;
    // `transformers` lets this override the mask of every attention in a model.
    let is_causal = &config["is_causal"];
    ensure!(
        is_causal.is_null() || (parts.encoder.is_none() && *is_causal == parts.body.is_causal()),
        "an is_causal of {is_causal} is not implemented for {model_type}"
    );
    Ok(parts)
}

/// Each pair is another name that `transformers` takes for a setting and prefers, and the setting's own.
fn settings<T: DeserializeOwned>(config: &Json, synonyms: &[(&str, &str)]) -> Result<T> {
    let mut config = config.clone();
    for (other, own) in synonyms {
        if let Some(value) = config.get(other).cloned() {
            config[own] = value;
        }
    }
    serde_json::from_value(config).context("config.json")
}

fn model_type(config: &Json) -> Result<&str> {
    config["model_type"].as_str().context("config.json has no model_type")
}

/// By its name in `transformers`.
fn activation(name: &str) -> Result<Activation> {
    Ok(match name {
        "gelu" => Activation::Gelu,
        "gelu_new" | "gelu_fast" | "gelu_pytorch_tanh" => Activation::GeluTanh,
        "relu" => Activation::Relu,
        "silu" | "swish" => Activation::Silu,
        _ => bail!("the activation `{name}` is not implemented"),
    })
}

/// Fails if the config turns on any of these options.
fn refuse(config: &Json, options: &[&str]) -> Result<()> {
    match options.iter().find(|&option| is_on(&config[option])) {
        Some(option) => bail!("{option} is not implemented"),
        None => Ok(()),
    }
}

fn is_on(option: &Json) -> bool {
    match option {
        Json::Null | Json::Bool(false) => false,
        Json::Object(entries) => !entries.is_empty(),
        _ => true,
    }
}

fn no_classifier<T>(family: &str) -> Result<T> {
    bail!(
        "{family} cannot be a text classifier here; use a BERT, DistilBERT or RoBERTa one, or --reward model for a reward model"
    )
}
