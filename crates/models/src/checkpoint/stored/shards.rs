//! A checkpoint in several files, with an index that says which holds each tensor.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use rlhf_hub::Repo;
use serde::Deserialize;

use super::Entries;
use super::file::{self, Reader};

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

pub fn open(repo: &Repo, index: &Path, reader: Reader) -> Result<Entries> {
    let homes = file::open(index, |stream, _| {
        let Index { weight_map } =
            serde_json::from_reader(stream).context("it is not a whole index of shards")?;
        ensure!(!weight_map.is_empty(), "its weight_map is empty");
        if let Some(shard) = weight_map.values().find(|shard| !is_file_name(shard)) {
            bail!("it names the shard {shard:?}; a shard must be a file beside it");
        }
        Ok(weight_map)
    })?;
    let mut all = Entries::new();
    for shard in BTreeSet::from_iter(homes.values()) {
        let path = repo.file(shard).with_context(|| format!("{} names a missing shard", index.display()))?;
        let mut entries = file::open(&path, reader)?;
        if let Some((name, _)) =
            homes.iter().find(|&(name, home)| home == shard && !entries.contains_key(name))
        {
            bail!("{} has no {name}, which {} says it has", path.display(), index.display());
        }
        entries.retain(|name, _| homes.get(name).is_none_or(|home| home == shard));
        all.extend(entries);
    }
    Ok(all)
}

/// The name is joined to a folder or to a URL, and must lead out of neither.
fn is_file_name(name: &str) -> bool {
    !matches!(name, "" | "." | "..") && !name.contains(['/', '\\', ':', '%', '?', '#'])
}
