//! An example's text as token ids, through a chat template or as it stands.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::PathBuf;
use std::{fmt, fs};

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, ValueEnum};
use jiff::civil::Date;
use rlhf_format::note;
use rlhf_text::{Chat, ChatTemplate, Message, Rendered, Speaker};
use serde::Serialize;
use serde_json::{Map, Value as Json};

use crate::layout::{Example, Turns, transcript};
use crate::recipe::Setup;
use crate::shaped::Shaped;

const NO_TEMPLATE: &str =
    "rows are written as `User:` and `Assistant:` paragraphs, because the model has no chat template";

#[derive(Args, Serialize)]
pub struct ChatOptions {
    /// A Jinja chat template to use in place of the model's
    #[arg(long, value_name = "FILE")]
    #[serde(skip)]
    pub chat_template: Option<PathBuf>,
    /// Tokenize plain text as it stands
    #[arg(long, conflicts_with_all = ["chat_template", "chat_template_kwargs", "system", "date"])]
    no_chat_template: bool,
    /// Variables for the chat template, such as {"enable_thinking": false}
    #[arg(long, value_name = "JSON", value_parser = |text: &str| serde_json::from_str::<Map<String, Json>>(text))]
    chat_template_kwargs: Option<Map<String, Json>>,
    /// A system message for the rows that have none
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    /// What the chat template sees as today [default: 2025-01-01]
    #[arg(long, value_name = "YYYY-MM-DD", value_parser = |text: &str| text.parse::<Date>().map(|day| day.to_string()))]
    date: Option<String>,
    /// What becomes of a row over --max-length: a cut answer loses its end, and a cut prompt its start
    #[arg(long, value_name = "RULE", default_value = "drop")]
    pub over_long: OverLong,
}

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum OverLong {
    Drop,
    Cut,
}

/// Marks a row's error as the template's doing, and not the row's.
#[derive(Debug)]
pub struct Inexpressible;

impl fmt::Display for Inexpressible {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("the chat template cannot express it (choose another with --chat-template FILE)")
    }
}

pub struct Encoder {
    /// `None` with `--no-chat-template`.
    chat: Option<Chat>,
    /// The template is our own, for conversations only.
    is_stand_in: bool,
    system: Option<String>,
    eos: u32,
    pub cuts: bool,
}

/// A prompt and at most one answer.
#[derive(Default)]
pub struct Encoded {
    pub ids: Vec<u32>,
    /// Where the answer starts.
    pub prompt_length: usize,
    pub learned: Vec<Range<usize>>,
    /// The learned characters that the tokenizer lacks.
    pub unknown: BTreeSet<char>,
    pub notes: Vec<&'static str>,
}

impl Encoder {
    pub fn new(options: &ChatOptions, setup: &Setup) -> Result<Self> {
        let tokenizer = &setup.tokenizer;
        let template = match &options.chat_template {
            _ if options.no_chat_template => None,
            Some(path) => {
                let load = || ChatTemplate::new(&fs::read_to_string(path)?, tokenizer);
                Some(load().with_context(|| format!("cannot read the chat template {}", path.display()))?)
            }
            None => ChatTemplate::load(&setup.repo, tokenizer)?,
        };
        let is_stand_in = template.is_none();
        let chat = (!options.no_chat_template).then(|| {
            let template = template
                .map_or_else(|| ChatTemplate::plain(tokenizer), Ok)?
                .configured(&serde_json::to_value(options)?)?;
            Chat::new(template, tokenizer).context("choose another with --chat-template FILE")
        });
        let (chat, system) = (chat.transpose()?, options.system.clone());
        Ok(Self { chat, is_stand_in, system, eos: setup.eos()?, cuts: options.over_long == OverLong::Cut })
    }

    /// The template that made rows with these notes, and the token that ends an answer in it.
    pub fn template_and_end(
        &self,
        was_noted: impl Fn(&str) -> bool,
        setup: &Setup,
    ) -> Result<(Option<String>, u32)> {
        let Some(chat) = self.chat.as_ref().filter(|_| !self.is_stand_in || was_noted(NO_TEMPLATE)) else {
            return Ok((None, self.eos));
        };
        let marker = chat.end_marker();
        let ids = setup.tokenizer.encode_continuation(marker)?;
        let end = ids.last().copied().filter(|&last| setup.tokenizer.is_added(last));
        if end.is_none() && !marker.is_empty() {
            note(&format!(
                "the chat template ends an answer with {marker}, which is no special token of this model, so generation will not stop there"
            ));
        }
        Ok((Some(chat.template().source().into()), end.unwrap_or(self.eos)))
    }

