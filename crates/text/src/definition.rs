//! A tokenizer's definition, in the form of `tokenizer.json`, from whichever files a model has.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use rlhf_hub::Repo;
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Map, Value, json};

use crate::settings::{ROLES, Settings, read_object, read_text};

/// The vocabulary and the merges stay JSON text: as trees they would take longer to build than the
/// tokenizer itself.
pub(crate) struct Definition {
    /// All but those two.
    pub(crate) outline: Value,
    vocab: Box<RawValue>,
    merges: Option<Box<RawValue>>,
}

#[derive(Serialize)]
struct WithTables<'a, T> {
    #[serde(flatten)]
    rest: &'a Value,
    #[serde(flatten)]
    tables: BTreeMap<&'a str, T>,
}

#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

impl Definition {
    pub(crate) fn load(repo: &Repo, settings: &mut Settings) -> Result<Self> {
        if let Some(path) = repo.optional_file("tokenizer.json")? {
            return Self::parse(&read_text(&path)?).with_context(|| format!("{} is damaged", path.display()));
        }
        let (mut definition, vocab) = if let Some(path) = repo.optional_file("vocab.txt")? {
            settings.assume_class("BertTokenizer");
            Self::word_piece(&path, settings)?
        } else if repo.optional_file("vocab.json")?.is_some() {
            settings.assume_class("GPT2Tokenizer");
            Self::byte_pairs(repo, settings)?
        } else {
            // Says so if there is no such model at all.
            repo.file("config.json")?;
            bail!("it has no tokenizer.json, vocab.txt or vocab.json");
        };
        definition.outline["added_tokens"] = added_tokens(repo, settings, &vocab)?;
        Ok(definition)
    }

    fn parse(json: &str) -> Result<Self> {
        let mut top: BTreeMap<String, &RawValue> = serde_json::from_str(json)?;
        let model = top.remove("model").context("it has no `model`")?;
        let mut model: BTreeMap<String, &RawValue> = serde_json::from_str(model.get())?;
        let vocab = model.remove("vocab").context("it has no `vocab`")?.to_owned();
        let merges = model.remove("merges").map(ToOwned::to_owned);
        let mut outline = serde_json::to_value(top)?;
        outline["model"] = serde_json::to_value(model)?;
        (outline["truncation"], outline["padding"]) = (Value::Null, Value::Null);
        Ok(Self { outline, vocab, merges })
    }

