//! The two files that a command writes, and what they may replace.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rlhf_format::{Draft, PreparedFile, Split, folder_of, held_out_path};

use crate::shard::Shard;

pub struct Destination {
    pub path: PathBuf,
    pub sibling: PathBuf,
    /// What the file there now holds.
    pub replaces: Option<String>,
    /// The one being written, unless it may replace any other.
    shard: Option<Shard>,
}

impl Destination {
    /// Fails, before any work is done, if writing would destroy something that is not ours.
    pub fn check(path: &Path, shard: Option<Shard>, inputs: &[&PathBuf], force: bool) -> Result<Self> {
        let sibling = held_out_path(path);
        let replaces = check_one(path, Split::Train, inputs, force)?;
        check_one(&sibling, Split::HeldOut, inputs, force)?;
        let shard = shard.filter(|_| !force);
        check_is_no_other_shard(path, shard)?;
        Ok(Self { path: path.into(), sibling, replaces, shard })
    }

    pub fn make_folder(&self) -> Result<&Path> {
        let folder = folder_of(&self.path);
        fs::create_dir_all(folder).with_context(|| format!("cannot make the folder {}", folder.display()))?;
        Ok(folder)
    }

    /// The old sibling goes first and the new one comes last, so that wherever this is stopped, no
    /// file stands beside held-out rows that are not its own.
    pub fn publish(&self, training: Draft, held_out: Option<Draft>) -> Result<()> {
        // The tasks of a job array all begin before any has written.
        check_is_no_other_shard(&self.path, self.shard)?;
        if self.sibling.symlink_metadata().is_ok() {
            fs::remove_file(&self.sibling)
                .with_context(|| format!("cannot remove {}", self.sibling.display()))?;
        }
        training.publish()?;
        held_out.map_or(Ok(()), Draft::publish)
    }
}

fn check_is_no_other_shard(path: &Path, shard: Option<Shard>) -> Result<()> {
    let there = PreparedFile::open_one(path).ok().and_then(|file| file.manifest()?.shard.clone());
    if let Some((ours, there)) = shard.zip(there) {
        ensure!(
            there.count != ours.count || there.index == ours.index,
            "{} is shard {}/{}; give each shard its own --out, or name a folder",
            path.display(),
            there.index,
            there.count
        );
    }
    Ok(())
}

/// Fails unless `path`, which `flag` names, can be a file to write. Says whether there is one already.
pub fn check_is_no_input(path: &Path, flag: &str, inputs: &[&PathBuf], force: bool) -> Result<bool> {
    let name = path.display();
    ensure!(!path.is_dir() && !name.to_string().ends_with('/'), "{name} is a folder; {flag} names a file");
    let Ok(target) = path.canonicalize() else { return Ok(false) };
    ensure!(target.is_file(), "{name} is not an ordinary file; choose another {flag}");
    let is_input = inputs.iter().any(|input| input.canonicalize().is_ok_and(|input| input == target));
    ensure!(force || !is_input, "{name} is an input; choose another {flag}, or add --force to overwrite it");
    Ok(true)
}

fn check_one(path: &Path, split: Split, inputs: &[&PathBuf], force: bool) -> Result<Option<String>> {
    if !check_is_no_input(path, "--out", inputs, force)? {
        return Ok(None);
    }
    let name = path.display();
    let file = PreparedFile::open_one(path).ok().filter(PreparedFile::is_untouched);
    match file.as_ref().and_then(|file| Some((file.rows(), file.manifest()?))) {
        Some((rows, manifest)) if force || manifest.split == split => {
            let (kind, recipe, model) = (manifest.kind, &manifest.recipe.name, &manifest.model);
            Ok(Some(format!("{rows} {kind} rows of the recipe {recipe}, for {model}")))
        }
        None if force => Ok(Some("something that rlhf-data did not write".into())),
        Some(_) => bail!(
            "{name} belongs to another prepared file; choose another --out, or add --force to replace it"
        ),
        None => {
            bail!("{name} was not written by rlhf-data; choose another --out, or add --force to replace it")
        }
    }
}
