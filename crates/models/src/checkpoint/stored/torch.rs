//! The two kinds of file that `torch.save` writes, each a pickle and its storages.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use zip::{CompressionMethod, ZipArchive};

use super::Entries;
use super::file::{OpenFile, starts_with};
use super::pickle::Pickle;
use super::state_dict::{self, Storage};

const ZIP: &[u8] = b"PK\x03\x04";
/// The pickled integer that opens the older format, after the protocol's few bytes.
const MAGIC: &[u8] = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
const BIG_ENDIAN: &str = "it was saved on a big-endian machine; save it again as safetensors";

pub fn entries(stream: &mut BufReader<File>, file: &Arc<OpenFile>) -> Result<Entries> {
    if starts_with(stream, ZIP)? { archive(stream, file) } else { sequence(stream, file) }
}

/// Since PyTorch 1.6: a zip archive of `FOLDER/data.pkl` and `FOLDER/data/KEY`, none of them compressed.
fn archive(stream: &mut BufReader<File>, file: &Arc<OpenFile>) -> Result<Entries> {
    let mut zip = ZipArchive::new(stream).context("it is a zip archive that is cut off or damaged")?;
    let folder = zip.file_names().flatten().find_map(|name| Some(name.strip_suffix("/data.pkl")?.to_owned()));
    let folder = folder.context("it is a zip archive without a data.pkl, so PyTorch did not write it")?;
    if let Ok(order) = zip.by_name(&format!("{folder}/byteorder")) {
        let mut first = [0];
        ensure!(order.take(1).read(&mut first).is_err() || first != *b"b", BIG_ENDIAN);
    }
    let pickled = Member::find(&mut zip, &format!("{folder}/data.pkl"), file)?;
    // Reading through the archive verifies the checksum, which PyTorch can be told to leave at zero.
    if pickled.has_checksum {
        io::copy(&mut zip.by_index(pickled.index)?, &mut io::sink()).context("its pickle is damaged")?;
    }
    let pickle = Pickle::read(BufReader::new(zip.by_index_raw(pickled.index)?))?;
    let mut starts = HashMap::new();
    for (key, storage) in Storage::all(&pickle)? {
        let Member { start, length, .. } = Member::find(&mut zip, &format!("{folder}/data/{key}"), file)?;
        ensure!(
            length >= storage.bytes(),
            "it is damaged: the storage {key} has {length} of {} bytes",
            storage.bytes()
        );
        starts.insert(key, start);
    }
    state_dict::entries(&pickle, &starts, file)
}

/// Where one file of an archive lies.
struct Member {
    index: usize,
    start: u64,
    length: u64,
    has_checksum: bool,
}

impl Member {
    fn find(zip: &mut ZipArchive<impl Read + Seek>, name: &str, file: &OpenFile) -> Result<Self> {
        let damaged = || format!("it is damaged: its {name} cannot be found");
        let index = zip.index_for_name(name).with_context(damaged)?;
        let member = zip.by_index_raw(index).with_context(damaged)?;
        ensure!(
            member.compression() == CompressionMethod::Stored,
            "its {name} is compressed, which PyTorch never does; load it and save it again"
        );
        let (start, length) = (member.data_start().with_context(damaged)?, member.compressed_size());
        file.expect(start.saturating_add(length))?;
        Ok(Self { index, start, length, has_checksum: member.crc32() != 0 })
    }
}

/// Before that: five pickles (a magic number, a version, the machine, the state dict, the storages' keys),
/// then each storage after its count of elements.
fn sequence(stream: &mut BufReader<File>, file: &Arc<OpenFile>) -> Result<Entries> {
    let mut start = Vec::new();
    stream.by_ref().take(32).read_to_end(&mut start)?;
    ensure!(
        start.windows(MAGIC.len()).any(|bytes| bytes == MAGIC),
        "it is not a PyTorch checkpoint, or its start is damaged"
    );
    stream.rewind()?;
    let mut next = || Pickle::read(&mut *stream);
    let [_, _, machine, pickle, keys] = [next()?, next()?, next()?, next()?, next()?];
    let is_big = |(name, value)| name == "little_endian" && machine.count(value) == Some(0);
    ensure!(!machine.members(machine.root).into_iter().flatten().any(is_big), BIG_ENDIAN);

    const DAMAGED: &str = "it is damaged: its list of storages does not match its tensors";
    let (storages, mut starts) = (Storage::all(&pickle)?, HashMap::new());
    let (mut counts, mut end) = (Vec::new(), stream.stream_position()?);
    for &key in keys.items(keys.root).context(DAMAGED)? {
        let storage = keys.text(key).and_then(|key| storages.get(key)).context(DAMAGED)?;
        counts.push((end, storage));
        starts.insert(storage.key, end.saturating_add(8));
        end = end.saturating_add(8).saturating_add(storage.bytes());
    }
    ensure!(starts.len() == storages.len(), DAMAGED);
    file.expect(end)?;
    for (at, storage) in counts {
        let mut count = [0; 8];
        stream.seek(SeekFrom::Start(at))?;
        stream.read_exact(&mut count)?;
        let key = storage.key;
        ensure!(
            u64::from_le_bytes(count) == storage.elements as u64,
            "it is damaged: the storage {key} has two sizes"
        );
    }
    state_dict::entries(&pickle, &starts, file)
}
