//! A family with its heads, and the forward pass that all families share.

use std::fs;
use std::sync::OnceLock;

use anyhow::{Context, Result, ensure};
use rlhf_hub::Repo;
use rlhf_ops::vocabulary::Vocabulary;
use rlhf_ops::{Array, Cache, Forest, Layout, Tape, Value, Weights};
use serde_json::Value as Json;

use crate::checkpoint::Source;
use crate::family::{self, Declared};
use crate::head::{Head, Task};
use crate::lora::Lora;
use crate::plan::{Plan, Trained};
use crate::shape::Shape;
use crate::stack::Input;
use crate::trunk::Trunk;

const MOST_LABELS: usize = 1 << 20;

pub struct Model {
    pub(crate) config: Json,
    pub(crate) task: Task,
    pub(crate) parts: Declared,
    pub(crate) plan: Plan,
    /// What it was loaded from, where a device holds its frozen weights only rounded.
    pub(crate) origin: OnceLock<Source>,
    /// The sum of a hash of each weight that has an adapter, as it was loaded.
    pub(crate) base_hash: OnceLock<u128>,
    /// How many of the body's layers the frozen trunk has. `None` when there is no trunk to reuse.
    trunk_layers: Option<usize>,
}

impl Model {
    /// Reads config.json and no weights.
    pub fn describe(repo: &Repo, task: Task, trained: Trained) -> Result<Self> {
        Self::describe_adapted(repo, task, trained, None)
    }

    /// With `lora`, only adapters and new heads learn.
    pub fn describe_adapted(repo: &Repo, task: Task, trained: Trained, lora: Option<Lora>) -> Result<Self> {
        let describe = || {
            let config =
                serde_json::from_slice(&fs::read(repo.file("config.json")?)?).context("config.json")?;
            let mut plan = Plan::new(trained, lora);
            let parts = family::declare(&config, task, &mut plan)?;
            let trunk_layers = match trained {
                Trained::Top(top) => Some(parts.shape.layers - top),
                Trained::All | Trained::Nothing => None,
            };
            anyhow::Ok(Self {
                config,
                task,
                parts,
                plan,
                origin: OnceLock::new(),
                base_hash: OnceLock::new(),
                trunk_layers,
            })
        };
        describe().with_context(|| format!("cannot use the model {}", repo.name()))
    }

    pub fn shape(&self) -> Shape {
        self.parts.shape
    }

    pub fn layout(&self) -> &Layout {
        &self.plan.layout
    }

    /// Fails if it is to have adapters, and they cannot be as asked.
    pub fn check_adapters(&self, repo: &Repo) -> Result<()> {
        let Some(lora) = &self.plan.lora else { return Ok(()) };
        // PEFT would load the new adapter without the one under it.
        ensure!(
            !repo.is_adapter(),
            "{} is an adapter; train new ones on the merged model, RUN/model",
            repo.name()
        );
        lora.check_targets(&self.plan.adaptable)
    }

    pub fn has_adapters(&self) -> bool {
        self.plan.lora.is_some()
    }

    /// What its config says that it was last trained for.
    pub fn saved_task(&self) -> Option<Task> {
        match self.config["architectures"][0].as_str()? {
            class if class.ends_with("ForSequenceClassification") => Some(Task::Score),
            class if class.ends_with("ForTokenClassification") => Some(Task::Steps),
            class
                if ["ForCausalLM", "LMHeadModel", "ForConditionalGeneration"]
                    .iter()
                    .any(|end| class.ends_with(end)) =>
            {
                Some(Task::Language(None))
            }
            _ => None,
        }
    }

    /// A key of its config.json.
    pub fn config(&self, key: &str) -> &Json {
        &self.config[key]
    }

    /// A hash of its config and every weight, whatever order they are laid out in.
    pub fn fingerprint(&self, weights: &Weights) -> Result<String> {
        let mut entries: Vec<_> = self.layout().entries().iter().collect();
        entries.sort_by_key(|entry| &entry.name);
        let mut hash = xxhash_rust::xxh3::Xxh3Default::new();
        hash.update(self.config.to_string().as_bytes());
        for entry in entries {
            hash.update(bytemuck::cast_slice(&weights.read(entry.param)?));
        }
        Ok(format!("{:032x}", hash.digest128()))
    }

    /// An encoder's count too.
    pub fn trained_layers(&self) -> usize {
        let encoder = self.parts.encoder.as_ref().map_or(0, |encoder| encoder.stack.layers.len());
        self.trunk_layers.map_or(encoder + self.shape().layers, |frozen| self.shape().layers - frozen)
    }

    /// How many numbers a trained layer keeps for each token, besides its residual stream.
    pub fn narrow_activations(&self) -> usize {
        let (shape, layer) = (self.shape(), &self.parts.body.layers[0]);
        let attention = 2 * (shape.heads + shape.key_heads) * shape.head_width + shape.width;
        let inner = (2 + usize::from(layer.feed_forward.inner.is_gated)) * shape.inner_width;
        attention + shape.width + inner
    }

    /// Whether a token's state is independent of the tokens after it.
    pub fn is_causal(&self) -> bool {
        self.parts.body.is_causal()
    }

    /// What an encoder-decoder's answers start from. Its encoder reads the prompt.
    pub fn start_token(&self) -> Option<u32> {
        self.parts.encoder.as_ref().map(|encoder| encoder.start_token)
    }

