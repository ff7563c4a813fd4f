//! Which of a row's columns hold its prompt.

use anyhow::{Result, bail};
use rlhf_source::{Field, Record, Role};

use super::{MESSAGES, PROMPT, TURNS, Turns, alpaca, messages, transcript, turns};

/// The prompt in other columns, unless `answers` are whole conversations that repeat it or go on from it.
pub fn prompt_beside(record: &Record, answers: &mut [Turns]) -> Result<Option<(&'static str, Turns)>> {
    if !answers.iter().all(transcript::is_whole) {
        return stated_prompt(record);
    }
    let Ok(Some((name, prompt))) = stated_prompt(record) else { return Ok(None) };
    let opening = prompt.texts().first().map_or("", |text| text.trim());
    if answers[0].texts().iter().any(|text| text.contains(opening)) {
        return Ok(None);
    }
    for answer in answers {
        match (&prompt, answer) {
            (_, Turns::Text(_)) => return Ok(Some((name, prompt))),
            (Turns::Messages(earlier), Turns::Messages(all)) => _ = all.splice(..0, earlier.iter().cloned()),
            (Turns::Text(_), _) => bail!(
                "its answer is a whole conversation that lacks its prompt; leave the prompt out with --column prompt="
            ),
        }
    }
    Ok(None)
}

/// The prompt, where it has columns of its own, with the name of its layout.
pub fn stated_prompt(record: &Record) -> Result<Option<(&'static str, Turns)>> {
    if let Some(text) = record.templated_prompt()? {
        return Ok(Some(("a prompt template", Turns::Text(text))));
    }
    let rivals = [&PROMPT, &MESSAGES, &alpaca::INSTRUCTION];
    let is_any_named = rivals.iter().any(|role| record.named(role).is_some());
    let find = |role| if is_any_named && record.named(role).is_none() { Ok(None) } else { record.find(role) };
    let both = |first: Field, second: Field, role: &Role| {
        let (first, second, role) = (first.column, second.column, role.name);
        bail!(
            "`{first}` or `{second}` could be the prompt; say which with --column prompt=NAME or --column {role}=NAME"
        )
    };
    match (find(&PROMPT)?, find(&MESSAGES)?, find(&alpaca::INSTRUCTION)?) {
        (Some(prompt), None, None) => turns(prompt).map(Some),
        (None, None, Some(instruction)) => {
            Ok(Some(("Alpaca", Turns::Messages(alpaca::prompt(record, instruction)?))))
        }
        (Some(other), _, Some(instruction)) | (_, Some(other), Some(instruction)) => {
            both(other, instruction, &alpaca::INSTRUCTION)
        }
        (prompt, Some(field), None) => {
            let (name, all) = messages::list(field)?;
            let mut questions = all.iter().filter(|message| message.speaker == rlhf_text::Speaker::User);
            match prompt {
                // Many datasets repeat a conversation's one question as its prompt.
                Some(prompt)
                    if !questions.all(|question| prompt.value.as_str() == Some(&question.content)) =>
                {
                    both(prompt, field, &MESSAGES)
                }
                _ => Ok(Some((name, Turns::Messages(all)))),
            }
        }
        (None, None, None) => {
            match (record.find_even_null(&alpaca::INSTRUCTION)?, record.find(&alpaca::INPUT)?) {
                (Some(missing), Some(_)) => {
                    Ok(Some(("Alpaca", Turns::Messages(alpaca::prompt(record, missing)?))))
                }
                (None, Some(input)) if !is_any_named => turns(input).map(Some),
                (instruction, _) => {
                    let empty = record
                        .find_even_null(&PROMPT)?
                        .or(instruction)
                        .filter(|cell| cell.value.as_str() == Some(""));
                    empty.map(turns).transpose()
                }
            }
        }
    }
}

pub fn no_prompt(record: &Record) -> anyhow::Error {
    let roles = [&PROMPT, &MESSAGES, &alpaca::INSTRUCTION];
    match roles.into_iter().find_map(|role| record.find_even_null(role).ok().flatten()) {
        Some(null) => null.mismatch(TURNS),
        None => record.missing(PROMPT.name, &PROMPT),
    }
}