    fn word_piece(path: &Path, settings: &Settings) -> Result<(Self, Map<String, Value>)> {
        let vocab: Map<_, _> =
            read_text(path)?.lines().zip(0u32..).map(|(token, id)| (token.into(), id.into())).collect();
        let outline = json!({
            "version": "1.0",
            "normalizer": {
                "type": "BertNormalizer",
                "clean_text": true,
                "handle_chinese_chars": settings.flag("tokenize_chinese_chars").unwrap_or(true),
                "strip_accents": settings.flag("strip_accents"),
                "lowercase": settings.flag("do_lower_case").unwrap_or(true),
            },
            "pre_tokenizer": {"type": "BertPreTokenizer"},
            "post_processor": framing("BertProcessing", settings, &vocab),
            "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": true},
            "model": {
                "type": "WordPiece",
                "unk_token": settings.token("unk_token"),
                "continuing_subword_prefix": "##",
                "max_input_chars_per_word": 100,
            },
        });
        Ok((Self { outline, vocab: to_raw_value(&vocab)?, merges: None }, vocab))
    }

    fn byte_pairs(repo: &Repo, settings: &Settings) -> Result<(Self, Map<String, Value>)> {
        let vocab = read_object(repo, "vocab.json")?;
        let merges = read_text(&repo.file("merges.txt")?)?;
        let merges: Vec<&str> =
            merges.lines().filter(|line| !line.is_empty() && !line.starts_with("#version")).collect();
        let byte_level = json!({
            "type": "ByteLevel",
            "add_prefix_space": settings.flag("add_prefix_space").unwrap_or(false),
            "trim_offsets": true,
            "use_regex": true,
        });
        let outline = json!({
            "version": "1.0",
            "pre_tokenizer": byte_level,
            "post_processor": framing("RobertaProcessing", settings, &vocab),
            "decoder": byte_level,
            "model": {"type": "BPE"},
        });
        Ok((Self { outline, vocab: to_raw_value(&vocab)?, merges: Some(to_raw_value(&merges)?) }, vocab))
    }

    /// The text of `tokenizer.json`.
    pub(crate) fn to_json(&self) -> Result<String> {
        assemble(self.outline.clone(), &self.vocab, self.merges.as_deref())
    }

    pub(crate) fn compile(&self) -> Result<tokenizers::Tokenizer> {
        let compiled = match self.upgrade_outline_only() {
            Some(json) => tokenizers::from_json(&json),
            None => tokenizers::from_str(&self.to_json()?),
        };
        compiled.map_err(|error| anyhow!(error))
    }

    /// The definition in the library's newer form, without its passing the tables through a tree.
    /// `None` where the library needs to see them to decide, or has an error to report.
    fn upgrade_outline_only(&self) -> Option<String> {
        let merges = self.merges.as_deref()?;
        let mut outline = self.outline.clone();
        outline["model"]["merges"] = json!([]);
        tokenizers::canonicalize_value(&mut outline).ok()?;
        outline["model"].as_object_mut()?.remove("merges");
        let Ok(lines) = serde_json::from_str::<Vec<Text>>(merges.get()) else {
            return assemble(outline, &self.vocab, Some(merges)).ok();
        };
        // Older files write a merge as "a b", newer ones as a pair.
        let pairs: Vec<(&str, &str)> =
            lines.iter().map(|line| line.0.split_once(' ')).collect::<Option<_>>()?;
        assemble(outline, &self.vocab, Some(&to_raw_value(&pairs).ok()?)).ok()
    }
}

fn assemble(mut outline: Value, vocab: &RawValue, merges: Option<&RawValue>) -> Result<String> {
    let model = outline.as_object_mut().and_then(|top| top.remove("model")).unwrap_or_default();
    let tables = [("vocab", vocab)].into_iter().chain(merges.map(|merges| ("merges", merges))).collect();
    let model = WithTables { rest: &model, tables };
    Ok(serde_json::to_string(&WithTables { rest: &outline, tables: [("model", model)].into() })?)
}

/// The post-processor that puts CLS before a text and SEP after it, or null without those tokens.
fn framing(kind: &str, settings: &Settings, vocab: &Map<String, Value>) -> Value {
    let entry = |role| settings.token(role).and_then(|token| Some(json!([token, vocab.get(token)?])));
    match (entry("cls_token"), entry("sep_token")) {
        (Some(cls), Some(sep)) => json!({"type": kind, "cls": cls, "sep": sep}),
        _ => Value::Null,
    }
}

/// The tokens that are matched whole, which a vocabulary file leaves to the files beside it.
fn added_tokens(repo: &Repo, settings: &Settings, vocab: &Map<String, Value>) -> Result<Value> {
    let mut by_id = BTreeMap::new();
    let mut add = |id: Option<u64>, content: &str, special: bool, stated: Option<&Map<String, Value>>| {
        let Some(id) = id else { return };
        let mut token = json!({
            "id": id, "content": content, "special": special, "normalized": !special,
            "single_word": false, "lstrip": false, "rstrip": false,
        });
        stated.into_iter().flatten().for_each(|(key, value)| token[key] = value.clone());
        by_id.insert(id, token);
    };
    let listed = settings.tokenizer.get("added_tokens_decoder").and_then(Value::as_object);
    let extra = if listed.is_none() { read_object(repo, "added_tokens.json")? } else { Map::new() };
    for (content, id) in &extra {
        add(id.as_u64(), content, false, None);
    }
    for content in ROLES.iter().filter_map(|role| settings.token(role)) {
        add(vocab.get(content).or(extra.get(content)).and_then(Value::as_u64), content, true, None);
    }
    for (id, token) in listed.into_iter().flatten() {
        add(id.parse().ok(), "", false, token.as_object());
    }
    Ok(by_id.into_values().collect())
}
