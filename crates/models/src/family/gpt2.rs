//! GPT-2: a causal decoder with learned positions and a norm before each part of a layer.

use anyhow::{Context, Result, bail, ensure};
use rlhf_ops::activation::Activation;
use rlhf_ops::attention::Attention;
use rlhf_ops::embedding::embed;
use rlhf_ops::linear::{Linear, Stored};
use rlhf_ops::norm::LayerNorm;
use rlhf_ops::{Forest, LayerCache, Param, Tape, Value};
use serde::Deserialize;

use super::{Family, Json, Shape};
use crate::head::{Head, Heads, Task};
use crate::plan::Plan;

#[derive(Deserialize)]
#[serde(default)]
struct Config {
    vocab_size: usize,
    n_positions: usize,
    n_embd: usize,
    n_layer: usize,
    n_head: usize,
    n_inner: Option<usize>,
    activation_function: String,
    layer_norm_epsilon: f32,
    scale_attn_weights: bool,
    scale_attn_by_inverse_layer_idx: bool,
    add_cross_attention: bool,
    tie_word_embeddings: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            vocab_size: 50257,
            n_positions: 1024,
            n_embd: 768,
            n_layer: 12,
            n_head: 12,
            n_inner: None,
            activation_function: "gelu_new".into(),
            layer_norm_epsilon: 1e-5,
            scale_attn_weights: true,
            scale_attn_by_inverse_layer_idx: false,
            add_cross_attention: false,
            tie_word_embeddings: true,
        }
    }
}

struct Layer {
    attention_norm: LayerNorm,
    query_key_value: Linear,
    attention: Attention,
    attention_output: Linear,
    feed_forward_norm: LayerNorm,
    expand: Linear,
    contract: Linear,
}

struct Gpt2 {
    shape: Shape,
    tokens: Param,
    positions: Param,
    layers: Vec<Layer>,
    activation: Activation,
    final_norm: LayerNorm,
}

pub fn declare(config: &Json, task: Task, plan: &mut Plan) -> Result<(Box<dyn Family>, Heads)> {
    let config = Config::deserialize(config).context("config.json")?;
    ensure!(!config.add_cross_attention, "add_cross_attention is not implemented");
    let shape = Shape {
        layers: config.n_layer,
        width: config.n_embd,
        heads: config.n_head,
        inner_width: config.n_inner.unwrap_or(config.n_embd.saturating_mul(4)),
        vocabulary: config.vocab_size,
        context: config.n_positions,
    }
    .checked()?;
    let Shape { width, heads, inner_width, .. } = shape;
    let (head_width, epsilon) = (width / heads, config.layer_norm_epsilon);

    let tokens = plan.table("transformer.wte", shape.vocabulary, width);
    let positions = plan.table("transformer.wpe", shape.context, width);
    let layers = plan.layers(shape.layers, |plan, index| {
        let name = |part| format!("transformer.h.{index}.{part}");
        let by_width = if config.scale_attn_weights { (head_width as f32).sqrt() } else { 1.0 };
        let by_depth = if config.scale_attn_by_inverse_layer_idx { index as f32 + 1.0 } else { 1.0 };
        Layer {
            attention_norm: plan.layer_norm(&name("ln_1"), width, epsilon),
            query_key_value: plan.linear(&name("attn.c_attn"), Stored::InOut, width, 3 * width),
            attention: Attention { heads, head_width, scale: (by_width * by_depth).recip(), causal: true },
            attention_output: plan.linear(&name("attn.c_proj"), Stored::InOut, width, width),
            feed_forward_norm: plan.layer_norm(&name("ln_2"), width, epsilon),
            expand: plan.linear(&name("mlp.c_fc"), Stored::InOut, width, inner_width),
            contract: plan.linear(&name("mlp.c_proj"), Stored::InOut, inner_width, width),
        }
    })?;
    let final_norm = plan.layer_norm("transformer.ln_f", width, epsilon);

    let heads = match task {
        Task::Language(value_head) => Heads {
            architecture: "GPT2LMHeadModel",
            vocabulary: Some(match config.tie_word_embeddings {
                true => tokens,
                false => plan.table("lm_head", shape.vocabulary, width),
            }),
            head: value_head.map(|kind| Head::value(plan, kind, width)),
        },
        Task::Steps => Heads {
            architecture: "GPT2ForTokenClassification",
            vocabulary: None,
            head: Some(Head::steps(plan, width)),
        },
        Task::Classify => bail!("GPT-2 cannot be a text classifier here; use a DistilBERT one"),
    };
    let activation = super::activation(&config.activation_function)?;
    Ok((Box::new(Gpt2 { shape, tokens, positions, layers, activation, final_norm }), heads))
}

impl Family for Gpt2 {
    fn shape(&self) -> Shape {
        self.shape
    }

    fn prefix(&self) -> &'static str {
        "transformer."
    }

    fn embed<'a>(&self, tape: &mut Tape<'a>, forest: &'a Forest) -> Result<Value> {
        Ok(embed(tape, [(self.tokens, forest.tokens()), (self.positions, forest.positions())])?)
    }

    fn attend<'a>(
        &self,
        layer: usize,
        tape: &mut Tape<'a>,
        input: &Value,
        forest: &'a Forest,
        cache: Option<&mut LayerCache>,
    ) -> Result<Value> {
        let layer = &self.layers[layer];
        let normed = layer.attention_norm.forward(tape, input)?;
        let projected = layer.query_key_value.forward(tape, &normed)?;
        Ok(layer.attention.forward(tape, &projected, forest, cache)?)
    }

    fn update(&self, layer: usize, tape: &mut Tape, input: &Value, attended: &Value) -> Result<Value> {
        let layer = &self.layers[layer];
        let stream = layer.attention_output.forward_onto(tape, attended, input)?;
        let normed = layer.feed_forward_norm.forward(tape, &stream)?;
        let expanded = layer.expand.forward(tape, &normed)?;
        let activated = self.activation.forward(tape, &expanded)?;
        Ok(layer.contract.forward_onto(tape, &activated, &stream)?)
    }

    fn finish(&self, tape: &mut Tape, states: Value) -> Result<Value> {
        Ok(self.final_norm.forward(tape, &states)?)
    }
}