    /// The tokens that end a text, by generation_config.json or else by config.json.
    pub fn end_tokens(&self, repo: &Repo) -> Result<Vec<u32>> {
        let generation: Json = match repo.optional_file("generation_config.json")? {
            Some(path) => {
                serde_json::from_slice(&fs::read(&path)?).with_context(|| path.display().to_string())?
            }
            None => Json::Null,
        };
        let named = Some(&generation["eos_token_id"]).filter(|ids| !ids.is_null());
        let named = named.unwrap_or(&self.config["eos_token_id"]);
        let ids = named.as_array().map_or(std::slice::from_ref(named), Vec::as_slice);
        Ok(ids.iter().filter_map(|id| id.as_u64()?.try_into().ok()).collect())
    }

    /// The most tokens that can follow a prompt of this length.
    pub fn room_after(&self, prompt: usize) -> usize {
        let context = self.shape().context;
        if self.parts.encoder.is_some() && prompt <= context {
            context
        } else {
            context.saturating_sub(prompt)
        }
    }

    /// A classifier's class names, in order.
    pub fn labels(&self) -> Vec<String> {
        labels(&self.config)
    }

    pub fn vocabulary(&self, temperature: f32) -> Result<Vocabulary> {
        let (weight, divisor) =
            self.parts.heads.vocabulary.context("the model was loaded without its language head")?;
        Ok(Vocabulary::new(weight, temperature * divisor))
    }

    /// The value or class head that the task asked for.
    pub fn head(&self) -> Result<Head> {
        self.parts.heads.head.context("the model was loaded without a value or class head")
    }

    /// `None` when the embeddings are trained.
    pub fn trunk(&self, weights: &Weights, forest: &Forest) -> Result<Option<Trunk>> {
        if self.trunk_layers.is_none() {
            return Ok(None);
        }
        let (input, _) = self.input(&mut Tape::inference(weights), forest, None, &[])?;
        let stream = self.frozen_stream(weights, &input, None)?;
        Ok(stream.map(|stream| Trunk { stream, source: input.source.map(Value::into_array) }))
    }

    /// The final hidden states at `rows`, starting from the forest's [`Self::trunk`] if that is given. In an
    /// encoder-decoder, roots are what the encoder reads, and a root's last row predicts the first token.
    pub fn states(
        &self,
        tape: &mut Tape,
        forest: &Forest,
        trunk: Option<&Trunk>,
        rows: &[u32],
    ) -> Result<Value> {
        let (input, rows) = self.input(tape, forest, trunk, rows)?;
        self.body_states(tape, &input, trunk.map(|trunk| &trunk.stream), &rows, None)
    }

    /// What the body runs on, and its rows that stand for `rows`.
    pub(crate) fn input(
        &self,
        tape: &mut Tape,
        forest: &Forest,
        trunk: Option<&Trunk>,
        rows: &[u32],
    ) -> Result<(Input, Vec<u32>)> {
        let Some(encoder) = &self.parts.encoder else {
            return Ok((Input { forest: forest.clone(), source: None }, rows.to_vec()));
        };
        let split = forest.split(encoder.start_token);
        let source = match trunk.and_then(|trunk| trunk.source.clone()) {
            Some(known) => Value::constant(known),
            None => encoder.stack.forward(tape, &split.prompts)?,
        };
        let rows = rows.iter().map(|&row| split.answer_rows[row as usize]).collect();
        Ok((Input { forest: split.answers, source: Some(source) }, rows))
    }

    pub(crate) fn frozen_stream(
        &self,
        weights: &Weights,
        input: &Input,
        cache: Option<&mut Cache>,
    ) -> Result<Option<Array>> {
        let Some(layers) = self.trunk_layers else { return Ok(None) };
        let (body, mut tape) = (&self.parts.body, Tape::inference(weights));
        let embedded = body.embeddings.forward(&mut tape, &input.forest)?;
        Ok(Some(body.run(&mut tape, input, embedded, 0..layers, None, cache)?.into_array()))
    }

    pub(crate) fn body_states(
        &self,
        tape: &mut Tape,
        input: &Input,
        frozen_stream: Option<&Array>,
        rows: &[u32],
        cache: Option<&mut Cache>,
    ) -> Result<Value> {
        let body = &self.parts.body;
        let (stream, first) = match frozen_stream.zip(self.trunk_layers) {
            Some((stream, layers)) => (Value::constant(stream.clone()), layers),
            None => (body.embeddings.forward(tape, &input.forest)?, 0),
        };
        let rows = Some(rows).filter(|rows| !rows.iter().copied().eq(0..input.forest.len() as u32));
        let states = body.run(tape, input, stream, first..body.layers.len(), rows, cache)?;
        body.finish(tape, states)
    }
}

/// `transformers` leaves `id2label` out when it has its default of two numbered classes.
pub(crate) fn labels(config: &Json) -> Vec<String> {
    let names = &config["id2label"];
    let stated = config["num_labels"].as_u64().map(|count| count as usize);
    let count = names.as_object().map(|names| names.len()).or(stated).unwrap_or(2);
    let name =
        |index: usize| names[index.to_string()].as_str().map_or(format!("LABEL_{index}"), String::from);
    (0..count.clamp(1, MOST_LABELS)).map(name).collect()
}
