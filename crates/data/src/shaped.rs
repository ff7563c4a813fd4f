//! An example as plain texts or as messages.

use rlhf_text::{Message, Speaker};
use serde_json::Value as Json;

use crate::recipe::Setup;

/// An example in the form in which it is tokenized.
pub enum Shaped {
    Plain { prompt: String, answers: Vec<String> },
    Chat { prompt: Vec<Message>, answers: Vec<Vec<Message>>, tools: Option<Json> },
}

impl Shaped {
    /// The texts of the prompt, system messages aside.
    fn prompt_texts(&self) -> Vec<&str> {
        match self {
            Self::Plain { prompt, .. } => vec![prompt],
            Self::Chat { prompt, .. } => prompt
                .iter()
                .filter(|message| !message.speaker.instructs())
                .map(|message| &*message.content)
                .collect(),
        }
    }

    /// Those, and the texts of the answers.
    pub fn texts(&self) -> Vec<&str> {
        let mut texts = self.prompt_texts();
        match self {
            Self::Plain { answers, .. } => texts.extend(answers.iter().map(String::as_str)),
            Self::Chat { answers, .. } => {
                texts.extend(answers.iter().flatten().map(|message| &*message.content))
            }
        }
        texts
    }

    pub fn has_empty_prompt(&self) -> bool {
        match self {
            Self::Plain { prompt, .. } => prompt.trim().is_empty(),
            Self::Chat { prompt, .. } => {
                prompt.iter().filter(|message| !message.is_answer()).all(Message::is_empty)
            }
        }
    }

    /// Whether one of the answers, or without any every answer in the prompt, says nothing.
    pub fn has_empty_answer(&self, which: usize) -> bool {
        match self {
            Self::Plain { answers, .. } => answers.get(which).is_none_or(|answer| answer.trim().is_empty()),
            Self::Chat { prompt, answers, .. } => answers
                .get(which)
                .unwrap_or(prompt)
                .iter()
                .filter(|message| message.is_answer())
                .all(Message::is_empty),
        }
    }

    /// What rows must share to stay on one side of the split: the prompt, or a conversation's first question.
    pub fn key(&self, setup: &Setup) -> u64 {
        match self {
            Self::Chat { prompt, .. } => {
                let asked = prompt.iter().find(|message| message.speaker == Speaker::User);
                setup.key(asked.map_or("", |message| &message.content))
            }
            Self::Plain { prompt, .. } => setup.key(prompt),
        }
    }
}
