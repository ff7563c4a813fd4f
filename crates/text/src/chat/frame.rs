//! What a template puts around an answer, found by rendering small conversations.

use anyhow::{Context, Result};
use serde_json::json;

use super::Renderer;
use super::dialect::calling;
use crate::{Message, Speaker};

pub struct Frame {
    /// From the end of a user's text to where generation starts.
    pub lead: String,
    /// What opens every answer, also where the generation prompt goes on to open reasoning. May be empty.
    pub header: String,
    /// What ends the last answer, an earlier one, and one that calls a function. Each may be empty.
    pub last_end: String,
    pub earlier_end: String,
    pub call_end: String,
}

impl Frame {
    pub fn of(renderer: &Renderer, eos: Option<&str>) -> Result<Self> {
        let talk = [Speaker::User, Speaker::Assistant].repeat(2);
        let talk: Vec<_> = (0..)
            .zip(talk)
            .map(|(number, speaker)| Message::new(speaker, format!("text {number}")))
            .collect();
        let tail = |messages: &[Message], is_open| {
            anyhow::Ok(renderer.marked(messages, None, is_open)?.tail().to_owned())
        };
        let whole = renderer.marked(&talk, None, false)?;
        let [.., (_, question), (_, answer), (_, next), _] = &whole.parts[..] else {
            anyhow::bail!("it leaves out some of a conversation between a user and an assistant");
        };
        let between = whole.text.get(question.end..answer.start).context("it reorders the messages")?;
        let lead = tail(&talk[..1], true)?;
        let closing = shared_start(&lead, &tail(&talk[..1], false)?).len();
        let opening = &lead[closing..];
        let header = shared_start(opening, between.get(closing..).unwrap_or_default());

        let marker = |tail: &str| {
            let through_eos = eos.and_then(|eos| Some(tail.find(eos)? + eos.len()));
            tail[..through_eos.unwrap_or(tail.len())].trim().to_owned()
        };
        let last_tail = whole.tail();
        let continued = tail(&talk[..2], true).unwrap_or_else(|_| last_tail.into());
        let earlier_end = marker(continued.strip_suffix(opening).unwrap_or(&continued));
        // A template may end any last message otherwise, or open an answer after it unasked. And where it
        // has no marker, the tag that opens the next turn is what a model stops on.
        let before_next = whole.text.get(answer.end..next.start).unwrap_or_default().trim_start();
        let earlier_end = match !earlier_end.is_empty() && before_next.starts_with(&earlier_end) {
            true => earlier_end,
            false => leading_tag(before_next).into(),
        };
        // What follows the usual marker in the last answer ends the document.
        let is_usual = !earlier_end.is_empty() && last_tail.trim_start().starts_with(&earlier_end);
        let last_end = if is_usual { earlier_end.clone() } else { marker(last_tail) };

        let call_tail = tail(&calling(json!({}), None), false).unwrap_or_default();
        let usual =
            [&last_end, &earlier_end].into_iter().find(|end| !end.is_empty() && call_tail.contains(*end));
        let last_tag = call_tail.rfind(['<', '}']).map_or("", |at| call_tail[at..].trim_end());
        let call_end = usual.map_or(last_tag, String::as_str).to_owned();
        let header = if header.trim().is_empty() { String::new() } else { header.into() };
        Ok(Self { lead, header, last_end, earlier_end, call_end })
    }
}

/// The `<tag>` that a text starts with, or nothing.
pub fn leading_tag(text: &str) -> &str {
    text.split_inclusive('>')
        .next()
        .filter(|tag| tag.starts_with('<') && tag.ends_with('>'))
        .unwrap_or_default()
}

/// What both texts start with, short of a tag that they finish differently.
pub fn shared_start<'a>(first: &'a str, second: &str) -> &'a str {
    let length = first.bytes().zip(second.bytes()).take_while(|(a, b)| a == b).count();
    let shared = &first[..first.floor_char_boundary(length)];
    shared.rfind('<').filter(|&at| !shared[at..].contains('>')).map_or(shared, |at| &shared[..at])
}
