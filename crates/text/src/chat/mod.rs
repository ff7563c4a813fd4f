//! Conversations through any chat template, with the place of each answer.
//!
//! Nothing here knows a particular template. Each is asked, by rendering small conversations, what form
//! it takes ([`dialect`]) and what it puts around an answer ([`frame`]).

mod dialect;
mod frame;
mod losses;
mod marks;
mod turns;

use anyhow::{Context, Result};
use minijinja::Value;
use minijinja::value::Serde;
use serde_json::Value as Json;

use self::dialect::Dialect;
use self::frame::Frame;
use self::marks::Unmarked;
pub use self::turns::Turn;
use crate::{ChatTemplate, Message, Tokenizer};

pub struct Chat {
    renderer: Renderer,
    frame: Frame,
    bos: Option<String>,
    eos: Option<String>,
}

pub struct Rendered {
    pub text: String,
    /// Empty for a prompt.
    pub turns: Vec<Turn>,
    /// What the template left out, in the words of an account.
    pub losses: Vec<&'static str>,
}

impl Chat {
    pub fn new(template: ChatTemplate, tokenizer: &Tokenizer) -> Result<Self> {
        let [bos, eos] =
            ["bos_token", "eos_token"].map(|role| tokenizer.settings.token(role).map(String::from));
        let renderer = Renderer { dialect: Dialect::of(&template), template };
        let frame = Frame::of(&renderer, eos.as_deref())
            .context("the chat template fails on a plain conversation")?;
        Ok(Self { renderer, frame, bos, eos })
    }

    pub fn template(&self) -> &ChatTemplate {
        &self.renderer.template
    }

    /// What ends a final answer. Empty if only the end-of-text token that [`Self::whole`] adds does.
    pub fn end_marker(&self) -> &str {
        &self.frame.last_end
    }

    /// Whether a text ends as this template's prompts do, with tags that no one would type.
    pub fn has_rendered(&self, text: &str) -> bool {
        let Frame { lead, header, .. } = &self.frame;
        let is_tagged = |ending: &&str| ending.contains(['<', '[']);
        [lead.trim(), header.trim()]
            .into_iter()
            .filter(is_tagged)
            .any(|ending| text.trim_end().ends_with(ending))
    }

    /// Takes out of the messages the opening and end markers that the template would double.
    pub fn remove_markers(&self, messages: &mut [Message]) {
        if let (Some(bos), Some(first)) =
            (&self.bos, messages.iter_mut().find(|message| !message.speaker.instructs()))
            && first.content.starts_with(bos)
        {
            first.content.drain(..bos.len());
        }
        for answer in messages.iter_mut().filter(|message| message.is_answer()) {
            for marker in self.eos.iter().chain([&self.frame.last_end]).filter(|marker| !marker.is_empty()) {
                if let Some(rest) = answer.content.trim_end().strip_suffix(marker) {
                    answer.content.truncate(rest.len());
                }
            }
        }
    }

    /// The text up to where the next answer begins.
    pub fn prompt(&self, messages: &[Message], tools: Option<&Json>) -> Result<Rendered> {
        self.render(messages, tools, true)
    }

    pub fn whole(&self, messages: &[Message], tools: Option<&Json>) -> Result<Rendered> {
        let mut rendered = self.render(messages, tools, false)?;
        if let (Some(eos), Some((index, span))) = (self.added_end(), rendered.turns.last_mut())
            && *index + 1 == messages.len()
        {
            rendered.text.push_str(eos);
            span.end = rendered.text.len();
        }
        Ok(rendered)
    }

    /// The text of [`Self::whole`] for messages that end in an answer, whatever the template leaves out of them.
    pub fn text(&self, messages: &[Message], tools: Option<&Json>) -> Result<String> {
        let tools = tools.map(|tools| Value::from(Serde(tools)));
        Ok(self.renderer.plain(messages, tools.as_ref(), false)? + self.added_end().unwrap_or_default())
    }

    /// Without an end, a model could not learn to stop.
    fn added_end(&self) -> Option<&str> {
        self.eos.as_deref().filter(|_| self.end_marker().is_empty())
    }

    fn render(&self, messages: &[Message], listed: Option<&Json>, is_open: bool) -> Result<Rendered> {
        let tools = listed.map(|tools| Value::from(Serde(tools)));
        let text = self.renderer.plain(messages, tools.as_ref(), is_open)?;
        let marked = self.renderer.marked(messages, tools.as_ref(), is_open)?;
        let mut losses = losses::check(messages, &marked, is_open)?;
        let first_tool = listed.and_then(|tools| tools[0]["function"]["name"].as_str());
        // Calls are marked, so a name that stands only within marks is not in a list of tools.
        let is_listed = |name| {
            let is_call =
                |at| marked.parts.iter().any(|(part, span)| part.answer().is_some() && span.start == at);
            marked.text.match_indices(name).any(|(at, _)| !is_call(at))
        };
        if first_tool.is_some_and(|name| !is_listed(name)) {
            losses.push("rows lose their list of tools to the chat template");
        }
        let turns = match is_open {
            true => Vec::new(),
            false if marked.text == text => self.turns_by_marks(messages, &marked)?,
            false => self.turns_by_prefixes(messages, tools.as_ref(), &text)?,
        };
        Ok(Rendered { text, turns, losses })
    }
}

struct Renderer {
    template: ChatTemplate,
    dialect: Dialect,
}

impl Renderer {
    fn plain(&self, messages: &[Message], tools: Option<&Value>, is_open: bool) -> Result<String> {
        self.template.fill(self.dialect.values(messages), tools, is_open)
    }

    fn marked(&self, messages: &[Message], tools: Option<&Value>, is_open: bool) -> Result<Unmarked> {
        let marked: Vec<_> =
            messages.iter().enumerate().map(|(index, message)| marks::marked(index, message)).collect();
        Ok(Unmarked::new(&self.plain(&marked, tools, is_open)?))
    }
}
