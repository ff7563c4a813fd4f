//! One repository's folder in the cache shared with Python. Looking here needs no HTTP client,
//! which takes longer to build than most cached starts take in all.

use std::fs;
use std::path::{Path, PathBuf};

#[derive(Clone, Debug)]
pub(crate) struct Cache(PathBuf);

impl Cache {
    /// `plural` is `models` or `datasets`.
    pub(crate) fn new(plural: &str, id: &str) -> Self {
        Self(hf_hub::resolve_cache_dir().join(format!("{plural}--{}", id.replace('/', "--"))))
    }

    /// The commit that `revision` named when it was last downloaded.
    pub(crate) fn commit(&self, revision: &str) -> Option<String> {
        if revision.len() == 40 && revision.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return Some(revision.into());
        }
        let commit = fs::read_to_string(self.0.join("refs").join(revision)).ok()?;
        Some(commit.trim().to_owned()).filter(|commit| !commit.is_empty())
    }

    pub(crate) fn file(&self, revision: &str, name: &str) -> Option<PathBuf> {
        Some(self.0.join("snapshots").join(self.commit(revision)?).join(name)).filter(|path| path.is_file())
    }

    pub(crate) fn is_known_missing(&self, revision: &str, name: &str) -> bool {
        self.missing_marker(revision, name).is_some_and(|marker| marker.exists())
    }

    /// The client does this too, but only when the answer names a commit, and a mirror's does not.
    pub(crate) fn remember_missing(&self, revision: &str, name: &str) {
        if let Some(marker) = self.missing_marker(revision, name) {
            remember(&marker, "");
        }
    }

    fn missing_marker(&self, revision: &str, name: &str) -> Option<PathBuf> {
        Some(self.0.join(".no_exist").join(self.commit(revision)?).join(name))
    }

    /// The last listing of `revision`. The files at hand cannot stand in for it: an interrupted
    /// download would pass for a smaller dataset.
    pub(crate) fn listing(&self, revision: &str) -> Option<Vec<String>> {
        let text = fs::read_to_string(self.listing_path(revision)).ok()?;
        // The blank line at the end shows that the listing was written whole.
        Some(text.strip_suffix("\n\n")?.lines().map(str::to_owned).collect())
    }

    pub(crate) fn remember_listing(&self, revision: &str, names: &[String]) {
        remember(&self.listing_path(revision), &(names.join("\n") + "\n\n"));
    }

    fn listing_path(&self, revision: &str) -> PathBuf {
        self.0.join(".listings").join(revision)
    }
}

/// A read-only cache still works; it only costs the same question next time.
fn remember(path: &Path, text: &str) {
    let _ = path.parent().map(fs::create_dir_all);
    let _ = fs::write(path, text);
}
