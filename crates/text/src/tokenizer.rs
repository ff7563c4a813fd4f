//! The loaded tokenizer.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;
use std::sync::OnceLock;

use anyhow::{Context, Result, anyhow};
use rlhf_hub::Repo;
use serde_json::Value;
use tokenizers::pipeline::Model;
use tokenizers::{DecodeOptions, EncodeOptions, Token};
use xxhash_rust::xxh3::xxh3_128_with_seed;

use crate::definition::Definition;
use crate::settings::{ROLES, Settings};

/// What `clean_up_tokenization_spaces` replaces, in order.
const CLEAN_UP: [(&str, &str); 10] = [
    (" .", "."),
    (" ?", "?"),
    (" !", "!"),
    (" ,", ","),
    (" ' ", "'"),
    (" n't", "n't"),
    (" 'm", "'m"),
    (" 's", "'s"),
    (" 've", "'ve"),
    (" 're", "'re"),
];

/// The ids of the tokens with a role, where the tokenizer has them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SpecialIds {
    pub bos: Option<u32>,
    pub eos: Option<u32>,
    pub pad: Option<u32>,
    pub unk: Option<u32>,
}

/// A model's tokenizer. Threads may share one.
pub struct Tokenizer {
    pub(crate) inner: tokenizers::Tokenizer,
    pub(crate) definition: Definition,
    pub(crate) settings: Settings,
    special: SpecialIds,
    plain: EncodeOptions,
    pub(crate) cuts_at_seams: OnceLock<bool>,
    fingerprint: OnceLock<String>,
    pub(crate) pieces: OnceLock<Vec<Box<[u8]>>>,
    /// The ids of a line break, if the tokenizer puts a space before any text.
    guard: OnceLock<Option<Vec<u32>>>,
}

impl Tokenizer {
    pub fn load(repo: &Repo) -> Result<Self> {
        Self::build(repo).with_context(|| format!("cannot load the tokenizer of {}", repo.name()))
    }

    fn build(repo: &Repo) -> Result<Self> {
        let mut settings = Settings::load(repo)?;
        let definition = Definition::load(repo, &mut settings)?;
        let inner = definition.compile()?;
        // A class's default that this vocabulary lacks must not be saved, or it would be added to it.
        for role in ROLES {
            if settings.token(role).is_some_and(|token| inner.token_to_id(token).is_none()) {
                settings.tokenizer.insert(role.into(), Value::Null);
            }
        }
        let id = |role| inner.token_to_id(settings.token(role)?);
        let special = SpecialIds {
            bos: id("bos_token"),
            eos: id("eos_token"),
            pad: id("pad_token"),
            unk: id("unk_token"),
        };
        let plain = EncodeOptions::no_specials().without_padding().without_truncation();
        Ok(Self {
            inner,
            definition,
            settings,
            special,
            plain,
            cuts_at_seams: OnceLock::new(),
            fingerprint: OnceLock::new(),
            pieces: OnceLock::new(),
            guard: OnceLock::new(),
        })
    }

