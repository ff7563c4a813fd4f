//! Llama, Mistral, SmolLM2, Qwen2 and Qwen3: causal decoders with rotary positions, shared key heads, RMS
//! norms and a gated feed-forward part.

use std::f32::consts::TAU;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use rlhf_ops::attention::Attention;
use rlhf_ops::rotary::Rotary;
use serde::Deserialize;

use super::{Declared, Json};
use crate::head::{Head, Heads, LANGUAGE_HEAD, Task};
use crate::plan::Plan;
use crate::shape::{Shape, head_width};
use crate::stack::{Embeddings, FeedForward, Layer, Part, Projection, SelfAttention, Stack};

#[derive(Deserialize)]
struct Config {
    vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    max_position_embeddings: usize,
    hidden_act: Option<String>,
    rms_norm_eps: Option<f32>,
    rope_theta: Option<f32>,
    #[serde(default)]
    attention_bias: bool,
    #[serde(default)]
    mlp_bias: bool,
    #[serde(default)]
    tie_word_embeddings: bool,
}

/// Llama 3 slows the long waves by `factor`, and blends that in between two wavelengths.
#[derive(Deserialize)]
struct Stretch {
    factor: f32,
    low_freq_factor: f32,
    high_freq_factor: f32,
    original_max_position_embeddings: f32,
}

impl Stretch {
    fn apply(&self, frequency: f32) -> f32 {
        let waves = self.original_max_position_embeddings / (TAU / frequency);
        let kept =
            ((waves - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)).clamp(0.0, 1.0);
        (1.0 - kept) * frequency / self.factor + kept * frequency
    }
}

fn frequencies(json: &Json, config: &Config, head_width: usize) -> Result<Arc<[f32]>> {
    ensure!(head_width.is_multiple_of(2), "rotary positions need an even head width, not {head_width}");
    // `transformers` 5 has one object where earlier versions have rope_theta and rope_scaling.
    let rope =
        if super::is_on(&json["rope_scaling"]) { &json["rope_scaling"] } else { &json["rope_parameters"] };
    let is_nested = rope.as_object().is_some_and(|rope| rope.values().any(Json::is_object));
    ensure!(!is_nested, "rope_parameters for each kind of layer are not implemented");
    let is_whole = |place: &Json| place["partial_rotary_factor"].as_f64().is_none_or(|share| share == 1.0);
    ensure!(is_whole(json) && is_whole(rope), "partial_rotary_factor is not implemented");
    let base = rope["rope_theta"].as_f64().map(|base| base as f32).or(config.rope_theta).unwrap_or(10_000.0);
    let plain = (0..head_width / 2).map(|pair| base.powf(2.0 * pair as f32 / head_width as f32).recip());
    Ok(match rope["rope_type"].as_str().or(rope["type"].as_str()).unwrap_or("default") {
        "default" => plain.collect(),
        "linear" => {
            let factor = rope["factor"].as_f64().context("linear rope scaling needs a factor")?;
            plain.map(|frequency| frequency / factor as f32).collect()
        }
        "llama3" => {
            const ORIGINAL: &str = "original_max_position_embeddings";
            let mut rope = rope.clone();
            let original = json.get(ORIGINAL).or(rope.get(ORIGINAL)).cloned();
            rope[ORIGINAL] = original.unwrap_or(config.max_position_embeddings.into());
            let stretch = Stretch::deserialize(rope).context("llama3 rope scaling")?;
            plain.map(|frequency| stretch.apply(frequency)).collect()
        }
        other => bail!("the rope_type `{other}` is not implemented"),
    })
}

