//! BERT, RoBERTa and DistilBERT as text classifiers: encoders with a norm after each part of a layer.

use anyhow::{Result, ensure};
use rlhf_ops::activation::Activation;
use rlhf_ops::attention::Attention;
use serde::Deserialize;

use super::{Declared, Json};
use crate::head::{Head, Heads, Task};
use crate::model::labels;
use crate::plan::Plan;
use crate::shape::{Shape, head_width};
use crate::stack::{Embeddings, FeedForward, Layer, Part, Projection, SelfAttention, Stack};

#[derive(Deserialize)]
#[serde(default)]
struct Config {
    vocab_size: Option<usize>,
    max_position_embeddings: usize,
    type_vocab_size: usize,
    hidden_size: usize,
    intermediate_size: usize,
    num_hidden_layers: Option<usize>,
    num_attention_heads: usize,
    hidden_act: String,
    layer_norm_eps: f32,
    pad_token_id: Option<usize>,
    position_embedding_type: Option<String>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            vocab_size: None,
            max_position_embeddings: 512,
            type_vocab_size: 2,
            hidden_size: 768,
            intermediate_size: 3072,
            num_hidden_layers: None,
            num_attention_heads: 12,
            hidden_act: "gelu".into(),
            layer_norm_eps: 1e-12,
            pad_token_id: None,
            position_embedding_type: None,
        }
    }
}

impl Config {
    /// DistilBERT has its own names. It answers to three of BERT's too, and ignores the others.
    fn of_distilbert(json: &Json) -> Result<Self> {
        let names = [
            ("vocab_size", "vocab_size"),
            ("max_position_embeddings", "max_position_embeddings"),
            ("hidden_dim", "intermediate_size"),
            ("activation", "hidden_act"),
            ("dim", "hidden_size"),
            ("hidden_size", "hidden_size"),
            ("n_layers", "num_hidden_layers"),
            ("num_hidden_layers", "num_hidden_layers"),
            ("n_heads", "num_attention_heads"),
            ("num_attention_heads", "num_attention_heads"),
        ];
        let stated = names.into_iter().filter_map(|(name, own)| Some((own, json.get(name)?.clone())));
        super::settings(&stated.collect(), &[])
    }
}

/// Where the three differ.
struct Variant {
    architecture: &'static str,
    default_layers: usize,
    default_vocabulary: usize,
    has_types: bool,
    /// Whether positions start after the padding id.
    skips_positions: bool,
    layer: &'static str,
    projections: [&'static str; 3],
    /// Attention's output and norm, then the feed-forward part's two layers and norm.
    parts: [&'static str; 5],
    head: (&'static str, Activation, &'static str),
}

const BERT: Variant = Variant {
    architecture: "BertForSequenceClassification",
    default_layers: 12,
    default_vocabulary: 30522,
    has_types: true,
    skips_positions: false,
    layer: "encoder.layer",
    projections: ["attention.self.query", "attention.self.key", "attention.self.value"],
    parts: [
        "attention.output.dense",
        "attention.output.LayerNorm",
        "intermediate.dense",
        "output.dense",
        "output.LayerNorm",
    ],
    head: ("bert.pooler.dense", Activation::Tanh, "classifier"),
};

const ROBERTA: Variant = Variant {
    architecture: "RobertaForSequenceClassification",
    default_vocabulary: 50265,
    skips_positions: true,
    head: ("classifier.dense", Activation::Tanh, "classifier.out_proj"),
    ..BERT
};

const DISTILBERT: Variant = Variant {
    architecture: "DistilBertForSequenceClassification",
    default_layers: 6,
    has_types: false,
    layer: "transformer.layer",
    projections: ["attention.q_lin", "attention.k_lin", "attention.v_lin"],
    parts: ["attention.out_lin", "sa_layer_norm", "ffn.lin1", "ffn.lin2", "output_layer_norm"],
    head: ("pre_classifier", Activation::Relu, "classifier"),
    ..BERT
};

pub fn declare(json: &Json, task: Task, plan: &mut Plan) -> Result<Declared> {
    let family = super::model_type(json)?;
    ensure!(
        task == Task::Classify,
        "{family} reads in both directions, so it can only be a reward classifier"
    );
    super::refuse(json, &["is_decoder", "add_cross_attention"])?;
    let (variant, config): (_, Config) = match family {
        "bert" => (BERT, super::settings(json, &[])?),
        "roberta" => (ROBERTA, super::settings(json, &[])?),
        _ => (DISTILBERT, Config::of_distilbert(json)?),
    };
    if let Some(kind) = &config.position_embedding_type {
        ensure!(kind == "absolute", "the position_embedding_type `{kind}` is not implemented");
    }
    let skipped =
        if variant.skips_positions { config.pad_token_id.unwrap_or(1).saturating_add(1) } else { 0 };
    let shape = Shape {
        layers: config.num_hidden_layers.unwrap_or(variant.default_layers),
        width: config.hidden_size,
        heads: config.num_attention_heads,
        key_heads: config.num_attention_heads,
        head_width: head_width(config.hidden_size, config.num_attention_heads)?,
        inner_width: config.intermediate_size,
        vocabulary: config.vocab_size.unwrap_or(variant.default_vocabulary),
        context: config.max_position_embeddings.saturating_sub(skipped),
    }
    .checked()?;
    let Shape { width, heads, head_width, inner_width, .. } = shape;
    let (activation, epsilon) = (super::activation(&config.hidden_act)?, config.layer_norm_eps);
    ensure!((1..=1024).contains(&config.type_vocab_size), "type_vocab_size must be 1 to 1,024");

    let name = |part| format!("{family}.embeddings.{part}");
    let embeddings = Embeddings {
        tokens: plan.table(&name("word_embeddings"), shape.vocabulary, width),
        positions: Some(
            plan.table(&name("position_embeddings"), skipped + shape.context, width).skipping(skipped),
        ),
        types: variant
            .has_types
            .then(|| plan.table(&name("token_type_embeddings"), config.type_vocab_size, width)),
        norm: Some(plan.layer_norm(&name("LayerNorm"), width, epsilon)),
    };
    let layers = plan.layers(shape.layers, |plan, index| {
        let name = |part| format!("{family}.{}.{index}.{part}", variant.layer);
        let [attention_output, attention_norm, expand, contract, output_norm] = variant.parts.map(name);
        let projections = variant.projections.map(|part| (name(part), width));
        Layer {
            attention: Part {
                inner: SelfAttention {
                    projection: Projection::Joint(plan.stacked_linear(&projections, width, true)),
                    rotary: None,
                    attention: Attention::new(heads, head_width, false),
                },
                output: plan.linear(&attention_output, width, width, true),
                norm: plan.layer_norm(&attention_norm, width, epsilon),
            },
            cross_attention: None,
            feed_forward: Part {
                inner: FeedForward {
                    expand: plan.linear(&expand, width, inner_width, true),
                    activation,
                    is_gated: false,
                },
                output: plan.linear(&contract, inner_width, width, true),
                norm: plan.layer_norm(&output_norm, width, epsilon),
            },
        }
    })?;
    let (hidden, head_activation, output) = variant.head;
    let head = Head {
        hidden: Some((plan.linear(hidden, width, width, true), head_activation)),
        output: plan.linear(output, width, labels(json).len(), true),
    };
    let (body, heads) =
        (Stack { embeddings, layers, final_norm: None }, Heads::scoring(variant.architecture, head));
    Ok(Declared { shape, body, encoder: None, heads, prefix: format!("{family}.") })
}