    pub fn shape(&self, example: Example) -> Result<Shaped> {
        let Example { layout, prompt, answers, tools, system } = example;
        let system = system.or_else(|| self.system.clone());
        let is_text = |turns: &Turns| matches!(turns, Turns::Text(_));
        let is_plain = system.is_none() && tools.is_none() && is_text(&prompt) && answers.iter().all(is_text);
        let Some(chat) = self.chat.as_ref().filter(|_| !(is_plain && self.is_stand_in)) else {
            let text = |turns, speaker| match turns {
                Turns::Text(text) => Some(text),
                Turns::Messages(all) => <[_; 1]>::try_from(all).ok().and_then(|[only]| {
                    (only == Message::new(speaker, &only.content)).then_some(only.content)
                }),
            };
            let answers: Option<_> =
                answers.into_iter().map(|answer| text(answer, Speaker::Assistant)).collect();
            return match (text(prompt, Speaker::User), answers, system, tools) {
                (Some(prompt), Some(answers), None, None) => Ok(Shaped::Plain { prompt, answers }),
                _ => bail!("it is a conversation, which needs a chat template; leave out --no-chat-template"),
            };
        };
        ensure!(
            !layout.is_fragment(),
            "its two texts have no prompt or turns for the chat template; name the prompt with --column prompt=NAME, or add --no-chat-template"
        );
        let is_transcript = matches!(&prompt, Turns::Text(text) if transcript::is_transcript(text));
        let mut prompt = match prompt {
            Turns::Text(text) if is_transcript => {
                let mut messages = transcript::messages(&text);
                messages.pop_if(|last| last.is_answer() && last.is_empty());
                messages
            }
            Turns::Text(text) => {
                ensure!(
                    !chat.has_rendered(&text),
                    "its prompt has been through the chat template already; add --no-chat-template"
                );
                vec![Message::new(Speaker::User, text)]
            }
            Turns::Messages(messages) => messages,
        };
        if let Some(system) =
            system.filter(|_| !prompt.first().is_some_and(|first| first.speaker.instructs()))
        {
            prompt.insert(0, Message::new(Speaker::System, system));
        }
        chat.remove_markers(&mut prompt);
        let answer = |answer| {
            let mut messages = match answer {
                Turns::Text(text) if is_transcript => transcript::answer(&text),
                Turns::Text(text) => vec![Message::new(Speaker::Assistant, text)],
                Turns::Messages(messages) => messages,
            };
            ensure!(
                messages.first().is_some_and(Message::is_answer),
                "its answer does not begin with a message from the assistant"
            );
            chat.remove_markers(&mut messages);
            Ok(messages)
        };
        Ok(Shaped::Chat { prompt, answers: answers.into_iter().map(answer).collect::<Result<_>>()?, tools })
    }

    /// The prompt, up to where generation starts.
    pub fn prompt(&self, shaped: &Shaped, setup: &Setup) -> Result<Encoded> {
        let (ids, notes) = match shaped {
            Shaped::Plain { prompt, .. } => (setup.tokenizer.encode_prompt(prompt)?, Vec::new()),
            Shaped::Chat { prompt, tools, .. } => {
                let Rendered { text, losses, .. } =
                    self.render(|chat| chat.prompt(prompt, tools.as_ref()))?;
                (setup.tokenizer.encode(&text)?, losses)
            }
        };
        Ok(Encoded { prompt_length: ids.len(), ids, notes, ..Encoded::default() })
    }

    /// The prompt and one of the answers. A conversation with none apart has all of its own learned.
    pub fn answered(&self, shaped: &Shaped, which: usize, setup: &Setup) -> Result<Encoded> {
        let tokenizer = &setup.tokenizer;
        let (prompt, answer, tools) = match shaped {
            Shaped::Plain { prompt, answers } => {
                let answer = answers.get(which).map_or("", String::as_str);
                let ids = tokenizer.encode_answer(answer)?;
                return self.ended(tokenizer.encode_prompt(prompt)?, answer, ids, setup);
            }
            Shaped::Chat { prompt, answers, tools } => (prompt, answers.get(which), tools),
        };
        let joined = answer.map(|answer| [&prompt[..], answer].concat());
        let messages = joined.as_ref().unwrap_or(prompt);
        let Rendered { text, turns, losses } = self.render(|chat| chat.whole(messages, tools.as_ref()))?;
        let turns: Vec<_> =
            turns.into_iter().filter(|(index, _)| answer.is_none() || *index >= prompt.len()).collect();
        let spans: Vec<_> = turns.iter().map(|(_, span)| span.clone()).collect();
        let ids = tokenizer.encode(&text)?;
        let tokens = tokenizer.tokens_of(&text, &ids, &spans, setup.max_length)?;
        let prompt_length = tokens.first().map_or(ids.len(), |first| first.start);
        let mut encoded = Encoded { prompt_length, notes: losses, ..Encoded::default() };
        for ((index, span), tokens) in turns.into_iter().zip(tokens) {
            encoded.unknown.extend(tokenizer.unknown_characters(&text[span], &ids[tokens.clone()])?);
            encoded.learned.extend((!messages[index].is_muted).then_some(tokens));
        }
        Ok(Encoded { ids, ..encoded })
    }

    /// A text that is learned whole.
    pub fn document(&self, text: &str, setup: &Setup) -> Result<Encoded> {
        let (opening, ids) = (setup.tokenizer.opening(), setup.tokenizer.encode(text)?);
        let own = ids.strip_prefix(&opening[..]).unwrap_or(&ids).to_vec();
        self.ended(opening, text, own, setup)
    }

    fn render(&self, render: impl Fn(&Chat) -> Result<Rendered>) -> Result<Rendered> {
        let mut rendered =
            render(self.chat.as_ref().context("there is no chat template")?).context(Inexpressible)?;
        rendered.losses.extend(self.is_stand_in.then_some(NO_TEMPLATE));
        Ok(rendered)
    }

    /// `ids`, then the learned `answer` with one end token.
    fn ended(&self, mut ids: Vec<u32>, text: &str, mut answer: Vec<u32>, setup: &Setup) -> Result<Encoded> {
        answer.pop_if(|id| *id == self.eos);
        let (prompt_length, unknown) = (ids.len(), setup.tokenizer.unknown_characters(text, &answer)?);
        ids.extend(answer.into_iter().chain([self.eos]));
        let learned = Vec::from_iter(Some(prompt_length..ids.len()));
        Ok(Encoded { ids, prompt_length, learned, unknown, notes: Vec::new() })
    }
}
