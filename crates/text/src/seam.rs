//! A text's first tokens, from only as much of its start as they need.
//!
//! A *seam* is the position of a space that has an ASCII letter on each side. The tokens of the text
//! before a seam begin the tokens of the whole text provided that every stage of the tokenizer
//! treats the two sides apart. [`is_safe`] checks that stage by stage, and says no to any stage that
//! it does not know; such a tokenizer is given whole texts.

use anyhow::Result;
use serde_json::Value;
use tokenizers::pipeline::normalize_all;

use crate::Tokenizer;
use crate::older::QWEN_WORDS;

/// The word patterns of Llama 3 and Qwen2. A run of letters ends before a space in both, and no
/// match before it looks further.
const WORD_PATTERNS: [&str; 2] = [
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    QWEN_WORDS,
];

impl Tokenizer {
    /// The first `count` ids of [`Self::encode_with_special_tokens`], tokenizing only the start of
    /// `text` where that cannot change them.
    pub fn first_tokens(&self, text: &str, count: usize) -> Result<Vec<u32>> {
        let closing = self.inner.get_post_processor().single().suffix.len();
        self.first_of(text, count, closing, Self::encode_with_special_tokens)
    }

    /// Likewise, of [`Self::encode`].
    pub fn first_plain_tokens(&self, text: &str, count: usize) -> Result<Vec<u32>> {
        self.first_of(text, count, 0, Self::encode)
    }

    /// `encode` puts `closing` ids after any text.
    fn first_of(
        &self,
        text: &str,
        count: usize,
        closing: usize,
        encode: impl Fn(&Self, &str) -> Result<Vec<u32>>,
    ) -> Result<Vec<u32>> {
        let can_cut = *self.cuts_at_seams.get_or_init(|| is_safe(&self.definition.outline, &self.inner));
        let mut from = count.saturating_mul(5);
        loop {
            let end = can_cut.then(|| next_seam(text, from)).flatten().unwrap_or(text.len());
            let mut ids = encode(self, &text[..end])?;
            if end == text.len() || ids.len() - closing >= count {
                ids.truncate(count);
                return Ok(ids);
            }
            from = end * 2;
        }
    }
}

/// The first seam at or after byte `from`.
fn next_seam(text: &str, from: usize) -> Option<usize> {
    let before = from.max(1) - 1;
    let is_seam = |[a, b, c]: &[u8; 3]| *b == b' ' && a.is_ascii_alphabetic() && c.is_ascii_alphabetic();
    Some(before + 1 + text.as_bytes().get(before..)?.array_windows().position(is_seam)?)
}

/// `outline` is the tokenizer's `tokenizer.json`, in which the vocabulary need not be.
fn is_safe(outline: &Value, tokenizer: &tokenizers::Tokenizer) -> bool {
    let normalized = |text: &str| normalize_all(tokenizer.get_normalizers(), text).map(String::from);
    // A table-driven normalizer could map anything to anything, so see what it does to each letter.
    let keeps_seams = ('a'..='z').chain('A'..='Z').all(|letter| {
        let text = format!("{letter} {letter}");
        normalized(&text).is_ok_and(|result| result.eq_ignore_ascii_case(&text))
    });
    let added_token_crosses =
        tokenizer.get_added_vocabulary().get_added_tokens_decoder().any(|(_, token)| {
            has_letter_before(&token.content, ' ')
                || normalized(&token.content).map_or(true, |text| has_letter_before(&text, ' '))
        });
    let splitters = stages(&outline["pre_tokenizer"], "pretokenizers");
    let Some(splits) = splitters.iter().map(|stage| splits_at_seams(stage)).collect::<Option<Vec<bool>>>()
    else {
        return false;
    };
    stages(&outline["normalizer"], "normalizers").into_iter().all(is_local_normalizer)
        && keeps_seams
        && !added_token_crosses
        && (splits.contains(&true) || no_merge_crosses(&splitters, &outline["model"], tokenizer))
}

fn stages<'a>(stage: &'a Value, members: &str) -> Vec<&'a Value> {
    match stage[members].as_array() {
        Some(sequence) => sequence.iter().flat_map(|member| stages(member, members)).collect(),
        None if stage.is_null() => Vec::new(),
        None => vec![stage],
    }
}

/// These work on one character or one grapheme at a time, or on a run of spaces, or at the ends.
fn is_local_normalizer(stage: &Value) -> bool {
    match stage["type"].as_str() {
        Some("Replace") => stage["pattern"]["Regex"] == " {2,}",
        Some("NFC" | "NFD" | "NFKC" | "NFKD" | "Lowercase" | "StripAccents" | "Strip") => true,
        Some("BertNormalizer" | "Precompiled") => true,
        _ => false,
    }
}

/// Whether a pre-tokenizer starts a new piece at every seam. `None` if the pieces before a seam may
/// depend on the text after it.
fn splits_at_seams(stage: &Value) -> Option<bool> {
    match stage["type"].as_str()? {
        "Whitespace" | "WhitespaceSplit" | "BertPreTokenizer" => Some(true),
        "ByteLevel" => Some(stage["use_regex"] != false),
        "Metaspace" => Some(stage["split"] != false),
        "Digits" => Some(false),
        "Split" => {
            let is_known = WORD_PATTERNS.contains(&stage["pattern"]["Regex"].as_str()?);
            (is_known && stage["behavior"] == "Isolated" && stage["invert"] != true).then_some(true)
        }
        _ => None,
    }
}

/// A SentencePiece-style BPE merges over the whole text. Every merge makes a token, so none crosses
/// a seam if no token has a letter before the mark that stands for a space.
fn no_merge_crosses(splitters: &[&Value], model: &Value, tokenizer: &tokenizers::Tokenizer) -> bool {
    let [metaspace] = splitters else { return false };
    let Some(mark) = metaspace["replacement"].as_str() else { return false };
    model["type"] == "BPE"
        && model["ignore_merges"] != true
        && model["end_of_word_suffix"].is_null()
        && model["continuing_subword_prefix"].is_null()
        && tokenizer.token_to_id(mark).is_some()
        && ('a'..='z').chain('A'..='Z').all(|letter| tokenizer.token_to_id(&letter.to_string()).is_some())
        && mark
            .chars()
            .all(|mark| !tokenizer.get_vocab(false).any(|(token, _)| has_letter_before(&token, mark)))
}

fn has_letter_before(text: &str, space: char) -> bool {
    text.chars().zip(text.chars().skip(1)).any(|(a, b)| a.is_ascii_alphabetic() && b == space)
}
