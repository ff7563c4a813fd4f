//! A stack of transformer layers. Every family is an arrangement of these parts, under its own tensor names.

use std::ops::Range;

use anyhow::{Context, Result};
use rlhf_ops::activation::Activation;
use rlhf_ops::attention::Attention;
use rlhf_ops::embedding::embed;
use rlhf_ops::linear::Linear;
use rlhf_ops::norm::Norm;
use rlhf_ops::rearrange::{select_rows, side_by_side, with_width};
use rlhf_ops::rotary::Rotary;
use rlhf_ops::{Cache, Forest, LayerCache, Param, Tape, Value};

pub struct Stack {
    pub embeddings: Embeddings,
    pub layers: Vec<Layer>,
    /// With one, each part of a layer normalizes its input. Without, each normalizes its sum.
    pub final_norm: Option<Norm>,
}

pub struct Embeddings {
    pub tokens: Param,
    pub positions: Option<Param>,
    /// Every token is of the first type.
    pub types: Option<Param>,
    pub norm: Option<Norm>,
}

#[derive(Clone)]
pub struct Layer {
    pub attention: Part<SelfAttention>,
    pub cross_attention: Option<Part<CrossAttention>>,
    pub feed_forward: Part<FeedForward>,
}

/// Adds `output(inner(stream))` to the stream.
#[derive(Clone)]
pub struct Part<Inner> {
    pub norm: Norm,
    pub inner: Inner,
    pub output: Linear,
}

#[derive(Clone)]
pub struct SelfAttention {
    pub projection: Projection,
    pub rotary: Option<Rotary>,
    pub attention: Attention,
}

/// Gives the queries, keys and values side by side.
#[expect(clippy::large_enum_variant, reason = "a model has one for each layer")]
#[derive(Clone)]
pub enum Projection {
    Joint(Linear),
    /// Each head of the queries and of the keys is normalized.
    Normed {
        queries: (Linear, Norm),
        keys: (Linear, Norm),
        values: Linear,
    },
}

#[derive(Clone)]
pub struct CrossAttention {
    pub queries: Linear,
    pub keys_values: Linear,
    pub attention: Attention,
}

#[derive(Clone)]
pub struct FeedForward {
    pub expand: Linear,
    pub activation: Activation,
    /// Whether half of `expand`'s outputs multiply the other half's activation.
    pub is_gated: bool,
}

/// What a stack runs on.
pub struct Input {
    pub forest: Forest,
    /// An encoder's output.
    pub source: Option<Value>,
}

impl Embeddings {
    pub fn of_tokens(tokens: Param) -> Self {
        Self { tokens, positions: None, types: None, norm: None }
    }

    pub fn forward(&self, tape: &mut Tape, forest: &Forest) -> Result<Value> {
        let tokens = (self.tokens, forest.tokens());
        let summed = match (self.positions.map(|table| (table, forest.positions())), self.types) {
            (Some(positions), Some(types)) => {
                embed(tape, [tokens, positions, (types, &vec![0; forest.len()])])?
            }
            (Some(positions), None) => embed(tape, [tokens, positions])?,
            (None, _) => embed(tape, [tokens])?,
        };
        self.norm.map_or(Ok(summed.clone()), |norm| norm.forward(tape, &summed))
    }
}

impl SelfAttention {
    fn forward(
        &self,
        tape: &mut Tape,
        input: &Value,
        forest: &Forest,
        cache: Option<&mut LayerCache>,
    ) -> Result<Value> {
        let mut projected = match self.projection {
            Projection::Joint(linear) => linear.forward(tape, input)?,
            Projection::Normed { queries, keys, values } => {
                let mut normed = |(linear, norm): (Linear, Norm)| {
                    let whole = linear.forward(tape, input)?;
                    let heads = with_width(tape, &whole, self.attention.head_width);
                    norm.forward(tape, &heads).map(|heads| with_width(tape, &heads, whole.array().cols()))
                };
                let (queries, keys, values) = (normed(queries)?, normed(keys)?, values.forward(tape, input)?);
                side_by_side(tape, [&queries, &keys, &values])?
            }
        };
        if let Some(rotary) = &self.rotary {
            projected = rotary.forward(tape, &projected, forest)?;
        }
        self.attention.forward(tape, &projected, forest, cache)
    }
}

