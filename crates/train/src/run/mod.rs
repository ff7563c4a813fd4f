//! Everything that a run leaves on disk.

mod card;
pub mod checkpoint;
mod logs;
mod model;
pub mod origin;
mod recorder;
mod tensorboard;

use std::cell::RefCell;
use std::fs::{self, File, TryLockError};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::thread::JoinHandle;

use anyhow::{Context, Result, bail, ensure};
use rlhf_format::{Draft, cannot_write, shell_word, sync};

pub use self::logs::{Lengths, Logs, METRICS, SAMPLES};
pub use self::recorder::Recorder;
use crate::settings::Settings;

const DEFAULT_PARENT: &str = "runs";
pub const CONFIG: &str = "config.toml";
const LOCK: &str = ".lock";
/// Begins the name of anything that is still being written.
const DRAFT: &str = ".draft-";

/// A run's folder, which no other process has while this lives.
pub struct RunFolder {
    path: PathBuf,
    /// The system releases it however the process ends.
    _lock: File,
    /// Old checkpoints are removed while training goes on.
    removals: RefCell<Vec<JoinHandle<()>>>,
}

impl Drop for RunFolder {
    fn drop(&mut self) {
        self.finish_removing();
    }
}

impl RunFolder {
    /// Fails if `--out` holds anything.
    pub fn check(settings: &Settings) -> Result<()> {
        let Some(out) = settings.run.out.as_deref().filter(|out| out.exists()) else { return Ok(()) };
        let is_ours = |name: &str| name == LOCK || name.starts_with(DRAFT);
        let is_empty = fs::read_dir(out).is_ok_and(|entries| {
            entries.flatten().all(|entry| entry.file_name().to_str().is_some_and(is_ours))
        });
        let other_way = if out.join(CONFIG).exists() {
            format!(", or go on with `{}`", resume_command(out))
        } else {
            String::new()
        };
        ensure!(
            is_empty,
            "{} already exists, and a run overwrites nothing; choose another --out{other_way}",
            out.display()
        );
        Ok(())
    }

    /// Makes the folder with its config.toml.
    pub fn create(settings: &Settings) -> Result<Self> {
        let parent = settings.run.out.as_deref().unwrap_or(Path::new(DEFAULT_PARENT));
        fs::create_dir_all(parent).with_context(|| format!("cannot make the folder {}", parent.display()))?;
        let folder = match &settings.run.out {
            Some(out) => Self::lock(out)?,
            None => Self::lock(&numbered(parent, &settings.method().to_string())?)?,
        };
        // Another run may have come and gone while the weights were loading.
        Self::check(settings)?;
        folder.write_config(settings)?;
        Ok(folder)
    }

    /// Takes over the folder of a run that has stopped.
    pub fn reopen(path: &Path) -> Result<Self> {
        ensure!(path.join(CONFIG).is_file(), "{} is not a run's folder: it has no {CONFIG}", path.display());
        Self::lock(path)
    }

    fn lock(path: &Path) -> Result<Self> {
        let lock =
            File::create(path.join(LOCK)).with_context(|| format!("cannot write in {}", path.display()))?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => {
                bail!("another process is running in {}; stop it first", path.display())
            }
            // Some network file systems have no locks, and training there must still work.
            Err(TryLockError::Error(error)) => {
                rlhf_format::note(&format!("warning: {} cannot be locked: {error}", path.display()))
            }
            Ok(()) => {}
        }
        for entry in fs::read_dir(path)?
            .flatten()
            .filter(|entry| entry.file_name().to_string_lossy().starts_with(DRAFT))
        {
            let _ = fs::remove_dir_all(entry.path()).or_else(|_| fs::remove_file(entry.path()));
        }
        Ok(Self { path: path.into(), _lock: lock, removals: RefCell::default() })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn write_config(&self, settings: &Settings) -> Result<()> {
        replace(&self.path.join(CONFIG), settings.to_toml()?.as_bytes())
    }

    fn finish_removing(&self) {
        self.removals.take().into_iter().for_each(|removal| drop(removal.join()));
    }

    /// An empty folder in which to write something that then takes its name in one step.
    fn draft(&self) -> Result<tempfile::TempDir> {
        Ok(tempfile::Builder::new()
            .prefix(DRAFT)
            .permissions(fs::metadata(&self.path)?.permissions())
            .tempdir_in(&self.path)?)
    }
}

pub fn resume_command(folder: &Path) -> String {
    let launcher = if crate::cluster::place().size > 1 { " # under your launcher" } else { "" };
    format!("rlhf-train --resume {}{launcher}", shell_word(&folder.display().to_string()))
}

/// Writes a file that is whole, the old or the new, at every moment.
pub fn replace(path: &Path, bytes: &[u8]) -> Result<()> {
    let (draft, mut file) = Draft::create(path, DRAFT)?;
    file.write_all(bytes).with_context(|| cannot_write(path))?;
    draft.publish()
}

/// Makes the first of `NAME-001`, `NAME-002` and so on that is free.
fn numbered(parent: &Path, name: &str) -> Result<PathBuf> {
    let mut number = 0;
    loop {
        number += 1;
        let path = parent.join(format!("{name}-{number:03}"));
        match fs::create_dir(&path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            made => return made.with_context(|| cannot_write(&path)).map(|()| path),
        }
    }
}

/// Of a whole file.
fn digest(path: &Path) -> Result<String> {
    let mut hash = xxhash_rust::xxh3::Xxh3Default::new();
    let mut file = std::io::BufReader::with_capacity(1 << 20, File::open(path)?);
    std::io::copy(&mut file, &mut hash)?;
    Ok(hex(hash.digest128()))
}

fn hex(hash: u128) -> String {
    format!("{hash:032x}")
}
