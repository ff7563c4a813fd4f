//! Where each answer starts and ends in a rendered conversation.
//!
//! An answer starts where generation would, and ends with its end marker.

use std::ops::Range;

use anyhow::{Context, Result};
use minijinja::Value;

use super::Chat;
use super::frame::{leading_tag, shared_start};
use super::marks::{Part, Unmarked};
use crate::{Message, Speaker};

/// An answer's number among the messages, and its bytes. An answer may have two.
pub type Turn = (usize, Range<usize>);

impl Chat {
    pub(super) fn turns_by_marks(&self, messages: &[Message], rendering: &Unmarked) -> Result<Vec<Turn>> {
        let Unmarked { text, parts } = rendering;
        let instruction = messages.first().filter(|message| message.speaker.instructs());
        let lead_after = |recent: &[Message]| {
            let question = Message::new(Speaker::User, "?");
            let window: Vec<_> = instruction.into_iter().chain([&question]).chain(recent).cloned().collect();
            self.renderer.marked(&window, None, true).map(|rendering| rendering.tail().to_owned()).ok()
        };
        // A system message may switch reasoning off, and a result's closing may repeat its call's id.
        let own_lead = instruction.and_then(|_| lead_after(&[]));
        let usual_lead = own_lead.as_ref().unwrap_or(&self.frame.lead);

        let (mut turns, mut next) = (Vec::<Turn>::new(), 0);
        for (index, message) in messages.iter().enumerate().filter(|(_, message)| message.is_answer()) {
            let is_own = |(part, _): &(Part, _)| part.answer() == Some(index);
            let first = next + parts[next..].iter().position(is_own).with_context(|| lost(index))?;
            next = first + 1;
            // A result's header may repeat the name of the function.
            while parts
                .get(next)
                .is_some_and(|found| is_own(found) && parts[first..next].iter().all(|own| own.0 != found.0))
            {
                next += 1;
            }
            let previous = turns.last().cloned();
            let after_previous = first.checked_sub(1).map_or(0, |before| parts[before].1.end);
            let from = after_previous.max(previous.as_ref().map_or(0, |(_, span)| span.end));
            let gap = text.get(from..parts[first].1.start).with_context(|| lost(index))?;
            let follows_tool = index > 0 && messages[index - 1].speaker == Speaker::Tool;
            let tool_lead =
                previous.filter(|_| follows_tool).and_then(|(call, _)| lead_after(&messages[call..index]));
            let lead = tool_lead.as_ref().unwrap_or(usual_lead);
            let header = Some(&self.frame.header).filter(|header| !header.is_empty());
            let opened =
                [lead].into_iter().chain(header).find_map(|opening| Some(gap.find(opening)? + opening.len()));
            let starts_with_call = matches!(parts[first].0, Part::Call(..));
            let start = from
                + opened.unwrap_or(if starts_with_call { shared_start(gap, lead).len() } else { gap.len() });

            let end_of = |last: usize, is_call| {
                let rest = parts[last].1.end..parts.get(last + 1).map_or(text.len(), |(_, span)| span.start);
                anyhow::Ok(rest.start + self.end_in(&text[rest], is_call).with_context(|| lost(index))?)
            };
            turns.push((index, start..end_of(next - 1, !message.calls.is_empty())?));
            // A template may put the text beside a call after the call's result.
            let mut later =
                (next..parts.len()).take_while(|&at| parts[at].0.answer().is_none_or(|other| other == index));
            if let Some(at) = later.find(|&at| parts[at].0 == Part::Text(index)) {
                turns.push((index, parts[at].1.start..end_of(at, false)?));
            }
        }
        Ok(turns)
    }

    /// For a template that marks disturb. It renders the conversation twice for each answer.
    pub(super) fn turns_by_prefixes(
        &self,
        messages: &[Message],
        tools: Option<&Value>,
        text: &str,
    ) -> Result<Vec<Turn>> {
        let turn = |(index, message): (usize, &Message)| {
            let before = self.renderer.plain(&messages[..index], tools, true)?;
            let start = shared_start(text, &before).len();
            let reaches_answer = before[start..].is_empty()
                || !self.frame.header.is_empty() && {
                    before.rfind(&self.frame.header).is_some_and(|at| at + self.frame.header.len() <= start)
                };
            anyhow::ensure!(reaches_answer, lost(index));
            let through = self.renderer.plain(&messages[..=index], tools, false)?;
            // Up to its marker, the answer is as long as when it comes last, or shorter.
            let rest = &text[start..text.floor_char_boundary(through.len().max(start))];
            let end = if self.frame.last_end.is_empty() {
                Some(rest.trim_end().len())
            } else {
                self.end_in(rest, !message.calls.is_empty())
            };
            Ok((index, start..start + end.with_context(|| lost(index))?))
        };
        messages.iter().enumerate().filter(|(_, message)| message.is_answer()).map(turn).collect()
    }

    /// How much of `rest`, which holds the end of an answer, belongs to that answer.
    fn end_in(&self, rest: &str, is_call: bool) -> Option<usize> {
        let frame = &self.frame;
        // A marker of the calls' own may also occur within them, as a closing brace does.
        let is_own = is_call && ![&frame.last_end, &frame.earlier_end, ""].contains(&frame.call_end.as_str());
        if let Some(at) = rest.rfind(&frame.call_end).filter(|_| is_own) {
            let end = at + frame.call_end.len();
            return Some(end + if frame.last_end.is_empty() { leading_tag(&rest[end..]).len() } else { 0 });
        }
        let markers = [&frame.earlier_end, &frame.last_end].into_iter().filter(|marker| !marker.is_empty());
        let found = markers.filter_map(|marker| Some(rest.find(marker)? + marker.len())).min();
        found.or(((frame.earlier_end.is_empty() || frame.last_end.is_empty()) && !is_call).then_some(0))
    }
}

fn lost(index: usize) -> String {
    format!("the start and end of the answer in message {} cannot be told from what it renders", index + 1)
}
