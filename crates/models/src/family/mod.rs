//! One file per model family, listed in [`FAMILIES`].

mod distilbert;
mod gpt2;

use anyhow::{Context, Result, bail, ensure};
use rlhf_ops::activation::Activation;
use rlhf_ops::{Forest, LayerCache, Tape, Value};
use serde_json::Value as Json;

use crate::head::{Heads, Task};
use crate::plan::Plan;

type Declare = fn(&Json, Task, &mut Plan) -> Result<(Box<dyn Family>, Heads)>;

/// By `model_type` in config.json.
const FAMILIES: &[(&str, Declare)] = &[("distilbert", distilbert::declare), ("gpt2", gpt2::declare)];

/// A model's sizes.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub layers: usize,
    pub width: usize,
    pub heads: usize,
    /// The width inside a layer's feed-forward part.
    pub inner_width: usize,
    pub vocabulary: usize,
    /// The longest sequence, in tokens.
    pub context: usize,
}

impl Shape {
    fn checked(self) -> Result<Self> {
        let Self { layers, width, heads, inner_width, vocabulary, context } = self;
        ensure!((1..=1024).contains(&layers), "it gives {layers} layers; the limit is 1 to 1,024");
        let sizes = [width, heads, inner_width, vocabulary, context];
        ensure!(
            sizes.iter().all(|size| (1..=1 << 24).contains(size)),
            "a size is 0 or over 16 million: {self:?}"
        );
        ensure!(width % heads == 0, "a width of {width} does not divide among {heads} heads");
        Ok(self)
    }
}

/// A layer is split after attention, the only operation that needs other rows, so that the last layer
/// can finish just the rows that are scored.
pub trait Family: Send + Sync {
    fn shape(&self) -> Shape;

    /// What the names of the body's tensors start with, unless it was saved without a head.
    fn prefix(&self) -> &'static str;

    fn embed<'a>(&self, tape: &mut Tape<'a>, forest: &'a Forest) -> Result<Value>;

    /// A layer up to attention's output.
    fn attend<'a>(
        &self,
        layer: usize,
        tape: &mut Tape<'a>,
        input: &Value,
        forest: &'a Forest,
        cache: Option<&mut LayerCache>,
    ) -> Result<Value>;

    /// The rest of that layer.
    fn update(&self, layer: usize, tape: &mut Tape, input: &Value, attended: &Value) -> Result<Value>;

    /// Whatever follows the last layer.
    fn finish(&self, _tape: &mut Tape, states: Value) -> Result<Value> {
        Ok(states)
    }
}

pub fn declare(config: &Json, task: Task, plan: &mut Plan) -> Result<(Box<dyn Family>, Heads)> {
    let model_type = config["model_type"].as_str().context("config.json has no model_type")?;
    let Some((_, declare)) = FAMILIES.iter().find(|(name, _)| *name == model_type) else {
        let known: Vec<_> = FAMILIES.iter().map(|(name, _)| *name).collect();
        bail!("its model_type is `{model_type}`, and the supported ones are {}", known.join(", "));
    };
    declare(config, task, plan)
}

/// By its name in `transformers`.
fn activation(name: &str) -> Result<Activation> {
    Ok(match name {
        "gelu" => Activation::Gelu,
        "gelu_new" | "gelu_fast" | "gelu_pytorch_tanh" => Activation::GeluTanh,
        "relu" => Activation::Relu,
        _ => bail!("the activation `{name}` is not implemented"),
    })
}
