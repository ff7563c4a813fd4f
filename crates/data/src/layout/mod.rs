//! The ways in which people lay out prompts and answers, recognised from each row's columns.

mod alpaca;
mod doubt;
mod messages;
mod prompts;
pub mod steps;
pub mod transcript;
mod votes;

use std::fmt;

use anyhow::{Result, bail, ensure};
use rlhf_source::{Field, Record, Role};
use rlhf_text::Message;
use serde_json::Value as Json;

use self::prompts::{no_prompt, prompt_beside, stated_prompt};
pub use self::votes::Votes;

const PROMPT: Role = Role::new("prompt", &["question", "query", "problem"]);
const MESSAGES: Role = Role::new("messages", &["conversations", "conversation"]);
const SYSTEM: Role = Role::new("system", &["system_prompt"]);
const TOOLS: Role = Role::new("tools", &["functions"]);
const TEXT: Role = Role::new("text", &[]);
const COMPLETION: Role = Role::new("completion", &["response", "output", "answer", "solution", "target"]);
const LABEL: Role = Role::new("label", &[]);
const CHOSEN: Role =
    Role::new("chosen", &["chosen_messages", "chosen_response", "response_chosen", "preferred_output"]);
const REJECTED: Role = Role::new(
    "rejected",
    &["rejected_messages", "rejected_response", "response_rejected", "non_preferred_output"],
);
pub const TARGET: Role = Role::new("target", &["answer", "ground_truth", "solution"]);

pub const NO_ANSWER: &str = "no answer, or an empty one";
const TURNS: &str = "text or messages";

/// The roles that make a prompt, and then these.
macro_rules! prompt_roles_and {
    ($($role:expr),*) => {
        &[PROMPT, MESSAGES, SYSTEM, TOOLS, alpaca::INSTRUCTION, alpaca::INPUT, alpaca::HISTORY, $($role),*]
    };
}
pub const PROMPT_ROLES: &[Role] = prompt_roles_and![TEXT, CHOSEN, TARGET];
pub const DEMONSTRATION_ROLES: &[Role] = prompt_roles_and![COMPLETION, CHOSEN, TEXT, LABEL];
pub const PAIR_ROLES: &[Role] = prompt_roles_and![
    CHOSEN,
    REJECTED,
    votes::FIRST,
    votes::SECOND,
    votes::VOTE,
    votes::FIRST_SCORE,
    votes::SECOND_SCORE
];

/// How the prompt is stored, and how the answers are if they stand apart from it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Layout(&'static str, Option<&'static str>);

impl Layout {
    /// Whether the prompt is only the start of a text, which no one said to a model.
    pub fn is_fragment(self) -> bool {
        self.0 == transcript::OF_FRAGMENTS
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.0)?;
        self.1.map_or(Ok(()), |answers| write!(f, " with {answers}"))
    }
}

pub enum Turns {
    Text(String),
    Messages(Vec<Message>),
}

impl Turns {
    fn texts(&self) -> Vec<&str> {
        match self {
            Self::Text(text) => vec![text],
            Self::Messages(all) => all.iter().map(|message| &*message.content).collect(),
        }
    }
}

pub struct Example {
    pub layout: Layout,
    pub system: Option<String>,
    pub tools: Option<Json>,
    pub prompt: Turns,
    /// None, one, or the chosen and the rejected.
    pub answers: Vec<Turns>,
}

/// A row as one of the commands reads it.
pub enum Reading {
    Example(Example),
    /// With the reason.
    Dropped(&'static str),
}

impl Example {
    /// For a recipe, which knows its own layout.
    pub fn asking(question: String) -> Self {
        let layout = Layout("plain text", None);
        Self { layout, system: None, tools: None, prompt: Turns::Text(question), answers: Vec::new() }
    }

