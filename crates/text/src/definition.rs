//! A tokenizer's definition, in the form of `tokenizer.json`, from whichever files a model has.

use std::borrow::Cow;
use std::collections::BTreeMap;

use anyhow::{Context, Result, anyhow};
use rlhf_hub::Repo;
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};

use crate::older;
use crate::settings::{Settings, read_text};

/// The vocabulary and the merges stay JSON text: as trees they would take longer to build than the
/// tokenizer itself.
pub(crate) struct Definition {
    /// All but those two.
    pub(crate) outline: Value,
    pub(crate) vocab: Box<RawValue>,
    pub(crate) merges: Option<Box<RawValue>>,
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
        older::definition(repo, settings)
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
