//! A family with its heads, and the forward pass that all families share.

use std::fs;
use std::ops::Range;

use anyhow::{Context, Result};
use candle_core::Tensor;
use rlhf_hub::Repo;
use rlhf_ops::select::select_rows;
use rlhf_ops::vocabulary::Vocabulary;
use rlhf_ops::{Cache, Forest, Layout, Tape, Value, Weights};
use serde_json::Value as Json;

use crate::family::{self, Family, Shape};
use crate::head::{Head, Heads, Task};
use crate::plan::{Plan, Trained};

pub struct Model {
    pub(crate) config: Json,
    pub(crate) task: Task,
    pub(crate) family: Box<dyn Family>,
    pub(crate) heads: Heads,
    pub(crate) plan: Plan,
    /// How many layers the frozen trunk has. `None` when there is no trunk to reuse.
    trunk_layers: Option<usize>,
}

impl Model {
    /// Reads config.json and no weights.
    pub fn describe(repo: &Repo, task: Task, trained: Trained) -> Result<Self> {
        let describe = || {
            let config =
                serde_json::from_slice(&fs::read(repo.file("config.json")?)?).context("config.json")?;
            let mut plan = Plan::new(trained);
            let (family, heads) = family::declare(&config, task, &mut plan)?;
            let trunk_layers = match trained {
                Trained::Top(top) => Some(family.shape().layers - top),
                Trained::All | Trained::Nothing => None,
            };
            anyhow::Ok(Self { config, task, family, heads, plan, trunk_layers })
        };
        describe().with_context(|| format!("cannot use the model {}", repo.name()))
    }

    pub fn shape(&self) -> Shape {
        self.family.shape()
    }

    pub fn layout(&self) -> &Layout {
        &self.plan.layout
    }

    pub fn trained_layers(&self) -> usize {
        self.shape().layers - self.trunk_layers.unwrap_or(0)
    }

    /// A classifier's class names, in order.
    pub fn labels(&self) -> Vec<String> {
        labels(&self.config)
    }

    pub fn vocabulary(&self, temperature: f32) -> Result<Vocabulary> {
        let weight = self.heads.vocabulary.context("the model was loaded without its language head")?;
        Ok(Vocabulary::new(weight, temperature))
    }

    /// The value or class head that the task asked for.
    pub fn head(&self) -> Result<Head> {
        self.heads.head.context("the model was loaded without a value or class head")
    }

    /// The output of the frozen embeddings and layers for every token, which holds for as long as
    /// training lasts. `None` when the embeddings are trained.
    pub fn trunk(&self, weights: &Weights, forest: &Forest) -> Result<Option<Tensor>> {
        self.cached_trunk(weights, forest, None)
    }

    /// The final hidden states at `rows`, starting from the forest's [`Self::trunk`] if that is given.
    pub fn states<'a>(
        &self,
        tape: &mut Tape<'a>,
        forest: &'a Forest,
        trunk: Option<&Tensor>,
        rows: &'a [u32],
    ) -> Result<Value> {
        self.cached_states(tape, forest, trunk, rows, None)
    }

    pub(crate) fn cached_trunk(
        &self,
        weights: &Weights,
        forest: &Forest,
        cache: Option<&mut Cache>,
    ) -> Result<Option<Tensor>> {
        let Some(layers) = self.trunk_layers else { return Ok(None) };
        let mut tape = Tape::inference(weights);
        let embedded = self.family.embed(&mut tape, forest)?;
        Ok(Some(self.run_layers(&mut tape, forest, embedded, 0..layers, None, cache)?.into_tensor()))
    }

    pub(crate) fn cached_states<'a>(
        &self,
        tape: &mut Tape<'a>,
        forest: &'a Forest,
        trunk: Option<&Tensor>,
        rows: &'a [u32],
        cache: Option<&mut Cache>,
    ) -> Result<Value> {
        let (input, first) = match trunk.zip(self.trunk_layers) {
            Some((trunk, layers)) => (Value::constant(trunk.clone()), layers),
            None => (self.family.embed(tape, forest)?, 0),
        };
        let layers = first..self.shape().layers;
        let states = match layers.is_empty() {
            true => select_rows(tape, &input, rows)?,
            false => self.run_layers(tape, forest, input, layers, Some(rows), cache)?,
        };
        self.family.finish(tape, states)
    }

    /// With `rows`, the last layer finishes only those.
    fn run_layers<'a>(
        &self,
        tape: &mut Tape<'a>,
        forest: &'a Forest,
        mut stream: Value,
        layers: Range<usize>,
        rows: Option<&'a [u32]>,
        mut cache: Option<&mut Cache>,
    ) -> Result<Value> {
        for layer in layers.clone() {
            let cache = cache.as_mut().map(|cache| cache.layer(layer));
            let mut attended = self.family.attend(layer, tape, &stream, forest, cache)?;
            if let Some(rows) = rows
                && layer + 1 == layers.end
            {
                stream = select_rows(tape, &stream, rows)?;
                attended = select_rows(tape, &attended, rows)?;
            }
            stream = self.family.update(layer, tape, &stream, &attended)?;
        }
        Ok(stream)
    }
}

/// `transformers` leaves `id2label` out when it has its default of two numbered classes.
pub(crate) fn labels(config: &Json) -> Vec<String> {
    let names = &config["id2label"];
    let name =
        |index: usize| names[index.to_string()].as_str().map_or(format!("LABEL_{index}"), String::from);
    (0..names.as_object().map_or(2, |names| names.len().max(1))).map(name).collect()
}
