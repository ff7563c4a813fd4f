//! T5 and Flan-T5: an encoder and a decoder with RMS norms, no biases, and a learned bias for distance.

use anyhow::{Result, ensure};
use rlhf_ops::Param;
use rlhf_ops::activation::Activation;
use rlhf_ops::attention::{Attention, RelativeBias};
use serde::Deserialize;

use super::{Declared, Encoder, Json};
use crate::head::{Head, Heads, LANGUAGE_HEAD, Task};
use crate::plan::Plan;
use crate::shape::Shape;
use crate::stack::{CrossAttention, Embeddings, FeedForward, Layer, Part, Projection, SelfAttention, Stack};

const SYNONYMS: &[(&str, &str)] = &[
    ("head_dim", "d_kv"),
    ("hidden_size", "d_model"),
    ("num_attention_heads", "num_heads"),
    ("num_hidden_layers", "num_layers"),
];

#[derive(Deserialize)]
#[serde(default)]
struct Config {
    vocab_size: usize,
    n_positions: usize,
    d_model: usize,
    d_kv: usize,
    d_ff: usize,
    num_layers: usize,
    num_decoder_layers: Option<usize>,
    num_heads: usize,
    relative_attention_num_buckets: usize,
    relative_attention_max_distance: usize,
    layer_norm_epsilon: f32,
    feed_forward_proj: String,
    /// These two override the halves of `feed_forward_proj`.
    is_gated_act: Option<bool>,
    dense_act_fn: Option<String>,
    decoder_start_token_id: Option<u32>,
    tie_word_embeddings: bool,
    /// `transformers` 5 writes every T5 as tied, and tells the later, untied ones by this.
    scale_decoder_outputs: Option<bool>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            vocab_size: 32128,
            n_positions: 512,
            d_model: 512,
            d_kv: 64,
            d_ff: 2048,
            num_layers: 6,
            num_decoder_layers: None,
            num_heads: 8,
            relative_attention_num_buckets: 32,
            relative_attention_max_distance: 128,
            layer_norm_epsilon: 1e-6,
            feed_forward_proj: "relu".into(),
            is_gated_act: None,
            dense_act_fn: None,
            decoder_start_token_id: None,
            tie_word_embeddings: true,
            scale_decoder_outputs: None,
        }
    }
}

impl Config {
    /// And whether it is gated.
    fn activation(&self) -> Result<(Activation, bool)> {
        let (name, is_gated) = match self.feed_forward_proj.strip_prefix("gated-") {
            Some("gelu") => ("gelu_new", true),
            Some(name) => (name, true),
            None => (&*self.feed_forward_proj, false),
        };
        let activation = super::activation(self.dense_act_fn.as_deref().unwrap_or(name))?;
        Ok((activation, self.is_gated_act.unwrap_or(is_gated)))
    }

    fn stack(
        &self,
        plan: &mut Plan,
        prefix: &str,
        tokens: Param,
        (count, is_body): (usize, bool),
    ) -> Result<Stack> {
        let (width, is_decoder, (activation, is_gated)) =
            (self.d_model, prefix.ends_with("decoder"), self.activation()?);
        let mut attention = Attention { scale: 1.0, ..Attention::new(self.num_heads, self.d_kv, is_decoder) };
        let (mixed, epsilon) = (attention.width(), self.layer_norm_epsilon);
        let layers = plan.stack_layers(count, is_body, |plan, index| {
            let name = |part: usize, rest: &str| format!("{prefix}.block.{index}.layer.{part}.{rest}");
            if index == 0 {
                let buckets = self.relative_attention_num_buckets;
                let table =
                    plan.table(&name(0, "SelfAttention.relative_attention_bias"), buckets, self.num_heads);
                attention.bias = Some(RelativeBias { table, reach: self.relative_attention_max_distance });
            }
            let projections =
                ["SelfAttention.q", "SelfAttention.k", "SelfAttention.v"].map(|part| (name(0, part), mixed));
            let keys_values = ["EncDecAttention.k", "EncDecAttention.v"].map(|part| (name(1, part), mixed));
            let last = 1 + usize::from(is_decoder);
            let expand: &[_] = if is_gated {
                &["DenseReluDense.wi_0", "DenseReluDense.wi_1"]
            } else {
                &["DenseReluDense.wi"]
            };
            let expand: Vec<_> = expand.iter().map(|part| (name(last, part), self.d_ff)).collect();
            Layer {
                attention: Part {
                    norm: plan.rms_norm(&name(0, "layer_norm"), width, epsilon),
                    inner: SelfAttention {
                        projection: Projection::Joint(plan.stacked_linear(&projections, width, false)),
                        rotary: None,
                        attention,
                    },
                    output: plan.linear(&name(0, "SelfAttention.o"), mixed, width, false),
                },
                cross_attention: is_decoder.then(|| Part {
                    norm: plan.rms_norm(&name(1, "layer_norm"), width, epsilon),
                    inner: CrossAttention {
                        queries: plan.linear(&name(1, "EncDecAttention.q"), width, mixed, false),
                        keys_values: plan.stacked_linear(&keys_values, width, false),
                        attention,
                    },
                    output: plan.linear(&name(1, "EncDecAttention.o"), mixed, width, false),
                }),
                feed_forward: Part {
                    norm: plan.rms_norm(&name(last, "layer_norm"), width, epsilon),
                    inner: FeedForward {
                        expand: plan.stacked_linear(&expand, width, false),
                        activation,
                        is_gated,
                    },
                    output: plan.linear(&name(last, "DenseReluDense.wo"), self.d_ff, width, false),
                },
            }
        })?;
        let final_norm = Some(plan.rms_norm(&format!("{prefix}.final_layer_norm"), width, epsilon));
        Ok(Stack { embeddings: Embeddings::of_tokens(tokens), layers, final_norm })
    }
}

