//! What a run started from, so that it never goes on from anything else.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rlhf_format::{PreparedFile, held_out_path};
use rlhf_ops::Weights;
use serde::{Deserialize, Serialize};

use super::checkpoint::FOLDER;
use super::{RunFolder, cannot_write, digest};
use crate::job::Job;

/// A fingerprint of each.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    data: String,
    held_out: Option<String>,
    weights: String,
    other_models: Vec<String>,
}

impl Origin {
    /// `weights` are the starting model's.
    pub fn of(job: &Job, weights: &Weights, other_models: Vec<String>) -> Result<Self> {
        Ok(Self {
            data: fingerprint(&job.data.file)?,
            held_out: job.data.held_out.as_ref().map(fingerprint).transpose()?,
            weights: job.model.fingerprint(weights)?,
            other_models,
        })
    }

    pub fn check(&self, earlier: &Self, job: &Job) -> Result<()> {
        let advice = "name a copy of the original with --data, or start a new run";
        let path = job.data.file.path();
        ensure!(
            self.data == earlier.data,
            "the data {} is not what this run trained on; {advice}",
            path.display()
        );
        let is_same =
            self.held_out.is_none() || earlier.held_out.is_none() || self.held_out == earlier.held_out;
        ensure!(
            is_same,
            "the held-out data {} is not what this run had; {advice}",
            held_out_path(path).display()
        );
        ensure!(
            self.weights == earlier.weights,
            "the model {} no longer has the weights and config that this run started from",
            job.repo.name()
        );
        ensure!(
            self.other_models == earlier.other_models,
            "the --reward-model is not the one that this run started with"
        );
        Ok(())
    }
}

fn fingerprint(file: &PreparedFile) -> Result<String> {
    match file.manifest().filter(|_| file.is_untouched()) {
        Some(manifest) => Ok(format!("{} of {} rows", manifest.id, file.rows())),
        None => file
            .files()
            .map(|path| digest(path).with_context(|| format!("cannot read {}", path.display())))
            .collect(),
    }
}

/// A second name for a run's data, which preparing its file again leaves as it is. Of shards, it is a folder.
pub fn linked_data(run: &Path) -> PathBuf {
    run.join(FOLDER).join("data.parquet")
}

impl RunFolder {
    /// Where the file system allows it.
    pub fn link_data(&self, job: &Job) -> Result<()> {
        let (link, folder) = (linked_data(&self.path), self.path.join(FOLDER));
        fs::create_dir_all(&folder).with_context(|| cannot_write(&folder))?;
        if link.exists() && job.data.file.path().canonicalize().ok() == link.canonicalize().ok() {
            return Ok(());
        }
        let make = |path: &Path, link: &Path| {
            let make_one =
                |path: &Path, link: &Path| path.canonicalize().and_then(|path| fs::hard_link(path, link));
            let sibling = held_out_path(path);
            // In this order, the data is never there without its own sibling.
            if sibling.exists() { make_one(&sibling, &held_out_path(link)) } else { Ok(()) }
                .and_then(|()| make_one(path, link))
        };
        let (files, draft) = (Vec::from_iter(job.data.file.files()), self.draft()?);
        let _ = [fs::rename(&link, draft.path().join("old")), fs::remove_file(held_out_path(&link))];
        let _ = match files[..] {
            [only] => make(only, &link),
            _ => {
                let new = draft.path().join("new");
                let link_one =
                    |(index, path): (usize, &Path)| make(path, &new.join(format!("{index:05}.parquet")));
                let made =
                    fs::create_dir(&new).and_then(|()| files.into_iter().enumerate().try_for_each(link_one));
                made.and_then(|()| fs::rename(&new, &link))
            }
        };
        Ok(())
    }
}
