//! The form in which a template wants tool calls and reasoning, found by trying each.

use std::collections::VecDeque;

use minijinja::Value;
use minijinja::value::Serde;
use serde_json::{Value as Json, json};

use crate::{Call, ChatTemplate, Message, Speaker};

const REASONING_KEYS: [&str; 3] = ["reasoning_content", "thinking", "reasoning"];
const PROBE_ARGUMENTS: &str = r#"{"probed":"yes"}"#;

#[derive(Clone, Copy)]
pub struct Dialect {
    /// How arguments may be given.
    takes_objects: bool,
    takes_text: bool,
    /// Whether a message that only calls has no content, which is what `transformers` makes of a null, rather than
    /// empty text.
    omits_content: bool,
    /// Mistral's ids are nine characters.
    takes_any_id: bool,
    reasoning_key: &'static str,
}

/// A question and an answer that calls a function.
pub fn calling(arguments: Json, id: Option<&str>) -> [Message; 2] {
    let calls = vec![Call { id: id.map(Into::into), name: "probe".into(), arguments }];
    [Message::new(Speaker::User, "?"), Message { calls, ..Message::new(Speaker::Assistant, "") }]
}

impl Dialect {
    pub fn of(template: &ChatTemplate) -> Self {
        let base = Self {
            takes_objects: true,
            takes_text: true,
            omits_content: false,
            takes_any_id: true,
            reasoning_key: REASONING_KEYS[0],
        };
        let render =
            |dialect: Self, messages: &[Message]| template.fill(dialect.values(messages), None, false).ok();
        let [object, text] =
            [json!({ "probed": "yes" }), json!(PROBE_ARGUMENTS)].map(|form| calling(form, None));
        let with_content = |omits_content| {
            let dialect = Self { omits_content, ..base };
            // Printed as it is, an object comes out in Python's notation; and text put through `tojson` in quotes.
            let of_object =
                render(dialect, &object).filter(|out| out.contains("probed") && !out.contains("'probed'"));
            let of_text = render(dialect, &text).filter(|out| out.contains(PROBE_ARGUMENTS));
            let length = of_object.as_ref().or(of_text.as_ref())?.len();
            Some((
                length,
                Self { takes_objects: of_object.is_some(), takes_text: of_text.is_some(), ..dialect },
            ))
        };
        // The wrong kind of content may add an empty turn.
        let shortest = [false, true].into_iter().filter_map(with_content).min_by_key(|(length, _)| *length);
        let mut dialect = shortest.map_or(base, |(_, dialect)| dialect);
        dialect.takes_any_id = render(dialect, &calling(json!({}), Some("call_with_a_long_id"))).is_some();

        let answer = Message { reasoning: Some("probed".into()), ..Message::new(Speaker::Assistant, "!") };
        let reasoned = [Message::new(Speaker::User, "?"), answer];
        let keeps_reasoning =
            |candidate: &Self| render(*candidate, &reasoned).is_some_and(|out| out.contains("probed"));
        let mut candidates =
            REASONING_KEYS.into_iter().map(|reasoning_key| Self { reasoning_key, ..dialect });
        candidates.find(keeps_reasoning).unwrap_or(dialect)
    }

    /// The template's `messages`. Every call has an id, and each result that of the oldest unanswered call.
    pub fn values(&self, messages: &[Message]) -> Value {
        let mut unanswered = VecDeque::<(&Call, String)>::new();
        let mut call_count = 0;
        let mut values = Vec::with_capacity(messages.len());
        for message in messages {
            let has_content =
                !(self.omits_content && message.content.is_empty() && !message.calls.is_empty());
            let mut members = vec![("role", message.speaker.role().into())];
            members.extend(has_content.then(|| ("content", message.content.as_str().into())));
            members.extend(message.reasoning.as_deref().map(|text| (self.reasoning_key, text.into())));
            members.extend(message.name.as_deref().map(|name| ("name", name.into())));
            if message.speaker == Speaker::Tool {
                let named =
                    unanswered.iter().position(|(call, _)| call.id.is_some() && call.id == message.call_id);
                let id = unanswered.remove(named.unwrap_or(0)).map(|(_, id)| id).or(message.call_id.clone());
                members.extend(id.map(|id| ("tool_call_id", id.into())));
            } else if !message.calls.is_empty() {
                unanswered.clear();
                let calls = message.calls.iter().map(|call| {
                    call_count += 1;
                    let given = call.id.clone().filter(|id| self.takes_any_id || id.len() == 9);
                    let id = given.unwrap_or_else(|| format!("call{call_count:05}"));
                    unanswered.push_back((call, id.clone()));
                    let function =
                        [("name", call.name.as_str().into()), ("arguments", self.arguments(&call.arguments))];
                    object([("id", id.into()), ("type", "function".into()), ("function", object(function))])
                });
                members.push(("tool_calls", Vec::from_iter(calls).into()));
            }
            values.push(object(members));
        }
        values.into()
    }

    /// As given, if the template takes that.
    fn arguments(&self, given: &Json) -> Value {
        let as_given = || Value::from(Serde(given));
        match given {
            Json::String(text) if !self.takes_text => {
                serde_json::from_str::<Json>(text).map_or_else(|_| as_given(), |parsed| Serde(parsed).into())
            }
            Json::Object(_) if !self.takes_objects => {
                crate::python::dumps(&as_given()).map_or_else(|_| as_given(), Value::from)
            }
            _ => as_given(),
        }
    }
}

fn object(members: impl IntoIterator<Item = (&'static str, Value)>) -> Value {
    Value::from_pairs(members)
}
