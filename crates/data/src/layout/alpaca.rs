//! An instruction, with an optional input and earlier exchanges.

use anyhow::Result;
use rlhf_source::{Field, Record, Role, Value};
use rlhf_text::{Message, Speaker};

pub const INSTRUCTION: Role = Role::new("instruction", &[]);
/// Without an instruction, it is the prompt.
pub const INPUT: Role = Role::new("input", &[]);
pub const HISTORY: Role = Role::new("history", &[]);

pub fn prompt(record: &Record, instruction: Field) -> Result<Vec<Message>> {
    let given = |role| anyhow::Ok(record.find(role)?.filter(|field| !field.value.is_blank()));
    let exchange = |pair: &Value| match pair {
        Value::List(texts) if texts.len() == 2 => Some([
            Message::new(Speaker::User, texts[0].as_text()?),
            Message::new(Speaker::Assistant, texts[1].as_text()?),
        ]),
        _ => None,
    };
    let history =
        given(&HISTORY)?.map(|field| field.list("a question and its answer", exchange)).transpose()?;
    let mut messages = history.unwrap_or_default().into_flattened();
    let mut texts = vec![instruction.text()?];
    texts.retain(|text| !text.is_empty());
    texts.extend(given(&INPUT)?.map(Field::text).transpose()?);
    messages.push(Message::new(Speaker::User, texts.join("\n\n")));
    Ok(messages)
}