pub fn declare(json: &Json, task: Task, plan: &mut Plan) -> Result<Declared> {
    super::refuse(json, &["rope_interleaved"])?;
    let (family, config) = (super::model_type(json)?, Config::deserialize(json).context("config.json")?);
    // Up to a sliding window's length every token sees all before it, so the context ends there.
    let has_window = family == "mistral" || (family != "llama" && json["use_sliding_window"] == true);
    let window = json.get("sliding_window").map_or(Some(4096), Json::as_u64).filter(|_| has_window);
    let own_head_width = config.head_dim.or((family == "qwen3").then_some(128));
    let shape = Shape {
        layers: config.num_hidden_layers,
        width: config.hidden_size,
        heads: config.num_attention_heads,
        key_heads: config.num_key_value_heads.unwrap_or(config.num_attention_heads),
        head_width: own_head_width
            .map_or_else(|| head_width(config.hidden_size, config.num_attention_heads), Ok)?,
        inner_width: config.intermediate_size,
        vocabulary: config.vocab_size,
        context: config.max_position_embeddings.min(window.map_or(usize::MAX, |window| window as usize)),
    }
    .checked()?;
    let Shape { width, heads, key_heads, head_width, inner_width, .. } = shape;
    let (activation, epsilon) = (
        super::activation(config.hidden_act.as_deref().unwrap_or("silu"))?,
        config.rms_norm_eps.unwrap_or(1e-6),
    );
    let rotary =
        Rotary { frequencies: frequencies(json, &config, head_width)?, turned_heads: heads + key_heads };
    let attention = Attention { key_heads, ..Attention::new(heads, head_width, true) };
    let (output_bias, mlp_bias) =
        (config.attention_bias && matches!(family, "llama" | "qwen3"), config.mlp_bias && family == "llama");
    let input_bias = output_bias || family == "qwen2";

    let twins = config.tie_word_embeddings.then_some(LANGUAGE_HEAD);
    let tokens = plan.shared_table("model.embed_tokens", twins, shape.vocabulary, width);
    let layers = plan.layers(shape.layers, |plan, index| {
        let name = |part: &str| format!("model.layers.{index}.{part}");
        let widths = [("q", attention.width()), ("k", attention.key_width()), ("v", attention.key_width())];
        let projections = widths.map(|(part, outputs)| (name(&format!("self_attn.{part}_proj")), outputs));
        let norm = plan.rms_norm(&name("input_layernorm"), width, epsilon);
        let projection = if family == "qwen3" {
            let [queries, keys, values] =
                projections.map(|(name, outputs)| plan.linear(&name, width, outputs, input_bias));
            let mut head_norm = |part| plan.rms_norm(&name(part), head_width, epsilon);
            Projection::Normed {
                queries: (queries, head_norm("self_attn.q_norm")),
                keys: (keys, head_norm("self_attn.k_norm")),
                values,
            }
        } else {
            Projection::Joint(plan.stacked_linear(&projections, width, input_bias))
        };
        let expand = ["mlp.gate_proj", "mlp.up_proj"].map(|part| (name(part), inner_width));
        Layer {
            attention: Part {
                norm,
                inner: SelfAttention { projection, rotary: Some(rotary.clone()), attention },
                output: plan.linear(&name("self_attn.o_proj"), attention.width(), width, output_bias),
            },
            cross_attention: None,
            feed_forward: Part {
                norm: plan.rms_norm(&name("post_attention_layernorm"), width, epsilon),
                inner: FeedForward {
                    expand: plan.stacked_linear(&expand, width, mlp_bias),
                    activation,
                    is_gated: true,
                },
                output: plan.linear(&name("mlp.down_proj"), inner_width, width, mlp_bias),
            },
        }
    })?;
    let final_norm = Some(plan.rms_norm("model.norm", width, epsilon));
    let body = Stack { embeddings: Embeddings::of_tokens(tokens), layers, final_norm };

    let class = |head| format!("{}{}For{head}", family[..1].to_uppercase(), &family[1..]);
    let heads = match task {
        Task::Language(value) => {
            Heads::language(plan, &class("CausalLM"), (tokens, config.tie_word_embeddings), value)
        }
        Task::Steps => {
            let has_bias = json["token_classification_bias"] != false;
            ensure!(has_bias, "a token_classification_bias of false is not implemented");
            Heads::scoring(&class("TokenClassification"), Head::steps(plan, "score", width))
        }
        Task::Score => Heads::scoring(&class("SequenceClassification"), Head::score(plan, width)),
        Task::Classify => super::no_classifier(family)?,
    };
    Ok(Declared { shape, body, encoder: None, heads, prefix: "model.".into() })
}
