//! What a judge is asked: `--reward-template` with an exchange filled in.

use anyhow::{Result, bail, ensure};
use regex::Regex;
use rlhf_format::{UsageError, unescaped};

use crate::reward::Exchange;

/// Cut into pieces once, so that what is filled in is never read as a template.
pub struct Question(Vec<Piece>);

#[derive(PartialEq)]
enum Piece {
    Literal(String),
    Prompt,
    Response,
    Text,
    Target,
}

impl Question {
    pub fn parse(typed: &str) -> Result<Self> {
        let (template, mut pieces, mut done) = (unescaped(typed), Vec::new(), 0);
        for found in Regex::new(r"\{\{\w+\}\}|\{[[:alpha:]]\w*\}")?.find_iter(&template) {
            pieces.push(Piece::Literal(template[done..found.start()].into()));
            pieces.push(match &template[found.start() + 1..found.end() - 1] {
                "prompt" => Piece::Prompt,
                "response" => Piece::Response,
                "text" => Piece::Text,
                "target" => Piece::Target,
                braced if braced.starts_with('{') => Piece::Literal(braced.into()),
                other => bail!(UsageError(format!(
                    "--reward-template has {{{other}}}; use {{prompt}}, {{response}}, {{text}} or {{target}}, \
                     or double the braces to keep them"
                ))),
            });
            done = found.end();
        }
        pieces.push(Piece::Literal(template[done..].into()));
        ensure!(
            pieces.contains(&Piece::Response) || pieces.contains(&Piece::Text),
            UsageError(
                "--reward-template needs {response} or {text}, or the judge never sees the response".into()
            )
        );
        Ok(Self(pieces))
    }

    pub fn has_target(&self) -> bool {
        self.0.contains(&Piece::Target)
    }

    /// With nothing filled in.
    pub fn blank(&self) -> String {
        self.0.iter().map(|piece| if let Piece::Literal(text) = piece { text } else { "" }).collect()
    }

    /// The prompt and then the response lose their first `cut` characters, but never the last one.
    pub fn about(&self, exchange: &Exchange, cut: usize) -> Result<String> {
        fn after(text: &str, cut: usize, kept: usize) -> &str {
            let cut = cut.min(text.chars().count().saturating_sub(kept));
            text.char_indices().nth(cut).map_or("", |(start, _)| &text[start..])
        }
        let filled = self.0.iter().map(|piece| {
            Ok(match piece {
                Piece::Literal(text) => text,
                Piece::Prompt => after(&exchange.prompt, cut, 0),
                Piece::Response => {
                    after(&exchange.response, cut.saturating_sub(exchange.prompt.chars().count()), 1)
                }
                Piece::Text => after(&exchange.text, cut, 1),
                Piece::Target => exchange.target()?,
            })
        });
        filled.collect()
    }

    /// What `encode` makes of the question, cut until that has at most `room` ids; and whether it was cut.
    pub fn fitted(
        &self,
        exchange: &Exchange,
        room: usize,
        encode: impl Fn(String) -> Result<Vec<u32>>,
    ) -> Result<(Vec<u32>, bool)> {
        let ids = |cut| encode(self.about(exchange, cut)?);
        let whole = ids(0)?;
        if whole.len() <= room {
            return Ok((whole, false));
        }
        // Characters are cut, not ids, because a template's text and what it holds can share a token.
        let (mut too_little, mut enough) =
            (0, exchange.text.len().max(exchange.prompt.len() + exchange.response.len()));
        let mut fitting = ids(enough)?;
        ensure!(
            fitting.len() <= room,
            "the judge's context has no room for a response beside --reward-template"
        );
        while too_little + 1 < enough {
            let middle = too_little.midpoint(enough);
            match ids(middle)? {
                ids if ids.len() <= room => (enough, fitting) = (middle, ids),
                _ => too_little = middle,
            }
        }
        Ok((fitting, true))
    }
}
