//! What a prepared file says of how it was made.

use anyhow::Result;
use rlhf_format::{self as format, FORMAT_VERSION, Kind, Manifest, Split};
use serde_json::{Map, Value, json};

use crate::account::Account;
use crate::cli::Common;
use crate::convert::Part;
use crate::recipe::{Plan, Setup};

pub fn manifest(
    kind: Kind,
    recipe: format::Recipe,
    source: String,
    setup: &Setup,
    account: &Account,
    parts: &[Part],
) -> Manifest {
    let special = setup.tokenizer.special();
    let part = |part: &Part| format::Source {
        name: part.name.clone(),
        weight: part.weight,
        counts: part.account.counts.clone(),
    };
    Manifest {
        format_version: FORMAT_VERSION,
        kind,
        split: Split::Train,
        id: String::new(),
        recipe,
        source,
        model: setup.repo.name().into(),
        vocabulary: setup.tokenizer.fingerprint(),
        special_ids: format::SpecialIds {
            bos: special.bos,
            eos: special.eos,
            pad: special.pad,
            end_of_turn: special.eos,
        },
        max_length: setup.max_length,
        longest_row: 0,
        longest_row_index: 0,
        largest_id: 0,
        counts: account.counts.clone(),
        cut_rows: Vec::new(),
        chat_template: None,
        json_columns: Vec::new(),
        sources: parts.iter().map(part).collect(),
        shard: None,
    }
}

/// The options that were given or have a default.
pub fn describe(options: &impl serde::Serialize, plan: &Plan, common: &Common) -> Result<Map<String, Value>> {
    let split = json!({ "split": common.split.clone().unwrap_or_else(|| plan.splits.join("+")) });
    let parts = [serde_json::to_value(options)?, split, serde_json::to_value(common)?];
    let members = parts.iter().filter_map(Value::as_object).flatten();
    let given =
        members.filter(|(_, value)| !value.is_null() && value.as_array().is_none_or(|list| !list.is_empty()));
    Ok(given.map(|(name, value)| (name.clone(), value.clone())).collect())
}
