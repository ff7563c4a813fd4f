//! Chat templates, rendered as `transformers` renders them.

use anyhow::{Context, Result};
use jiff::civil::{Date, date};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, Value, context};
use regex::Regex;
use rlhf_hub::Repo;
use serde::Serialize;
use serde_json::Value as Json;

use crate::Tokenizer;
use crate::python::{self, fault};
use crate::settings::ROLES;

const NAME: &str = "chat template";
/// A model may have a second template, for conversations with tools.
const TOOL_USE: &str = "tool_use";
/// What a template sees as today unless it is told another day, so that results repeat.
const TODAY: Date = date(2025, 1, 1);
/// Instructions for one rendering, so that a template cannot loop for ever.
const FUEL: u64 = 100_000_000;

pub struct ChatTemplate {
    environment: Environment<'static>,
    source: String,
}

impl ChatTemplate {
    /// Those that [`Self::configured`] reads.
    pub const OPTIONS: [&str; 2] = ["chat_template_kwargs", "date"];

    /// The model's own, from `chat_template.jinja` or else `tokenizer_config.json`, if it has one.
    pub fn load(repo: &Repo, tokenizer: &Tokenizer) -> Result<Option<Self>> {
        let load = |source| {
            let mut template = Self::new(source, tokenizer)?;
            tokenizer.chat_template(TOOL_USE).map_or(Ok(()), |source| template.add(TOOL_USE, source))?;
            anyhow::Ok(template)
        };
        let template = tokenizer.chat_template("default").map(load);
        template.transpose().with_context(|| format!("cannot load the chat template of {}", repo.name()))
    }

    /// For a model that has no template: paragraphs that begin with `User:` and `Assistant:`.
    pub fn plain(tokenizer: &Tokenizer) -> Result<Self> {
        let opening = if tokenizer.opening().is_empty() { "" } else { "{{ bos_token }}" };
        Self::new(&[opening, include_str!("plain.jinja")].concat(), tokenizer)
    }

    /// `tokenizer` gives the template `bos_token` and the like.
    pub fn new(source: &str, tokenizer: &Tokenizer) -> Result<Self> {
        let mut environment = Environment::new();
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_fuel(Some(FUEL));
        python::imitate(&mut environment);
        ["tools", "documents"].into_iter().for_each(|name| environment.add_global(name, ()));
        environment.add_function("raise_exception", |message: String| Err::<String, _>(fault(message)));
        for role in ROLES {
            if let Some(token) = tokenizer.settings.token(role) {
                environment.add_global(role, token.to_owned());
            }
        }
        let mut template = Self { environment, source: source.trim_start_matches('\u{feff}').into() };
        template.add(NAME, source)?;
        Ok(template.on(TODAY))
    }

    fn add(&mut self, name: &'static str, source: &str) -> Result<()> {
        // `generation` blocks only mark text, and have a scope of their own, as `with` blocks do.
        let marks = Regex::new(r"(\{%[-+]?\s*(?:end)?)generation(\s*[-+]?%\})")?;
        let source = marks
            .replace_all(source.trim_start_matches('\u{feff}'), "${1}with${2}")
            .replace("\r\n", "\n")
            .replace('\r', "\n");
        Ok(self.environment.add_template_owned(name, source)?)
    }

    /// Gives the template a variable of its own, such as `enable_thinking`.
    pub fn with(mut self, name: &str, value: impl Serialize) -> Self {
        self.environment.add_global(name.to_owned(), Value::from(Serde(value)));
        self
    }

    /// With the variables and the day that `rlhf-data` was given, as a manifest's `options` have them.
    pub fn configured(mut self, options: &Json) -> Result<Self> {
        for (name, value) in options[Self::OPTIONS[0]].as_object().into_iter().flatten() {
            self = self.with(name, value);
        }
        let date = options[Self::OPTIONS[1]].as_str().map(str::parse).transpose()?;
        Ok(self.on(date.unwrap_or(TODAY)))
    }

    /// Sets the day that the template sees as today.
    fn on(mut self, today: Date) -> Self {
        self.environment.add_function("strftime_now", move |format: &str| {
            jiff::fmt::strtime::format(format, today.at(0, 0, 0, 0)).map_err(fault)
        });
        self
    }

    pub fn source(&self) -> &str {
        &self.source
    }

    /// `messages` are objects with a `role` and a `content`. With `add_generation_prompt` the text ends
    /// where the assistant's answer begins. It has all its special tokens: encode it without adding any.
    pub fn render(&self, messages: &[Json], add_generation_prompt: bool) -> Result<String> {
        self.fill(Serde(messages).into(), None, add_generation_prompt)
    }

    pub(crate) fn fill(
        &self,
        messages: Value,
        tools: Option<&Value>,
        add_generation_prompt: bool,
    ) -> Result<String> {
        let for_tools = tools.and_then(|_| self.environment.get_template(TOOL_USE).ok());
        let template = for_tools.map_or_else(|| self.environment.get_template(NAME), Ok)?;
        Ok(template.render(match tools {
            Some(tools) => context! { messages, tools => tools.clone(), add_generation_prompt },
            None => context! { messages, add_generation_prompt },
        })?)
    }
}
