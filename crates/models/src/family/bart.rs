//! BART: an encoder and a decoder with learned positions and a norm after each part of a layer.

use anyhow::{Result, ensure};
use rlhf_ops::Param;
use rlhf_ops::attention::Attention;
use serde::Deserialize;

use super::{Declared, Encoder, Json};
use crate::head::{Head, Heads, LANGUAGE_HEAD, Task};
use crate::plan::Plan;
use crate::shape::{Shape, head_width};
use crate::stack::{CrossAttention, Embeddings, FeedForward, Layer, Part, Projection, SelfAttention, Stack};

const EPSILON: f32 = 1e-5;
/// A table of positions starts with rows that are never used.
const UNUSED_POSITIONS: usize = 2;
const SYNONYMS: &[(&str, &str)] = &[
    ("hidden_size", "d_model"),
    ("num_attention_heads", "encoder_attention_heads"),
    ("num_hidden_layers", "encoder_layers"),
];

#[derive(Deserialize)]
#[serde(default)]
struct Config {
    vocab_size: usize,
    max_position_embeddings: usize,
    d_model: usize,
    encoder_layers: usize,
    encoder_ffn_dim: usize,
    encoder_attention_heads: usize,
    decoder_layers: usize,
    decoder_ffn_dim: usize,
    decoder_attention_heads: usize,
    activation_function: String,
    decoder_start_token_id: u32,
    tie_word_embeddings: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            vocab_size: 50265,
            max_position_embeddings: 1024,
            d_model: 1024,
            encoder_layers: 12,
            encoder_ffn_dim: 4096,
            encoder_attention_heads: 16,
            decoder_layers: 12,
            decoder_ffn_dim: 4096,
            decoder_attention_heads: 16,
            activation_function: "gelu".into(),
            decoder_start_token_id: 2,
            tie_word_embeddings: true,
        }
    }
}

impl Config {
    fn shape(&self, layers: usize, heads: usize, inner_width: usize) -> Result<Shape> {
        let (width, vocabulary, context) = (self.d_model, self.vocab_size, self.max_position_embeddings);
        let head_width = head_width(width, heads)?;
        Shape { layers, width, heads, key_heads: heads, head_width, inner_width, vocabulary, context }
            .checked()
    }

    fn stack(
        &self,
        plan: &mut Plan,
        side: &str,
        tokens: Param,
        (shape, is_body): (Shape, bool),
    ) -> Result<Stack> {
        let (Shape { width, inner_width, .. }, is_decoder) = (shape, side == "decoder");
        let activation = super::activation(&self.activation_function)?;
        let attention = Attention::new(shape.heads, shape.head_width, is_decoder);
        let positions =
            plan.table(&format!("model.{side}.embed_positions"), UNUSED_POSITIONS + shape.context, width);
        let embeddings = Embeddings {
            positions: Some(positions.skipping(UNUSED_POSITIONS)),
            norm: Some(plan.layer_norm(&format!("model.{side}.layernorm_embedding"), width, EPSILON)),
            ..Embeddings::of_tokens(tokens)
        };
        let layers = plan.stack_layers(shape.layers, is_body, |plan, index| {
            let name = |part| format!("model.{side}.layers.{index}.{part}");
            let projections =
                ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"].map(|part| (name(part), width));
            let keys_values = ["encoder_attn.k_proj", "encoder_attn.v_proj"].map(|part| (name(part), width));
            Layer {
                attention: Part {
                    inner: SelfAttention {
                        projection: Projection::Joint(plan.stacked_linear(&projections, width, true)),
                        rotary: None,
                        attention,
                    },
                    output: plan.linear(&name("self_attn.out_proj"), width, width, true),
                    norm: plan.layer_norm(&name("self_attn_layer_norm"), width, EPSILON),
                },
                cross_attention: is_decoder.then(|| Part {
                    inner: CrossAttention {
                        queries: plan.linear(&name("encoder_attn.q_proj"), width, width, true),
                        keys_values: plan.stacked_linear(&keys_values, width, true),
                        attention,
                    },
                    output: plan.linear(&name("encoder_attn.out_proj"), width, width, true),
                    norm: plan.layer_norm(&name("encoder_attn_layer_norm"), width, EPSILON),
                }),
                feed_forward: Part {
                    inner: FeedForward {
                        expand: plan.linear(&name("fc1"), width, inner_width, true),
                        activation,
                        is_gated: false,
                    },
                    output: plan.linear(&name("fc2"), inner_width, width, true),
                    norm: plan.layer_norm(&name("final_layer_norm"), width, EPSILON),
                },
            }
        })?;
        Ok(Stack { embeddings, layers, final_norm: None })
    }
}

pub fn declare(json: &Json, task: Task, plan: &mut Plan) -> Result<Declared> {
    super::refuse(json, &["scale_embedding"])?;
    let config: Config = super::settings(json, SYNONYMS)?;
    ensure!(config.tie_word_embeddings, "a BART whose tie_word_embeddings is false is not implemented");
    let encoder_shape =
        config.shape(config.encoder_layers, config.encoder_attention_heads, config.encoder_ffn_dim)?;
    let twins = ["model.encoder.embed_tokens", "model.decoder.embed_tokens", LANGUAGE_HEAD];
    let tokens = plan.shared_table("model.shared", twins, config.vocab_size, config.d_model);
    let encoder = config.stack(plan, "encoder", tokens, (encoder_shape, task == Task::Steps))?;
    let (shape, body, encoder) = if task == Task::Steps {
        (encoder_shape, encoder, None)
    } else {
        let shape =
            config.shape(config.decoder_layers, config.decoder_attention_heads, config.decoder_ffn_dim)?;
        let decoder = config.stack(plan, "decoder", tokens, (shape, true))?;
        (shape, decoder, Some(Encoder { stack: encoder, start_token: config.decoder_start_token_id }))
    };
    let heads = match task {
        Task::Language(value) => {
            plan.zeros.push("final_logits_bias");
            Heads::language(plan, "BartForConditionalGeneration", (tokens, true), value)
        }
        // `transformers` has no class for this: `BartModel` loads the encoder, and the head is left over.
        Task::Steps => Heads::scoring("BartModel", Head::steps(plan, "classifier", shape.width)),
        Task::Score => {
            Heads::scoring("BartForSequenceClassification", Head::two_layer_score(plan, shape.width))
        }
        Task::Classify => super::no_classifier("BART")?,
    };
    Ok(Declared { shape, body, encoder, heads, prefix: "model.".into() })
}
