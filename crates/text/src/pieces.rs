//! The bytes that each token stands for, and so where tokens lie in a text. The library gives no offsets.

use std::collections::HashMap;
use std::ops::Range;

use anyhow::Result;

use crate::Tokenizer;

impl Tokenizer {
    /// A token's bytes, which may be part of a character. Empty for an id that the vocabulary lacks.
    pub fn piece(&self, id: u32) -> &[u8] {
        self.pieces.get_or_init(|| self.all_pieces()).get(id as usize).map_or(&[], |piece| piece)
    }

    /// Whether a token is one that was added to the vocabulary, as the special ones are.
    pub fn is_added(&self, id: u32) -> bool {
        self.inner.get_added_vocabulary().get_added_tokens_decoder().any(|(added, _)| added == id)
    }

    /// The tokens that hold any byte of each span. `ids` encodes `text`, and the spans are in order.
    /// Spans after the first `most` tokens may be left out.
    pub fn tokens_of(
        &self,
        text: &str,
        ids: &[u32],
        spans: &[Range<usize>],
        most: usize,
    ) -> Result<Vec<Range<usize>>> {
        if let Some(ends) = self.token_ends(text.as_bytes(), ids) {
            let holding = |byte: usize| ends.partition_point(|&end| end <= byte);
            let tokens = |span: &Range<usize>| match holding(span.start) {
                first if span.is_empty() => first..first,
                first => first..(holding(span.end - 1) + 1).min(ids.len()),
            };
            return Ok(spans.iter().map(tokens).collect());
        }
        // The tokenizer changed the text, so each boundary takes encoding what comes before it.
        let before = |byte: usize| {
            let own = self.encode(&text[..byte])?;
            let shared = own.iter().zip(ids).take_while(|(a, b)| a == b).count();
            anyhow::Ok((shared, shared < own.len()))
        };
        let tokens = |span: &Range<usize>| {
            let (end, is_merged) = before(span.end)?;
            anyhow::Ok(before(span.start)?.0..(end + usize::from(is_merged)).min(ids.len()))
        };
        let mut found: Vec<Range<usize>> = Vec::new();
        for span in spans {
            if found.last().is_none_or(|last| last.end < most) {
                found.push(tokens(span)?);
            }
        }
        Ok(found)
    }

    /// `None` unless the tokens spell the text, spaces aside.
    fn token_ends(&self, text: &[u8], ids: &[u32]) -> Option<Vec<usize>> {
        let (mut rest, mut ends) = (text, Vec::with_capacity(ids.len()));
        for &id in ids {
            let piece = self.piece(id);
            // A tokenizer may add a space before a word, and swallow those beside a special token.
            rest = rest
                .strip_prefix(piece)
                .or_else(|| rest.trim_ascii_start().strip_prefix(piece.trim_ascii_start()))?;
            ends.push(text.len() - rest.len());
        }
        rest.trim_ascii().is_empty().then_some(ends)
    }

    fn all_pieces(&self) -> Vec<Box<[u8]>> {
        let outline = &self.definition.outline;
        let is_byte_level = outline["pre_tokenizer"].to_string().contains("ByteLevel");
        // Byte-level vocabularies write the bytes that do not print as the characters from U+0100 on.
        let unprinted: Vec<u8> =
            (0..=255).filter(|byte| !matches!(byte, b'!'..=b'~' | 0xa1..=0xac | 0xae..)).collect();
        let byte = |c: char| u8::try_from(c).ok().or_else(|| unprinted.get(c as usize - 0x100).copied());
        let spell = |token: &str| -> Option<Box<[u8]>> {
            if is_byte_level {
                return token.chars().map(byte).collect();
            }
            if outline["model"]["type"] == "WordPiece" {
                return Some(
                    token
                        .strip_prefix("##")
                        .map_or_else(|| format!(" {token}"), Into::into)
                        .into_bytes()
                        .into(),
                );
            }
            let hex = token
                .strip_prefix("<0x")
                .and_then(|rest| u8::from_str_radix(rest.strip_suffix('>')?, 16).ok());
            Some(hex.map_or_else(|| token.replace('\u{2581}', " ").into_bytes().into(), |byte| [byte].into()))
        };
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder();
        let added: HashMap<u32, _> = added.map(|(id, token)| (id, token.content.clone())).collect();
        let mut pieces = Vec::new();
        for (token, id) in self.inner.get_vocab(true) {
            pieces.resize(pieces.len().max(id as usize + 1), Box::default());
            pieces[id as usize] = match added.get(&id) {
                Some(content) => content.as_bytes().into(),
                None => spell(&token).unwrap_or_else(|| token.as_bytes().into()),
            };
        }
        pieces
    }
}
