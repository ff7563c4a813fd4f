//! A file that takes its name only when it is whole and on the disk.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use tempfile::TempPath;

/// Dropping it removes the file.
pub struct Draft {
    hidden: TempPath,
    path: PathBuf,
}

impl Draft {
    /// With the file to write, whose name begins with `prefix` until it is published as `path`.
    pub fn create(path: &Path, prefix: &str) -> Result<(Self, File)> {
        // `make` leaves the permissions to the umask, where a plain temporary file would be private.
        let made =
            tempfile::Builder::new().prefix(prefix).make_in(folder_of(path), |path| File::create_new(path));
        let (file, hidden) = made.with_context(|| cannot_write(path))?.into_parts();
        Ok((Self { hidden, path: path.into() }, file))
    }

    pub fn cannot_write(&self) -> String {
        cannot_write(&self.path)
    }

    /// Gives the file its name in one step, replacing whatever had it.
    pub fn publish(self) -> Result<()> {
        let synced = File::open(&self.hidden).and_then(|file| file.sync_all());
        let named = synced.and_then(|()| self.hidden.persist(&self.path).map_err(|failure| failure.error));
        named.with_context(|| cannot_write(&self.path))?;
        // Makes the new name outlive a power cut, on the systems that can sync a folder.
        let _ = File::open(folder_of(&self.path)).and_then(|folder| folder.sync_all());
        Ok(())
    }
}

/// The folder that holds `path`, also when `path` is a bare name.
pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

pub fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}
