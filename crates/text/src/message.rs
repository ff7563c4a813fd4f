//! A conversation, whatever layout it was stored in and whatever template will render it.

use anyhow::{Context, Result};
use serde_json::{Value as Json, json};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Speaker {
    System,
    Developer,
    #[default]
    User,
    Assistant,
    Tool,
}

impl Speaker {
    pub fn role(self) -> &'static str {
        match self {
            Self::System => "system",
            Self::Developer => "developer",
            Self::User => "user",
            Self::Assistant => "assistant",
            Self::Tool => "tool",
        }
    }

    pub fn instructs(self) -> bool {
        matches!(self, Self::System | Self::Developer)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Message {
    pub speaker: Speaker,
    pub content: String,
    /// Where it is stored apart from the content.
    pub reasoning: Option<String>,
    pub calls: Vec<Call>,
    /// The call that a tool's message answers.
    pub call_id: Option<String>,
    pub name: Option<String>,
    /// An answer that is context only, and not to be learned.
    pub is_muted: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Call {
    pub id: Option<String>,
    pub name: String,
    /// An object, or JSON text of one.
    pub arguments: Json,
}

impl Message {
    pub fn new(speaker: Speaker, content: impl Into<String>) -> Self {
        Self { speaker, content: content.into(), ..Self::default() }
    }

    pub fn is_answer(&self) -> bool {
        self.speaker == Speaker::Assistant
    }

    /// Whether it says and calls nothing.
    pub fn is_empty(&self) -> bool {
        self.content.trim().is_empty() && self.calls.is_empty() && self.reasoning.is_none()
    }

    /// What [`Self::to_json`] gave.
    pub fn from_json(message: &Json) -> Result<Self> {
        let speakers =
            [Speaker::System, Speaker::Developer, Speaker::User, Speaker::Assistant, Speaker::Tool];
        let speaker = speakers.into_iter().find(|speaker| message["role"] == speaker.role());
        let text = |value: &Json| value.as_str().map(String::from);
        let call = |call: &Json| Call {
            id: text(&call["id"]),
            name: text(&call["function"]["name"]).unwrap_or_default(),
            arguments: call["function"]["arguments"].clone(),
        };
        let calls = Vec::from_iter(message["tool_calls"].as_array().into_iter().flatten().map(call));
        let content = text(&message["content"]).or((!calls.is_empty()).then(String::new));
        Ok(Self {
            speaker: speaker.context("a message's role is not system, developer, user, assistant or tool")?,
            content: content.context("a message's content is not text")?,
            reasoning: text(&message["reasoning_content"]),
            calls,
            call_id: text(&message["tool_call_id"]),
            name: text(&message["name"]),
            is_muted: false,
        })
    }

    /// In OpenAI's form.
    pub fn to_json(&self) -> Json {
        let mut message = json!({ "role": self.speaker.role(), "content": self.content });
        let optional =
            [("reasoning_content", &self.reasoning), ("tool_call_id", &self.call_id), ("name", &self.name)];
        for (key, text) in optional {
            text.iter().for_each(|text| message[key] = text.as_str().into());
        }
        if !self.calls.is_empty() {
            let call = |Call { id, name, arguments }: &Call| json!({ "id": id, "type": "function", "function": { "name": name, "arguments": arguments } });
            message["tool_calls"] = self.calls.iter().map(call).collect();
        }
        message
    }
}
