//! Finds each message in a rendered conversation, by rendering it again with marks around its texts.

use std::ops::Range;

use crate::python::is_space;
use crate::{Message, Speaker};

/// Unicode keeps these for a program's own use. A mark is `OPEN code START text CLOSE`.
const OPEN: char = '\u{fdd0}';
const START: char = '\u{fdd1}';
const CLOSE: char = '\u{fdd2}';
/// The bytes that begin all three.
const LEAD: &[u8] = b"\xef\xb7";

/// What a marked text is. Only an answer's are numbered, because templates compare the others.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Part {
    Instruction,
    Question,
    Result,
    Text(usize),
    Reasoning(usize),
    /// The name of a function that it calls: the message's number and the call's.
    Call(usize, usize),
}

impl Part {
    /// The number of the answer that it belongs to.
    pub fn answer(self) -> Option<usize> {
        match self {
            Self::Text(index) | Self::Reasoning(index) | Self::Call(index, _) => Some(index),
            _ => None,
        }
    }

    fn code(self) -> String {
        match self {
            Self::Instruction => "0".into(),
            Self::Question => "1".into(),
            Self::Result => "2".into(),
            Self::Text(index) => format!("3{index}"),
            Self::Reasoning(index) => format!("4{index}"),
            Self::Call(index, call) => format!("5{index}_{call}"),
        }
    }

    fn parse(code: &str) -> Option<Self> {
        Some(match code.split_at_checked(1)? {
            ("0", _) => Self::Instruction,
            ("1", _) => Self::Question,
            ("2", _) => Self::Result,
            ("3", index) => Self::Text(index.parse().ok()?),
            ("4", index) => Self::Reasoning(index.parse().ok()?),
            (_, numbers) => {
                let (index, call) = numbers.split_once('_')?;
                Self::Call(index.parse().ok()?, call.parse().ok()?)
            }
        })
    }

    /// The marks go inside any spaces at the ends, which a template may trim.
    fn around(self, text: &str) -> String {
        let (leading, rest) = text.split_at(text.len() - text.trim_start_matches(is_space).len());
        let (inner, trailing) = rest.split_at(rest.trim_end_matches(is_space).len());
        format!("{leading}{OPEN}{}{START}{inner}{CLOSE}{trailing}", self.code())
    }

    fn around_any(self, text: &str) -> String {
        if text.chars().all(is_space) { text.into() } else { self.around(text) }
    }
}

/// The reasoning that an answer's content holds, with what stands before and after it.
fn inline_reasoning(content: &str) -> Option<[&str; 3]> {
    let end = memchr::memmem::rfind(content.as_bytes(), b"</think>")?;
    let start = content[..end].find("<think>").map_or(0, |at| at + "<think>".len());
    Some([&content[..start], &content[start..end], &content[end + "</think>".len()..]])
}

/// Whether marking gives it a [`Part::Reasoning`], and whether a [`Part::Text`] with words in it.
pub fn has_reasoning_and_text(message: &Message) -> (bool, bool) {
    let has_words = |text: &str| !text.chars().all(is_space);
    let [_, inline, text] = inline_reasoning(&message.content).unwrap_or(["", "", &message.content]);
    (has_words(inline) || message.reasoning.as_deref().is_some_and(has_words), has_words(text))
}

pub fn marked(index: usize, message: &Message) -> Message {
    let Message { speaker, content, .. } = message;
    let (text, reasoning) = (Part::Text(index), Part::Reasoning(index));
    let content = match speaker {
        Speaker::System | Speaker::Developer => Part::Instruction.around_any(content),
        Speaker::User => Part::Question.around(content),
        Speaker::Tool => Part::Result.around(content),
        Speaker::Assistant => {
            let mark_text =
                |words| if message.calls.is_empty() { text.around(words) } else { text.around_any(words) };
            match inline_reasoning(content) {
                Some([before, inner, after]) => {
                    [before, &reasoning.around_any(inner), "</think>", &mark_text(after)].concat()
                }
                None => mark_text(content),
            }
        }
    };
    let mut calls = message.calls.clone();
    (0..).zip(&mut calls).for_each(|(number, call)| call.name = Part::Call(index, number).around(&call.name));
    let reasoning = message.reasoning.as_deref().map(|words| reasoning.around_any(words));
    Message {
        speaker: *speaker,
        content,
        reasoning,
        calls,
        call_id: message.call_id.clone(),
        name: message.name.clone(),
        is_muted: message.is_muted,
    }
}

/// A rendering without its marks, and where each marked text lies in it.
pub struct Unmarked {
    pub text: String,
    pub parts: Vec<(Part, Range<usize>)>,
}

impl Unmarked {
    pub fn new(marked: &str) -> Self {
        let (mut text, mut parts) = (String::with_capacity(marked.len()), Vec::<(_, Range<_>)>::new());
        let mut copied = 0;
        for at in memchr::memmem::find_iter(marked.as_bytes(), LEAD) {
            let opened = marked[at..].strip_prefix(OPEN).and_then(|rest| {
                let (code, rest) = rest.split_at(rest.find(|c: char| !c.is_ascii_digit() && c != '_')?);
                Some((Part::parse(code)?, rest.strip_prefix(START)?))
            });
            let Some(rest) = opened.map(|(_, rest)| rest).or(marked[at..].strip_prefix(CLOSE)) else {
                continue;
            };
            text.push_str(&marked[copied..at]);
            copied = marked.len() - rest.len();
            match (opened, parts.last_mut()) {
                (Some((part, _)), _) => parts.push((part, text.len()..text.len())),
                (None, Some((_, span))) if span.start == span.end => span.end = text.len(),
                (None, _) => {}
            }
        }
        text.push_str(&marked[copied..]);
        Self { text, parts }
    }

    /// What follows the last marked text.
    pub fn tail(&self) -> &str {
        &self.text[self.parts.last().map_or(0, |(_, span)| span.end)..]
    }
}
