//! DistilBERT: a bidirectional encoder with a norm after each part of a layer.

use anyhow::{Context, Result, ensure};
use rlhf_ops::activation::Activation;
use rlhf_ops::attention::Attention;
use rlhf_ops::embedding::embed;
use rlhf_ops::linear::{Linear, Stored};
use rlhf_ops::norm::LayerNorm;
use rlhf_ops::{Forest, LayerCache, Param, Tape, Value};
use serde::Deserialize;

use super::{Family, Json, Shape};
use crate::head::{Head, Heads, Task};
use crate::model::labels;
use crate::plan::Plan;

const EPSILON: f32 = 1e-12;

#[derive(Deserialize)]
#[serde(default)]
struct Config {
    vocab_size: usize,
    max_position_embeddings: usize,
    dim: usize,
    hidden_dim: usize,
    n_layers: usize,
    n_heads: usize,
    activation: String,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            vocab_size: 30522,
            max_position_embeddings: 512,
            dim: 768,
            hidden_dim: 3072,
            n_layers: 6,
            n_heads: 12,
            activation: "gelu".into(),
        }
    }
}

struct Layer {
    query_key_value: Linear,
    attention_output: Linear,
    attention_norm: LayerNorm,
    expand: Linear,
    contract: Linear,
    output_norm: LayerNorm,
}

struct DistilBert {
    shape: Shape,
    tokens: Param,
    positions: Param,
    embedding_norm: LayerNorm,
    layers: Vec<Layer>,
    attention: Attention,
    activation: Activation,
}

pub fn declare(json: &Json, task: Task, plan: &mut Plan) -> Result<(Box<dyn Family>, Heads)> {
    ensure!(
        task == Task::Classify,
        "DistilBERT reads in both directions, so it can only be a reward classifier"
    );
    let config = Config::deserialize(json).context("config.json")?;
    let shape = Shape {
        layers: config.n_layers,
        width: config.dim,
        heads: config.n_heads,
        inner_width: config.hidden_dim,
        vocabulary: config.vocab_size,
        context: config.max_position_embeddings,
    }
    .checked()?;
    let Shape { width, heads, inner_width, .. } = shape;
    let head_width = width / heads;

    let body = DistilBert {
        shape,
        tokens: plan.table("distilbert.embeddings.word_embeddings", shape.vocabulary, width),
        positions: plan.table("distilbert.embeddings.position_embeddings", shape.context, width),
        embedding_norm: plan.layer_norm("distilbert.embeddings.LayerNorm", width, EPSILON),
        layers: plan.layers(shape.layers, |plan, index| {
            let name = |part| format!("distilbert.transformer.layer.{index}.{part}");
            let projections = ["attention.q_lin", "attention.k_lin", "attention.v_lin"].map(name);
            Layer {
                query_key_value: plan.stacked_linear(&projections, width, width),
                attention_output: plan.linear(&name("attention.out_lin"), Stored::OutIn, width, width),
                attention_norm: plan.layer_norm(&name("sa_layer_norm"), width, EPSILON),
                expand: plan.linear(&name("ffn.lin1"), Stored::OutIn, width, inner_width),
                contract: plan.linear(&name("ffn.lin2"), Stored::OutIn, inner_width, width),
                output_norm: plan.layer_norm(&name("output_layer_norm"), width, EPSILON),
            }
        })?,
        attention: Attention { heads, head_width, scale: (head_width as f32).sqrt().recip(), causal: false },
        activation: super::activation(&config.activation)?,
    };
    let head = Head {
        hidden: Some((plan.linear("pre_classifier", Stored::OutIn, width, width), Activation::Relu)),
        output: plan.linear("classifier", Stored::OutIn, width, labels(json).len()),
    };
    let heads =
        Heads { architecture: "DistilBertForSequenceClassification", vocabulary: None, head: Some(head) };
    Ok((Box::new(body), heads))
}

impl Family for DistilBert {
    fn shape(&self) -> Shape {
        self.shape
    }

    fn prefix(&self) -> &'static str {
        "distilbert."
    }

    fn embed<'a>(&self, tape: &mut Tape<'a>, forest: &'a Forest) -> Result<Value> {
        let summed = embed(tape, [(self.tokens, forest.tokens()), (self.positions, forest.positions())])?;
        Ok(self.embedding_norm.forward(tape, &summed)?)
    }

    fn attend<'a>(
        &self,
        layer: usize,
        tape: &mut Tape<'a>,
        input: &Value,
        forest: &'a Forest,
        cache: Option<&mut LayerCache>,
    ) -> Result<Value> {
        let projected = self.layers[layer].query_key_value.forward(tape, input)?;
        Ok(self.attention.forward(tape, &projected, forest, cache)?)
    }

    fn update(&self, layer: usize, tape: &mut Tape, input: &Value, attended: &Value) -> Result<Value> {
        let layer = &self.layers[layer];
        let summed = layer.attention_output.forward_onto(tape, attended, input)?;
        let stream = layer.attention_norm.forward(tape, &summed)?;
        let expanded = layer.expand.forward(tape, &stream)?;
        let activated = self.activation.forward(tape, &expanded)?;
        let summed = layer.contract.forward_onto(tape, &activated, &stream)?;
        Ok(layer.output_norm.forward(tape, &summed)?)
    }
}
