//! Whole conversations, in which the prompt is implicit: lists of messages, or text as in HH-RLHF.

use anyhow::{Result, bail};
use rlhf_source::Record;
use rlhf_text::{Message, Speaker};

use super::{PROMPT, Turns, no_prompt};

const HUMAN: &str = "\n\nHuman:";
const ASSISTANT: &str = "\n\nAssistant:";
const OF_TEXT: &str = "whole transcripts";
pub const OF_FRAGMENTS: &str = "the start that two texts share";
const OF_MESSAGES: &str = "whole conversations";

pub fn is_transcript(text: &str) -> bool {
    text.trim_start().starts_with(HUMAN.trim_start()) && text.contains(ASSISTANT)
}

/// Whether what stands in an answer's column has its prompt too.
pub fn is_whole(answer: &Turns) -> bool {
    match answer {
        Turns::Text(text) => is_transcript(text),
        Turns::Messages(messages) => messages.first().is_some_and(|first| !first.is_answer()),
    }
}

/// The turns of a text that [`is_transcript`], without the spaces around them.
pub fn messages(text: &str) -> Vec<Message> {
    let first = text.trim_start().strip_prefix(HUMAN.trim_start()).unwrap_or(text);
    let exchanges = first.split(HUMAN).map(|exchange| exchange.split(ASSISTANT));
    let speakers = || [Speaker::User].into_iter().chain(std::iter::repeat(Speaker::Assistant));
    exchanges
        .flat_map(|texts| speakers().zip(texts))
        .map(|(speaker, text)| Message::new(speaker, text.trim()))
        .collect()
}

/// The turns of what follows `Assistant:`.
pub fn answer(text: &str) -> Vec<Message> {
    messages(&[HUMAN, ASSISTANT, text].concat()).split_off(1)
}

/// The layout's name, all before the last answer, and that answer.
pub fn split_last(record: &Record, whole: Turns) -> Result<(&'static str, Turns, Turns)> {
    match whole {
        Turns::Text(mut text) if is_transcript(&text) => {
            let answer = text.split_off(text.rfind(ASSISTANT).unwrap_or(0) + ASSISTANT.len());
            Ok((OF_TEXT, Turns::Text(text), Turns::Text(answer)))
        }
        Turns::Messages(mut all) if all.first().is_some_and(|first| !first.is_answer()) => {
            let answer = all.split_off(all.iter().rposition(Message::is_answer).unwrap_or(all.len()));
            Ok((OF_MESSAGES, Turns::Messages(all), Turns::Messages(answer)))
        }
        _ => Err(no_prompt(record)),
    }
}

/// The layout's name, the prompt that two transcripts share, and the rest of each. `None` if they part
/// at a turn that is not the assistant's.
pub fn split_shared(record: &Record, pair: [Turns; 2]) -> Result<Option<(&'static str, Turns, [Turns; 2])>> {
    match pair {
        [Turns::Text(mut first), Turns::Text(mut second)] => {
            let length = first.bytes().zip(second.bytes()).take_while(|(a, b)| a == b).count();
            let shared = &first[..first.floor_char_boundary(length)];
            let has_turns = is_transcript(&first) && is_transcript(&second);
            let cut = if has_turns {
                match shared.rfind(ASSISTANT).filter(|&at| !shared[at..].contains(HUMAN) || first == second) {
                    Some(at) => at + ASSISTANT.len(),
                    None => return Ok(None),
                }
            } else {
                // With no turns to go by, the prompt ends at its last line break, or else before a word.
                let boundary = shared.rfind('\n').map(|at| at + 1).or(shared.rfind(' '));
                // Any other column could be the prompt.
                let is_implicit = record.is_unfilled(&PROMPT)
                    || record.unused().next().is_none() && record.find_even_null(&PROMPT)?.is_none();
                boundary.filter(|_| is_implicit).ok_or_else(|| no_prompt(record))?
            };
            let answers = [first.split_off(cut), second.split_off(cut)].map(Turns::Text);
            Ok(Some((if has_turns { OF_TEXT } else { OF_FRAGMENTS }, Turns::Text(first), answers)))
        }
        [Turns::Messages(mut first), Turns::Messages(mut second)] => {
            let shared = first.iter().zip(&second).take_while(|(a, b)| a == b).count();
            let cut = match (first.get(shared), second.get(shared)) {
                (Some(a), Some(b)) if a.is_answer() && b.is_answer() && shared == 0 => {
                    return Err(no_prompt(record));
                }
                (Some(a), Some(b)) => (a.is_answer() && b.is_answer()).then_some(shared),
                // One goes on where the other ends.
                _ => first[..shared].iter().rposition(Message::is_answer),
            };
            Ok(cut.map(|cut| {
                let answers = [first.split_off(cut), second.split_off(cut)].map(Turns::Messages);
                (OF_MESSAGES, Turns::Messages(first), answers)
            }))
        }
        _ => bail!(
            "one answer is text and the other is messages, and there is no prompt; name it with --column prompt=NAME"
        ),
    }
}
