//! What a template silently leaves out of a conversation.

use anyhow::{Result, ensure};

use super::marks::{Part, Unmarked, has_reasoning_and_text};
use crate::{Message, Speaker};

/// Fails where training on the rest would teach something else than the conversation does. Other losses
/// are how the model's makers meant it to be prompted, and are listed in the words of an account.
pub fn check(messages: &[Message], rendering: &Unmarked, is_open: bool) -> Result<Vec<&'static str>> {
    let mut parts_of = vec![Vec::new(); messages.len()];
    for (part, _) in &rendering.parts {
        part.answer()
            .and_then(|index| parts_of.get_mut(index))
            .into_iter()
            .for_each(|parts| parts.push(*part));
    }
    let mut losses = Vec::new();
    for (index, (message, parts)) in
        messages.iter().zip(&parts_of).enumerate().filter(|(_, (message, _))| message.is_answer())
    {
        let number = index + 1;
        let has_calls = (0..message.calls.len()).all(|call| parts.contains(&Part::Call(index, call)));
        ensure!(has_calls, "it drops a tool call of message {number}");
        let (has_reasoning, has_text) = has_reasoning_and_text(message);
        if has_reasoning && !parts.contains(&Part::Reasoning(index)) {
            ensure!(
                is_open || messages[number..].iter().any(Message::is_answer),
                "it drops the reasoning of the final answer"
            );
            losses.push("rows lose an earlier answer's reasoning to the chat template");
        }
        if has_text && !parts.contains(&Part::Text(index)) {
            ensure!(!message.calls.is_empty(), "it drops the answer in message {number}");
            losses.push("rows lose the text beside a tool call to the chat template");
        }
    }
    let keeps = |part, is_counted: &dyn Fn(&Message) -> bool| {
        let kept = rendering.parts.iter().filter(|found| found.0 == part).count();
        kept >= messages.iter().filter(|message| is_counted(message)).count()
    };
    ensure!(keeps(Part::Question, &|message| message.speaker == Speaker::User), "it drops a user's message");
    ensure!(keeps(Part::Result, &|message| message.speaker == Speaker::Tool), "it drops a tool's result");
    if !keeps(Part::Instruction, &|message| message.speaker.instructs() && !message.is_empty()) {
        losses.push("rows lose a system message to the chat template");
    }
    losses.sort_unstable();
    losses.dedup();
    Ok(losses)
}
