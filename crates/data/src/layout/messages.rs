//! Messages and tools, as OpenAI and ShareGPT write them.

use anyhow::{Context, Result, anyhow, bail, ensure};
use rlhf_source::{Field, Value};
use rlhf_text::{Call, Message, Speaker};
use serde_json::{Value as Json, json};

/// Whether a value is a message or a list of them, to judge by its first.
pub fn are(value: &Value) -> bool {
    match value.get("messages").unwrap_or(value) {
        Value::List(items) => items
            .first()
            .is_none_or(|first| are(first) || first.as_str().is_some_and(|text| text.starts_with('{'))),
        one => member(one, &["role", "from"]).is_some(),
    }
}

/// Whether text spells a list of messages, or a CSV cell a single one, in JSON or in Python's notation.
pub fn are_spelled_by(value: &Value) -> bool {
    let text = value.as_str().unwrap_or_default().trim_start();
    let first = text.strip_prefix('[').or(matches!(value, Value::Cell(_)).then_some(text));
    if !first.is_some_and(|first| first.trim_start().starts_with('{')) {
        return false;
    }
    let names = |key: &str| {
        let said = |quote| {
            text.split(&format!("{quote}{key}{quote}:")).nth(1)?.split(quote).nth(1).and_then(speaker)
        };
        said('"').or_else(|| said('\'')).is_some()
    };
    names("role") || names("from")
}

fn speaker(role: &str) -> Option<Speaker> {
    Some(match role.trim().to_lowercase().as_str() {
        "system" => Speaker::System,
        "developer" => Speaker::Developer,
        "user" | "human" => Speaker::User,
        "assistant" | "gpt" | "chatgpt" | "model" | "bot" | "function_call" => Speaker::Assistant,
        "tool" | "observation" | "function" | "function_response" | "ipython" => Speaker::Tool,
        _ => return None,
    })
}

/// With the name of their layout. A single message counts as a list of one.
pub fn list(field: Field) -> Result<(&'static str, Vec<Message>)> {
    let whole = field.structure()?;
    let items = match whole.get("messages").unwrap_or(&whole) {
        Value::List(items) => items.as_slice(),
        one @ Value::Object(_) => std::slice::from_ref(one),
        _ => return Err(field.mismatch("a list of messages")),
    };
    let read = |(index, value)| {
        let item = Field { column: field.column, value };
        item.structure()
            .and_then(|item| message(&item))
            .with_context(|| format!("message {} of `{}`", index + 1, field.column))
    };
    let name = if items.first().is_some_and(|first| first.get("from").is_some()) {
        "ShareGPT"
    } else {
        "OpenAI messages"
    };
    Ok((name, items.iter().enumerate().map(read).collect::<Result<_>>()?))
}

/// The first of `keys` that an object has.
fn member<'a>(object: &'a Value, keys: &[&'static str]) -> Option<Field<'a>> {
    keys.iter().find_map(|&column| Some(Field { column, value: object.get(column)? }))
}

fn optional_text(object: &Value, keys: &[&'static str]) -> Result<Option<String>> {
    member(object, keys)
        .filter(|field| !field.value.is_blank())
        .map(|field| Ok(field.text()?.into()))
        .transpose()
}

fn message(item: &Value) -> Result<Message> {
    let role = member(item, &["role", "from"])
        .with_context(|| format!("it is {} with no `role` or `from`", item.describe()))?;
    let role = role.text()?.trim().to_lowercase();
    let speaker = speaker(&role).with_context(|| {
        format!("its role is `{role}`, and must be system, developer, user, assistant or tool")
    })?;
    let mut message = Message {
        speaker,
        reasoning: optional_text(item, &["reasoning_content", "reasoning", "thinking"])?,
        call_id: optional_text(item, &["tool_call_id"])?,
        name: optional_text(item, &["name"])?,
        calls: member(item, &["tool_calls", "function_call"]).map(calls).transpose()?.unwrap_or_default(),
        ..Message::default()
    };
    if let Some(weight) = member(item, &["weight", "loss_weight", "loss", "train", "training"]) {
        message.is_muted = !weight.value.as_verdict().ok_or_else(|| weight.mismatch("0 or 1"))?;
    }
    let is_part =
        |part: &Value| part.get("type").is_some() || part.as_str().is_some() && speaker != Speaker::Tool;
    match member(item, &["content", "value"]) {
        None => ensure!(!message.calls.is_empty(), "its content is null or missing"),
        Some(content) if role == "function_call" => message.calls = calls(content)?,
        Some(Field { value: Value::List(parts), .. }) if parts.iter().all(is_part) => {
            parts.iter().try_for_each(|part| add_part(&mut message, part))?;
        }
        Some(result @ Field { value: Value::List(_) | Value::Object(_), .. }) if speaker == Speaker::Tool => {
            message.content = result.to_json()?.to_string();
        }
        Some(content) => message.content = content.text()?.into(),
    }
    ensure!(message.is_answer() || message.calls.is_empty(), "it calls a tool, which only the assistant can");
    Ok(message)
}

fn add_part(message: &mut Message, part: &Value) -> Result<()> {
    let body = || member(part, &["text", "value", "thinking"]).context("a part of its content has no text");
    match part.get("type").and_then(Value::as_str) {
        None => message.content.push_str(part.as_str().context("a part of its content has no type")?),
        Some("text" | "input_text" | "output_text") => message.content.push_str(&body()?.text()?),
        Some("reasoning" | "thinking") => {
            message.reasoning.get_or_insert_default().push_str(&body()?.text()?)
        }
        Some("tool_call") => message.calls.extend(calls(body()?)?),
        Some(other) => bail!("its content has a part of type `{other}`, and only text can be tokenized"),
    }
    Ok(())
}

fn calls(field: Field) -> Result<Vec<Call>> {
    let call = |value: &Value| {
        let function = value.get("function").unwrap_or(value);
        let name = optional_text(function, &["name"])?
            .ok_or_else(|| field.mismatch("a call with a function's `name`"))?;
        let arguments =
            member(function, &["arguments", "parameters"]).filter(|given| !given.value.is_blank());
        Ok(Call {
            id: optional_text(value, &["id"])?,
            name,
            arguments: arguments.map_or(Ok(json!({})), Field::to_json)?,
        })
    };
    match &*field.structure()? {
        Value::List(items) => items.iter().map(call).collect(),
        one => Ok(vec![call(one)?]),
    }
}

/// In the form that templates take. `None` if there are none.
pub fn tools(field: Field) -> Result<Option<Json>> {
    if field.value.is_blank() {
        return Ok(None);
    }
    let tool = |value: &Value| {
        let described = Field { column: field.column, value }.structure()?.to_json();
        match (described.get("function"), described.get("name")) {
            (Some(_), _) => Ok(described),
            (None, Some(_)) => Ok(json!({ "type": "function", "function": described })),
            (None, None) => Err(anyhow!("a tool in `{}` has no `function` or `name`", field.column)),
        }
    };
    let tools: Vec<Json> = match &*field.structure()? {
        Value::List(items) => items.iter().map(tool).collect::<Result<_>>()?,
        one => vec![tool(one)?],
    };
    Ok((!tools.is_empty()).then(|| tools.into()))
}