pub fn declare(json: &Json, task: Task, plan: &mut Plan) -> Result<Declared> {
    let config: Config = super::settings(json, SYNONYMS)?;
    let (buckets, reach) = (config.relative_attention_num_buckets, config.relative_attention_max_distance);
    ensure!(
        (4..=RelativeBias::MOST_BUCKETS).contains(&buckets)
            && (buckets / 2 + 1..=RelativeBias::FARTHEST).contains(&reach),
        "relative_attention_num_buckets {buckets} with relative_attention_max_distance {reach} is not implemented"
    );
    let shape = Shape {
        layers: config.num_decoder_layers.filter(|_| task != Task::Steps).unwrap_or(config.num_layers),
        width: config.d_model,
        heads: config.num_heads,
        key_heads: config.num_heads,
        head_width: config.d_kv,
        inner_width: config.d_ff,
        vocabulary: config.vocab_size,
        context: config.n_positions,
    }
    .checked()?;
    let prefix = if matches!(task, Task::Language(_)) { "" } else { "transformer." };
    let name = |part| format!("{prefix}{part}");
    // The first T5s share their embeddings with the head, and so shrink its input.
    let is_shrunk = config.scale_decoder_outputs.unwrap_or(config.tie_word_embeddings);
    let is_tied = is_shrunk && config.tie_word_embeddings;
    let [encoder_tokens, decoder_tokens] = ["encoder.embed_tokens", "decoder.embed_tokens"].map(name);
    let twins = [&*encoder_tokens, &decoder_tokens].into_iter().chain(is_tied.then_some(LANGUAGE_HEAD));
    let tokens = plan.shared_table(&name("shared"), twins, shape.vocabulary, shape.width);
    let encoder = config.stack(plan, &name("encoder"), tokens, (config.num_layers, task == Task::Steps))?;
    let (body, encoder) = if task == Task::Steps {
        (encoder, None)
    } else {
        let start_token = config.decoder_start_token_id.unwrap_or(0);
        (
            config.stack(plan, &name("decoder"), tokens, (shape.layers, true))?,
            Some(Encoder { stack: encoder, start_token }),
        )
    };
    let heads = match task {
        Task::Language(value) => {
            let mut heads = Heads::language(plan, "T5ForConditionalGeneration", (tokens, is_tied), value);
            if let Some((_, divisor)) = heads.vocabulary.as_mut().filter(|_| is_shrunk) {
                *divisor = (shape.width as f32).sqrt();
            }
            heads
        }
        Task::Steps => {
            Heads::scoring("T5ForTokenClassification", Head::steps(plan, "classifier", shape.width))
        }
        Task::Score => {
            Heads::scoring("T5ForSequenceClassification", Head::two_layer_score(plan, shape.width))
        }
        Task::Classify => super::no_classifier("T5")?,
    };
    Ok(Declared { shape, body, encoder, heads, prefix: prefix.into() })
}