    /// The ids of `text`, with no special token added. One that the text spells out is recognised.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let mut tokens = Vec::with_capacity(text.len() / 2 + 4);
        self.inner.encode_into(text, &self.plain, &mut tokens).map_err(|error| anyhow!(error))?;
        Ok(tokens.into_iter().map(Token::id).collect())
    }

    /// Like [`Self::encode`], for text that goes on from other text: without the space that some
    /// tokenizers put before any input.
    pub fn encode_continuation(&self, text: &str) -> Result<Vec<u32>> {
        if let Some(guard) = self.guard.get_or_init(|| self.encode("\n").ok().filter(|ids| ids.len() > 1))
            && let Some(ids) = self.encode(&["\n", text].concat())?.strip_prefix(&guard[..])
        {
            return Ok(ids.to_vec());
        }
        self.encode(text)
    }

    /// What follows [`Self::encode_prompt`], without an end token.
    pub fn encode_answer(&self, text: &str) -> Result<Vec<u32>> {
        if self.is_for_encoder_decoder() { self.encode(text) } else { self.encode_continuation(text) }
    }

    /// A prompt with one beginning-of-text token if the model uses one, and for an encoder one end token.
    pub fn encode_prompt(&self, text: &str) -> Result<Vec<u32>> {
        let (opening, mut ids) = (self.opening(), self.encode(text)?);
        if !ids.starts_with(&opening) {
            ids.splice(..0, opening);
        }
        ids.extend(self.special.eos.filter(|eos| self.is_for_encoder_decoder() && ids.last() != Some(eos)));
        Ok(ids)
    }

    /// The special tokens that this model puts before any input.
    pub fn opening(&self) -> Vec<u32> {
        self.inner.get_post_processor().single().prefix.iter().map(|(token, _)| token.id()).collect()
    }

    /// The ids of `text` between the special tokens that this model puts around any input.
    pub fn encode_with_special_tokens(&self, text: &str) -> Result<Vec<u32>> {
        Ok(self.encode_end(text, usize::MAX)?.0)
    }

    /// Like [`Self::encode_with_special_tokens`], without as much of the text's start as it takes to
    /// fit in `most` ids. Also says whether any was cut.
    pub fn encode_end(&self, text: &str, most: usize) -> Result<(Vec<u32>, bool)> {
        let template = self.inner.get_post_processor().single();
        let [prefix, suffix] =
            [&template.prefix, &template.suffix].map(|part| part.iter().map(|(token, _)| token.id()));
        let ids = self.encode(text)?;
        let cut = ids.len().saturating_sub(most.saturating_sub(prefix.len() + suffix.len()));
        Ok((prefix.chain(ids[cut..].iter().copied()).chain(suffix).collect(), cut > 0))
    }

    /// The text of `ids`, without special tokens.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        let text = self.inner.decode(ids, &DecodeOptions::default()).map_err(|error| anyhow!(error))?;
        let cleans_up = self.settings.flag("clean_up_tokenization_spaces") == Some(true)
            && !matches!(self.inner.get_model(), Model::BPE(_));
        Ok(if cleans_up {
            CLEAN_UP.iter().fold(text, |text, (from, to)| text.replace(from, to))
        } else {
            text
        })
    }

    /// The characters of `text` that only the unknown token can stand for. `ids` is its encoding.
    pub fn unknown_characters(&self, text: &str, ids: &[u32]) -> Result<BTreeSet<char>> {
        let mut unknown = BTreeSet::new();
        // Finding the id is not enough: a text may spell it out, and GPT-2's is also its EOS.
        if let Some(unk) = self.special.unk.filter(|unk| ids.contains(unk)) {
            for character in text.chars().collect::<BTreeSet<_>>() {
                if self.encode(character.encode_utf8(&mut [0; 4]))?.contains(&unk) {
                    unknown.insert(character);
                }
            }
        }
        Ok(unknown)
    }

    pub fn special(&self) -> SpecialIds {
        self.special
    }

    /// The number of tokens, added ones included.
    pub fn vocab_size(&self) -> usize {
        self.inner.get_vocab_size(true)
    }

    /// A hash of every token with its id, whatever files they came from.
    pub fn fingerprint(&self) -> String {
        let compute = || {
            let hashes =
                self.inner.get_vocab(true).map(|(token, id)| xxh3_128_with_seed(token.as_bytes(), id.into()));
            // A sum does not depend on the order, which the library does not fix.
            format!("{:032x}", hashes.fold(0, u128::wrapping_add))
        };
        self.fingerprint.get_or_init(compute).clone()
    }

    /// The most positions that the model takes, if its `config.json` says.
    pub fn model_context(&self) -> Option<usize> {
        let stated = |key| self.settings.model.get(key)?.as_u64()?.try_into().ok();
        ["n_positions", "max_position_embeddings"].into_iter().find_map(stated)
    }

    pub fn is_for_encoder_decoder(&self) -> bool {
        let model = &self.settings.model;
        let by_type = || model.get("model_type").is_some_and(|name| name == "t5" || name == "bart");
        model.get("is_encoder_decoder").and_then(Value::as_bool).unwrap_or_else(by_type)
    }

    /// The source of the model's chat template of this name. A model's only one is its `default`.
    pub(crate) fn chat_template(&self, name: &str) -> Option<&str> {
        match self.settings.tokenizer.get("chat_template")? {
            Value::Array(named) => named.iter().find(|entry| entry["name"] == name)?["template"].as_str(),
            only => only.as_str().filter(|_| name == "default"),
        }
    }

    /// Makes this the chat template that [`Self::save`] writes.
    pub fn set_chat_template(&mut self, source: &str) {
        if self.chat_template("default") != Some(source) {
            self.settings.tokenizer.insert("chat_template".into(), source.into());
        }
    }

    /// Writes `tokenizer.json` and `tokenizer_config.json` into an existing folder.
    pub fn save(&self, folder: &Path) -> Result<()> {
        let settings = serde_json::to_string_pretty(&self.settings.tokenizer)?;
        for (name, text) in
            [("tokenizer.json", self.definition.to_json()?), ("tokenizer_config.json", settings)]
        {
            let path = folder.join(name);
            fs::write(&path, text).with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(())
    }
}
