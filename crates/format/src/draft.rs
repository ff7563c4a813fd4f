//! A file that takes its name only when it is whole and on the disk.

use std::fs::File;
use std::io::ErrorKind;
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
        let named = sync(&self.hidden)
            .and_then(|()| Ok(self.hidden.persist(&self.path).map_err(|failure| failure.error)?));
        named.and_then(|()| sync(folder_of(&self.path))).with_context(|| cannot_write(&self.path))
    }
}

/// Waits until a file, or a folder's list of names, is on the disk.
pub fn sync(path: &Path) -> Result<()> {
    match File::open(path).and_then(|file| file.sync_all()) {
        // Some file systems cannot sync a folder, and one that may be written need not be readable.
        Err(error)
            if path.is_dir()
                && matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::PermissionDenied) =>
        {
            Ok(())
        }
        synced => Ok(synced?),
    }
}

/// The folder that holds `path`, also when `path` is a bare name.
pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

pub fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}