    fn read(record: &Record, layout: Layout, prompt: Turns, answers: Vec<Turns>) -> Result<Reading> {
        let system = record.find(&SYSTEM)?.filter(|field| !field.value.is_blank());
        let system = system.map(|field| field.text().map(Into::into)).transpose()?;
        // OpenAI's preference files keep them beside the messages.
        let nested = record.peek("input").and_then(|input| input.get("tools"));
        let tools = record.find(&TOOLS)?.or(nested.map(|value| Field { column: "input.tools", value }));
        let tools = tools.map(messages::tools).transpose()?.flatten();
        Ok(Reading::Example(Self { layout, system, tools, prompt, answers }))
    }
}

/// Any answers that the row has are left out.
pub fn prompt(record: &Record) -> Result<Reading> {
    let (name, mut prompt) = if let Some(found) = stated_prompt(record)? {
        found
    } else if let Some(chosen) = record.find(&CHOSEN)? {
        let (name, prompt, _) = transcript::split_last(record, turns(chosen)?.1)?;
        (name, prompt)
    } else if let Some(text) = record.find(&TEXT)? {
        ("plain text", Turns::Text(text.text()?.into()))
    } else {
        return Err(no_prompt(record));
    };
    if let Turns::Messages(messages) = &mut prompt {
        while messages.pop_if(|message| message.is_answer()).is_some() {}
    }
    Example::read(record, Layout(name, None), prompt, Vec::new())
}

/// A text to be learned whole, in a row that has no prompt or answer.
pub fn document(record: &Record) -> Result<Option<(Layout, String)>> {
    let has = |role| !matches!(record.find(role), Ok(None));
    let is_more = || [&COMPLETION, &CHOSEN, &MESSAGES, &PROMPT, &alpaca::INSTRUCTION].into_iter().any(has);
    if record.named(&TEXT).is_none() && (is_more() || record.templated_prompt()?.is_some()) {
        return Ok(None);
    }
    record
        .find(&TEXT)?
        .map(|text| Ok((Layout("plain text, all of it learned", None), text.text()?.into())))
        .transpose()
}

pub fn demonstration(record: &Record) -> Result<Reading> {
    let (completion, chosen) = (record.find(&COMPLETION)?, record.find(&CHOSEN)?);
    let is_named = |role| record.named(role).is_some();
    if let Some(label) = record.find_even_null(&LABEL)? {
        let expected = "true or false (or say that it is no such label with --column label=)";
        if !label.value.is_blank() && !label.value.as_verdict().ok_or_else(|| label.mismatch(expected))? {
            return Ok(Reading::Dropped("labelled false"));
        }
    }
    let answer = match (completion, chosen) {
        (Some(first), Some(second)) if !is_named(&COMPLETION) && !is_named(&CHOSEN) => {
            bail!(
                "`{}` or `{}` could be the completion; name one with --column completion=NAME",
                first.column,
                second.column
            )
        }
        (Some(completion), _) if !is_named(&CHOSEN) => Some(("a completion", completion)),
        (_, chosen) => chosen.map(|chosen| ("the chosen answer", chosen)),
    };
    if let Some(field) = record.find(&MESSAGES)?.filter(|_| !is_named(&PROMPT)) {
        let (name, all) = messages::list(field)?;
        match answer {
            Some((_, other)) if all.last().is_some_and(Message::is_answer) && !is_named(&MESSAGES) => {
                ensure!(
                    is_named(&COMPLETION) || is_named(&CHOSEN),
                    "`{}` ends in an answer and `{}` is one too; name the one to learn with --column messages=NAME or --column completion=NAME",
                    field.column,
                    other.column
                )
            }
            Some(_) if !all.last().is_some_and(Message::is_answer) => {}
            _ if record.templated_prompt()?.is_some() => {
                bail!("`{}` is a whole conversation, which has no place for --prompt-template", field.column)
            }
            _ => return Example::read(record, Layout(name, None), Turns::Messages(all), Vec::new()),
        }
    }
    let Some((kind, answer)) = answer else {
        let has_only_messages =
            record.find_even_null(&COMPLETION)?.is_none() && record.find_even_null(&MESSAGES)?.is_some();
        let missing = record.require(if has_only_messages { &MESSAGES } else { &COMPLETION })?;
        return if missing.value.is_null() {
            Err(missing.mismatch(TURNS))
        } else {
            Ok(Reading::Dropped(NO_ANSWER))
        };
    };
    let mut answers = [turns(answer)?.1];
    let stated = prompt_beside(record, &mut answers)?;
    let [whole] = answers;
    let (name, prompt, answer) = match stated {
        Some((name, prompt)) => (name, prompt, whole),
        None => transcript::split_last(record, whole)?,
    };
    Example::read(record, Layout(name, Some(kind)), prompt, vec![answer])
}

pub fn pair(record: &Record, votes: &Votes) -> Result<Reading> {
    let is_voted = record.named(&votes::FIRST).is_some() || record.find(&CHOSEN)?.is_none();
    let (kind, [chosen, rejected]) = match if is_voted { votes.rank(record)? } else { None } {
        Some((_, None)) => return Ok(Reading::Dropped("a tie")),
        Some((kind, Some(ranked))) => (kind, ranked),
        None => ("chosen and rejected", [record.require(&CHOSEN)?, record.require(&REJECTED)?]),
    };
    let mut answers = [turns(chosen)?.1, turns(rejected)?.1];
    let stated = prompt_beside(record, &mut answers)?;
    let (name, prompt, answers) = match stated {
        Some((name, prompt)) => (name, prompt, answers),
        None => match transcript::split_shared(record, answers)? {
            Some(parts) => parts,
            None => return Ok(Reading::Dropped("the two transcripts differ before an answer")),
        },
    };
    Example::read(record, Layout(name, Some(kind)), prompt, answers.into())
}

/// Text, a message or a list of them.
fn turns(field: Field) -> Result<(&'static str, Turns)> {
    match field.value.as_text() {
        Some(text) if !messages::are_spelled_by(field.value) => {
            Ok(("a plain prompt", Turns::Text(text.into())))
        }
        None if !messages::are(field.value) => Err(field.mismatch(TURNS)),
        _ => messages::list(field).map(|(name, all)| (name, Turns::Messages(all))),
    }
}
