//! A dataset's files on the hub.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use hf_hub::RepoTypeDataset;

use crate::cache::Cache;
use crate::remote::{self, Unreachable};

/// The hub's own Parquet copy, laid out as `CONFIG/SPLIT/NNNN.parquet`; then the files as uploaded.
const REVISIONS: [&str; 2] = ["refs/convert/parquet", "main"];

/// A listed dataset.
#[derive(Clone, Debug)]
pub struct Dataset {
    id: String,
    revision: String,
    files: Vec<String>,
    cache: Cache,
}

impl Dataset {
    /// Lists the dataset `OWNER/NAME`, from the cache when the hub cannot be reached. `asked` is a
    /// branch, a tag or a commit.
    pub fn open(id: &str, asked: Option<&str>) -> Result<Self> {
        ensure!(remote::is_id(id), "{id} is not a dataset id (OWNER/NAME)");
        if let Some(revision) = asked {
            let is_plain = revision.chars().all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c));
            ensure!(is_plain && is_relative(revision), "`{revision}` is not a branch, a tag or a commit");
        }
        let cache = Cache::new("datasets", id);
        let mut outage = None;
        for &revision in if asked.is_some() { asked.as_slice() } else { &REVISIONS } {
            let files = match remote::list::<RepoTypeDataset>(id, revision) {
                Ok(files) => files.inspect(|files| cache.remember_listing(revision, files)),
                Err(error) if error.is::<Unreachable>() => {
                    outage = Some(error);
                    cache.listing(revision)
                }
                Err(error) => return Err(error.context(format!("cannot list the dataset {id}"))),
            };
            // The hub converts only the start of a very large dataset, and marks the copy so.
            let is_whole = |files: &Vec<String>| !files.iter().any(|file| file.contains("/partial-"));
            if let Some(files) = files.filter(is_whole) {
                return Ok(Self { id: id.to_owned(), revision: revision.into(), files, cache });
            }
        }
        match outage {
            Some(error) => Err(error.context(format!("cannot list the dataset {id}"))),
            None => bail!(
                "the hub has no dataset {id}{}",
                asked.map(|name| format!(" at {name}")).unwrap_or_default()
            ),
        }
    }

    /// Every file's path within the dataset, sorted.
    pub fn files(&self) -> &[String] {
        &self.files
    }

    /// Whether the files are the hub's Parquet copy, whose first folder is the config.
    pub fn is_converted(&self) -> bool {
        self.revision == REVISIONS[0]
    }

    /// The local path of one of [`Self::files`], downloaded unless the cache has it as it is now.
    pub fn file(&self, file: &str) -> Result<PathBuf> {
        ensure!(is_relative(file), "{file} is not a path in a dataset");
        let path = match remote::download::<RepoTypeDataset>(&self.id, &self.revision, file) {
            Err(error) if error.is::<Unreachable>() => self.cache.file(&self.revision, file).ok_or(error),
            other => other.and_then(|path| path.context("the hub lists it but does not have it")),
        };
        path.with_context(|| format!("cannot get {file} of the dataset {}", self.id))
    }
}

/// Whether it stays inside the folder that it is joined to.
fn is_relative(path: &str) -> bool {
    !path.split('/').any(|part| part.is_empty() || part == "..")
}
