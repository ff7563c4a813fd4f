//! Converted rows, waiting in a nameless temporary file until the split is known.

use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Seek, Write};
use std::path::Path;

use bytemuck::Pod;
use rlhf_format::{CellType, Kind, LabelledRow, PreferenceRow, PromptRow, Row};
use xxhash_rust::xxh3::Xxh3Default;

use crate::recipe::Kept;

const BUFFER_BYTES: usize = 256 << 10;
/// In place of a text's length.
const NO_TEXT: u32 = u32::MAX;

pub struct Spool {
    file: BufWriter<File>,
    hash: Xxh3Default,
    /// Each row's [`Kept::key`].
    pub keys: Vec<u64>,
    /// Whether each row is of this shard.
    pub is_own: Vec<bool>,
    /// The rows that lost labels, ascending.
    pub cut_rows: Vec<u64>,
    pub has_targets: bool,
    /// The other columns of prompt rows, in the order in which they first appear.
    pub others: Vec<(String, CellType)>,
}

impl Spool {
    pub fn new(folder: &Path) -> io::Result<Self> {
        let file = BufWriter::with_capacity(BUFFER_BYTES, tempfile::tempfile_in(folder)?);
        Ok(Self {
            file,
            hash: Xxh3Default::new(),
            keys: Vec::new(),
            is_own: Vec::new(),
            cut_rows: Vec::new(),
            has_targets: false,
            others: Vec::new(),
        })
    }

    pub fn push(&mut self, kept: &Kept, is_own: bool) -> io::Result<()> {
        self.is_own.push(is_own);
        self.cut_rows.extend(kept.lost_labels.then_some(self.keys.len() as u64));
        self.keys.push(kept.key);
        match &kept.row {
            Row::Prompt(row) => {
                self.has_targets |= row.target.is_some();
                self.put(&row.prompt_ids)?;
                row.other_columns
                    .iter()
                    .for_each(|(name, value)| widen(&mut self.others, name, CellType::of(value)));
                let others = (!row.other_columns.is_empty())
                    .then(|| serde_json::to_string(&row.other_columns))
                    .transpose()?;
                [&row.prompt, &row.target, &others].into_iter().try_for_each(|text| match text {
                    Some(text) => self.put(text.as_bytes()),
                    None => self.write(&NO_TEXT.to_ne_bytes()),
                })
            }
            Row::Preference(_) => kept.row.ids().into_iter().try_for_each(|ids| self.put(ids)),
            Row::Labelled(row) => self.put(&row.input_ids).and_then(|()| self.put(&row.labels)),
        }
    }

    /// A hash of all rows.
    pub fn fingerprint(&self) -> u128 {
        self.hash.digest128()
    }

    pub fn into_rows(self, kind: Kind) -> io::Result<impl Iterator<Item = io::Result<Row>>> {
        let mut file = self.file.into_inner()?;
        file.rewind()?;
        let mut reader = Reader(BufReader::with_capacity(BUFFER_BYTES, file));
        Ok((0..self.keys.len()).map(move |_| reader.row(kind)))
    }

    fn put<T: Pod>(&mut self, values: &[T]) -> io::Result<()> {
        self.write(&(values.len() as u32).to_ne_bytes())?;
        self.write(bytemuck::cast_slice(values))
    }

    fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.hash.update(bytes);
        self.file.write_all(bytes)
    }
}

/// Makes the column `name` hold `cells` too.
pub fn widen(columns: &mut Vec<(String, CellType)>, name: &str, cells: CellType) {
    match columns.iter_mut().find(|(other, _)| other == name) {
        Some((_, known)) => *known = known.with(cells),
        None => columns.push((name.into(), cells)),
    }
}

struct Reader(BufReader<File>);

impl Reader {
    fn row(&mut self, kind: Kind) -> io::Result<Row> {
        Ok(match kind {
            Kind::Prompts => Row::Prompt(PromptRow {
                prompt_ids: self.list()?,
                prompt: self.text()?,
                target: self.text()?,
                other_columns: self
                    .text()?
                    .map(|json| serde_json::from_str(&json))
                    .transpose()?
                    .unwrap_or_default(),
            }),
            Kind::Preference => Row::Preference(PreferenceRow {
                prompt_ids: self.list()?,
                chosen_ids: self.list()?,
                rejected_ids: self.list()?,
            }),
            Kind::Stepwise | Kind::Sft => {
                Row::Labelled(LabelledRow { input_ids: self.list()?, labels: self.list()? })
            }
        })
    }

    fn list<T: Pod>(&mut self) -> io::Result<Vec<T>> {
        Ok(self.optional_list()?.unwrap_or_default())
    }

    fn text(&mut self) -> io::Result<Option<String>> {
        self.optional_list()?.map(String::from_utf8).transpose().map_err(io::Error::other)
    }

    fn optional_list<T: Pod>(&mut self) -> io::Result<Option<Vec<T>>> {
        let mut length = 0u32;
        self.0.read_exact(bytemuck::bytes_of_mut(&mut length))?;
        if length == NO_TEXT {
            return Ok(None);
        }
        let mut values = vec![T::zeroed(); length as usize];
        self.0.read_exact(bytemuck::cast_slice_mut(&mut values))?;
        Ok(Some(values))
    }
}
