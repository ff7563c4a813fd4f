//! One open file of a checkpoint, of any format.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result, ensure};

use super::Entries;

const LFS_POINTER: &[u8] = b"version https://git-lfs";

/// Lists what a file of one format holds. The stream is at the file's start.
pub type Reader = fn(&mut BufReader<File>, &Arc<OpenFile>) -> Result<Entries>;

pub struct OpenFile {
    pub path: PathBuf,
    pub length: u64,
    /// Locked, because a file has one position for all threads.
    file: Mutex<File>,
}

/// Hands `read` a file that is neither empty nor a stand-in. An error names it.
pub fn open<T>(
    path: &Path,
    read: impl FnOnce(&mut BufReader<File>, &Arc<OpenFile>) -> Result<T>,
) -> Result<T> {
    let open = || {
        let mut stream = BufReader::new(File::open(path)?);
        let length = stream.get_ref().metadata()?.len();
        ensure!(length > 0, "it is empty; download it again");
        ensure!(
            !starts_with(&mut stream, LFS_POINTER)?,
            "it is a Git LFS pointer and not the file itself; run `git lfs pull` in its folder"
        );
        let file = Mutex::new(stream.get_ref().try_clone()?);
        read(&mut stream, &Arc::new(OpenFile { path: path.into(), length, file }))
    };
    open().with_context(|| path.display().to_string())
}

/// Leaves the stream at its start.
pub fn starts_with(stream: &mut (impl Read + Seek), signature: &[u8]) -> io::Result<bool> {
    let mut start = Vec::new();
    stream.by_ref().take(signature.len() as u64).read_to_end(&mut start)?;
    stream.rewind()?;
    Ok(start == signature)
}

impl OpenFile {
    /// Fails unless the file has `length` bytes.
    pub fn expect(&self, length: u64) -> Result<()> {
        ensure!(self.length >= length, "it is cut off: it has {} of {length} bytes", self.length);
        Ok(())
    }

    pub fn read_at(&self, offset: u64, out: &mut [u8]) -> io::Result<()> {
        let mut file = self.file.lock().unwrap_or_else(PoisonError::into_inner);
        file.seek(SeekFrom::Start(offset))?;
        file.read_exact(out)
    }
}
