//! GPT-2: a causal decoder with learned positions and a norm before each part of a layer.

use anyhow::Result;
use rlhf_ops::attention::Attention;
use serde::Deserialize;

use super::{Declared, Json};
use crate::head::{Head, Heads, LANGUAGE_HEAD, Task};
use crate::plan::Plan;
use crate::shape::{Shape, head_width};
use crate::stack::{Embeddings, FeedForward, Layer, Part, Projection, SelfAttention, Stack};

const SYNONYMS: &[(&str, &str)] = &[
    ("hidden_size", "n_embd"),
    ("max_position_embeddings", "n_positions"),
    ("num_attention_heads", "n_head"),
    ("num_hidden_layers", "n_layer"),
];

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
            tie_word_embeddings: true,
        }
    }
}

pub fn declare(json: &Json, task: Task, plan: &mut Plan) -> Result<Declared> {
    super::refuse(json, &["add_cross_attention"])?;
    let config: Config = super::settings(json, SYNONYMS)?;
    let shape = Shape {
        layers: config.n_layer,
        width: config.n_embd,
        heads: config.n_head,
        key_heads: config.n_head,
        head_width: head_width(config.n_embd, config.n_head)?,
        inner_width: config.n_inner.unwrap_or(config.n_embd.saturating_mul(4)),
        vocabulary: config.vocab_size,
        context: config.n_positions,
    }
    .checked()?;
    let Shape { width, heads, head_width, inner_width, .. } = shape;
    let (activation, epsilon) = (super::activation(&config.activation_function)?, config.layer_norm_epsilon);

    let twins = config.tie_word_embeddings.then_some(LANGUAGE_HEAD);
    let tokens = plan.shared_table("transformer.wte", twins, shape.vocabulary, width);
    let positions = Some(plan.table("transformer.wpe", shape.context, width));
    let layers = plan.layers(shape.layers, |plan, index| {
        let name = |part| format!("transformer.h.{index}.{part}");
        let by_width = if config.scale_attn_weights { (head_width as f32).sqrt() } else { 1.0 };
        let by_depth = if config.scale_attn_by_inverse_layer_idx { index as f32 + 1.0 } else { 1.0 };
        Layer {
            attention: Part {
                norm: plan.layer_norm(&name("ln_1"), width, epsilon),
                inner: SelfAttention {
                    projection: Projection::Joint(plan.conv1d(&name("attn.c_attn"), width, 3 * width)),
                    rotary: None,
                    attention: Attention {
                        scale: (by_width * by_depth).recip(),
                        ..Attention::new(heads, head_width, true)
                    },
                },
                output: plan.conv1d(&name("attn.c_proj"), width, width),
            },
            cross_attention: None,
            feed_forward: Part {
                norm: plan.layer_norm(&name("ln_2"), width, epsilon),
                inner: FeedForward {
                    expand: plan.conv1d(&name("mlp.c_fc"), width, inner_width),
                    activation,
                    is_gated: false,
                },
                output: plan.conv1d(&name("mlp.c_proj"), inner_width, width),
            },
        }
    })?;
    let final_norm = Some(plan.layer_norm("transformer.ln_f", width, epsilon));
    let body =
        Stack { embeddings: Embeddings { positions, ..Embeddings::of_tokens(tokens) }, layers, final_norm };

    let heads = match task {
        Task::Language(value) => {
            Heads::language(plan, "GPT2LMHeadModel", (tokens, config.tie_word_embeddings), value)
        }
        Task::Steps => Heads::scoring("GPT2ForTokenClassification", Head::steps(plan, "classifier", width)),
        Task::Score => Heads::scoring("GPT2ForSequenceClassification", Head::score(plan, width)),
        Task::Classify => super::no_classifier("GPT-2")?,
    };
    Ok(Declared { shape, body, encoder: None, heads, prefix: "transformer.".into() })
}