impl CrossAttention {
    fn forward(
        &self,
        tape: &mut Tape,
        stream: &Value,
        input: &Input,
        cache: Option<&mut LayerCache>,
    ) -> Result<Value> {
        let keys_values = match cache.as_ref().and_then(|cache| cache.source.clone()) {
            Some(known) => Value::constant(known),
            None => self
                .keys_values
                .forward(tape, input.source.as_ref().context("a decoder needs its encoder")?)?,
        };
        if let Some(cache) = cache {
            cache.source = Some(keys_values.array().clone());
        }
        let queries = self.queries.forward(tape, stream)?;
        self.attention.across(tape, &queries, &keys_values, &input.forest)
    }
}

impl FeedForward {
    fn forward(&self, tape: &mut Tape, input: &Value) -> Result<Value> {
        let expanded = self.expand.forward(tape, input)?;
        if self.is_gated {
            self.activation.gated(tape, &expanded)
        } else {
            self.activation.forward(tape, &expanded)
        }
    }
}

impl Layer {
    fn forward(
        &self,
        tape: &mut Tape,
        input: &Input,
        stream: Value,
        (rows, norms_first): (Option<&[u32]>, bool),
        mut cache: Option<&mut LayerCache>,
    ) -> Result<Value> {
        let Self { attention, cross_attention, feed_forward } = self;
        let own_rows = rows.filter(|_| cross_attention.is_none());
        let mut stream = attention.add(tape, stream, (own_rows, norms_first), |tape, normed| {
            attention.inner.forward(tape, normed, &input.forest, cache.as_deref_mut())
        })?;
        if let Some(part) = cross_attention {
            stream = part.add(tape, stream, (rows, norms_first), |tape, normed| {
                part.inner.forward(tape, normed, input, cache)
            })?;
        }
        feed_forward
            .add(tape, stream, (None, norms_first), |tape, normed| feed_forward.inner.forward(tape, normed))
    }
}

impl<Inner> Part<Inner> {
    fn add(
        &self,
        tape: &mut Tape,
        mut stream: Value,
        (rows, norms_first): (Option<&[u32]>, bool),
        inner: impl FnOnce(&mut Tape, &Value) -> Result<Value>,
    ) -> Result<Value> {
        let input = if norms_first { self.norm.forward(tape, &stream)? } else { stream.clone() };
        let mut change = inner(tape, &input)?;
        if let Some(rows) = rows {
            (stream, change) = (select_rows(tape, &stream, rows)?, select_rows(tape, &change, rows)?);
        }
        let summed = self.output.forward_onto(tape, &change, &stream)?;
        if norms_first { Ok(summed) } else { self.norm.forward(tape, &summed) }
    }
}

impl Stack {
    pub fn is_causal(&self) -> bool {
        self.layers[0].attention.inner.attention.causal
    }

    /// Every token's final state.
    pub fn forward(&self, tape: &mut Tape, forest: &Forest) -> Result<Value> {
        let (embedded, input) =
            (self.embeddings.forward(tape, forest)?, Input { forest: forest.clone(), source: None });
        let states = self.run(tape, &input, embedded, 0..self.layers.len(), None, None)?;
        self.finish(tape, states)
    }

    /// With `rows`, the result has only those, and nothing after the last attention is done for the others.
    pub fn run(
        &self,
        tape: &mut Tape,
        input: &Input,
        mut stream: Value,
        layers: Range<usize>,
        rows: Option<&[u32]>,
        mut cache: Option<&mut Cache>,
    ) -> Result<Value> {
        if let Some(rows) = rows.filter(|_| layers.is_empty()) {
            return select_rows(tape, &stream, rows);
        }
        let norms_first = self.final_norm.is_some();
        for index in layers.clone() {
            let (layer, rows) = (&self.layers[index], rows.filter(|_| index + 1 == layers.end));
            stream = if tape.recomputes() {
                let (own, forest, rows) = (layer.clone(), input.forest.clone(), rows.map(<[u32]>::to_vec));
                let inputs = [stream].into_iter().chain(input.source.clone()).collect();
                tape.scope(inputs, move |tape, inputs| {
                    let input = Input { forest: forest.clone(), source: inputs.get(1).cloned() };
                    own.forward(tape, &input, inputs[0].clone(), (rows.as_deref(), norms_first), None)
                })?
            } else {
                layer.forward(
                    tape,
                    input,
                    stream,
                    (rows, norms_first),
                    cache.as_mut().map(|cache| cache.layer(index)),
                )?
            };
        }
        Ok(stream)
    }

    pub fn finish(&self, tape: &mut Tape, states: Value) -> Result<Value> {
        self.final_norm.map_or(Ok(states.clone()), |norm| norm.forward(tape, &states))
    }
}
