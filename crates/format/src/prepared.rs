//! Reading a prepared file.

use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use arrow::array::RecordBatch;
use parquet::arrow::arrow_reader::ParquetRecordBatchReader;

use crate::shuffle::Shuffled;
use crate::writer::CREATED_BY;
use crate::{Kind, Manifest, ParquetFile, Row, Split, Survey, decode, manifest};

/// About how many values, over all columns, are decoded at a time.
const BATCH_VALUES: u64 = 32 * 1024;

/// The order in which a file's rows are streamed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    File,
    /// Depends on the file, the seed and the epoch, and on nothing else.
    Shuffled {
        seed: u64,
        epoch: u64,
    },
}

/// An open prepared file. Clones and streams keep reading it even if its path is replaced.
#[derive(Clone)]
pub struct PreparedFile {
    path: Arc<Path>,
    parquet: ParquetFile,
    manifest: Option<Arc<Manifest>>,
    kinds: Vec<Kind>,
    /// The first row of each row group, then the number of rows.
    group_starts: Arc<[u64]>,
    reads_other_columns: bool,
}

/// Where the held-out rows of `path` go: `out.parquet` gives `out.eval.parquet`.
pub fn held_out_path(path: &Path) -> PathBuf {
    match path.extension() {
        Some(extension) if extension == "parquet" => path.with_extension("eval.parquet"),
        _ => path.with_added_extension("eval.parquet"),
    }
}

impl PreparedFile {
    /// Opens a file and checks its manifest and columns. Rows are checked as they are read.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        Self::load(path).with_context(|| format!("cannot read {}", path.display()))
    }

    fn load(path: &Path) -> Result<Self> {
        ensure!(!path.is_dir(), "it is a folder; name a Parquet file");
        let parquet = ParquetFile::new(File::open(path)?)?;
        let pairs = parquet.metadata().file_metadata().key_value_metadata();
        let json = pairs.into_iter().flatten().find(|pair| pair.key == manifest::KEY);
        let manifest = json.and_then(|pair| pair.value.as_deref()).map(Manifest::parse).transpose()?;
        let mut group_starts = vec![0];
        for rows in parquet.group_rows() {
            group_starts.push(group_starts[group_starts.len() - 1] + rows);
        }
        ensure!(group_starts.last() != Some(&0), "it has no rows");
        let kinds = match &manifest {
            Some(manifest) => vec![manifest.kind],
            None => kinds_by_columns(&parquet)?,
        };
        decode::columns(parquet.schema(), kinds[0])?;
        let (manifest, group_starts) = (manifest.map(Arc::new), group_starts.into());
        Ok(Self { path: path.into(), parquet, manifest, kinds, group_starts, reads_other_columns: false })
    }

    /// The same file, whose prompt rows also hold the columns that their kind does not name.
    pub fn with_other_columns(&self) -> Self {
        Self { reads_other_columns: true, ..self.clone() }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// `None` for a file that another program wrote.
    pub fn manifest(&self) -> Option<&Manifest> {
        self.manifest.as_deref()
    }

    /// The manifest's kind or, without one, the kinds that the columns allow. Never empty.
    pub fn kinds(&self) -> Vec<Kind> {
        self.kinds.clone()
    }

    /// At least 1.
    pub fn rows(&self) -> u64 {
        self.group_starts[self.group_starts.len() - 1]
    }

    /// The held-out sibling, if there is one. A sibling that was made with other rows is an error.
    pub fn held_out(&self) -> Result<Option<Self>> {
        let path = held_out_path(&self.path);
        if !path.exists() || self.manifest().is_some_and(|manifest| manifest.split == Split::HeldOut) {
            return Ok(None);
        }
        let sibling = Self::open(&path)?;
        let belongs = match (self.manifest(), sibling.manifest()) {
            (Some(ours), Some(theirs)) => ours.id == theirs.id && theirs.split == Split::HeldOut,
            (None, None) => self.kinds == sibling.kinds,
            _ => bail!(
                "only one of {} and {} has a manifest, so they were not made together; remove or rewrite the second",
                self.path.display(),
                path.display()
            ),
        };
        ensure!(
            belongs,
            "{} does not belong to {}: its id or its columns differ; prepare the data again, or remove it",
            path.display(),
            self.path.display()
        );
        Ok(Some(sibling))
    }

    /// Every row once, in bounded memory. An error names the file and the row, counted from 1.
    pub fn stream(
        &self,
        kind: Kind,
        order: Order,
    ) -> Result<impl Iterator<Item = Result<Row>> + Send + use<>> {
        if !self.kinds.contains(&kind) {
            bail!("{} holds {} rows, not {kind} rows", self.path.display(), self.kinds[0]);
        }
        let rows: Box<dyn Iterator<Item = Result<Row>> + Send> = match order {
            Order::File => Box::new(self.read(kind, self.stretches(0..self.rows()))?),
            Order::Shuffled { seed, epoch } => Box::new(Shuffled::new(self, kind, seed, epoch)?),
        };
        Ok(rows)
    }

    /// Some consecutive rows, counted from 0.
    pub fn stretch(&self, kind: Kind, rows: Range<u64>) -> Result<impl Iterator<Item = Result<Row>> + use<>> {
        self.read(kind, self.stretches(rows))
    }

    /// Whether `rlhf-data` wrote it. A tool that edits the rows may copy the manifest along, but it
    /// signs the file with its own name.
    pub fn is_untouched(&self) -> bool {
        self.parquet.metadata().file_metadata().created_by() == Some(CREATED_BY)
    }

    /// The longest row and the largest id: from the manifest, else from one pass over the rows.
    pub fn survey(&self, kind: Kind) -> Result<Survey> {
        if let Some(manifest) =
            self.manifest().filter(|manifest| self.is_untouched() && manifest.kind == kind)
        {
            let &Manifest { longest_row, longest_row_index, largest_id, .. } = manifest;
            return Ok(Survey { longest_row, longest_row_index, largest_id });
        }
        let mut survey = Survey::default();
        for (index, row) in (0..).zip(self.stream(kind, Order::File)?) {
            survey.include(index, Survey::of(&row?));
        }
        Ok(survey)
    }

    pub(crate) fn group_starts(&self) -> &[u64] {
        &self.group_starts
    }

    /// The mean number of values in a row, over all columns. At least 1.
    pub(crate) fn values_per_row(&self) -> u64 {
        let columns = self.parquet.metadata().row_groups().iter().flat_map(|group| group.columns());
        let values = columns.fold(0u64, |sum, column| sum.saturating_add(column.num_values().unsigned_abs()));
        (values / self.rows()).max(1)
    }

    /// `rows`, cut where row groups end.
    pub(crate) fn stretches(&self, rows: Range<u64>) -> Vec<Stretch> {
        let groups = self.group_starts.array_windows().enumerate();
        groups
            .map(|(group, &[start, end])| Stretch { group, rows: start.max(rows.start)..end.min(rows.end) })
            .filter(|stretch| !stretch.rows.is_empty())
            .collect()
    }

    pub(crate) fn read(&self, kind: Kind, stretches: Vec<Stretch>) -> Result<Rows> {
        let schema = self.parquet.schema();
        let needed = decode::columns(schema, kind)?;
        Ok(Rows {
            file: self.clone(),
            kind,
            columns: if self.reads_other_columns { (0..schema.fields().len()).collect() } else { needed },
            batch_rows: (BATCH_VALUES / self.values_per_row()).clamp(1, 1024) as usize,
            stretches: stretches.into_iter(),
            rows: 0..0,
            reader: None,
            batch: None,
            next_in_batch: 0,
        })
    }
}

fn kinds_by_columns(parquet: &ParquetFile) -> Result<Vec<Kind>> {
    let names: Vec<&str> = parquet.schema().fields().iter().map(|field| field.name().as_str()).collect();
    Ok(if names.contains(&"chosen_ids") || names.contains(&"rejected_ids") {
        vec![Kind::Preference]
    } else if names.contains(&"input_ids") && (names.contains(&"labels") || !names.contains(&"prompt_ids")) {
        vec![Kind::Stepwise, Kind::Sft]
    } else if names.contains(&"prompt_ids") {
        vec![Kind::Prompts]
    } else {
        bail!(
            "it has no column `prompt_ids` or `input_ids`, only: {}; tokenize it with rlhf-data first",
            names.join(", ")
        )
    })
}

/// Consecutive rows within one row group, numbered from the file's start.
pub(crate) struct Stretch {
    group: usize,
    rows: Range<u64>,
}

/// The rows of some stretches, one stretch after another. It ends at its first error.
pub(crate) struct Rows {
    file: PreparedFile,
    kind: Kind,
    columns: Vec<usize>,
    batch_rows: usize,
    stretches: std::vec::IntoIter<Stretch>,
    /// What is left of the stretch being read.
    rows: Range<u64>,
    reader: Option<ParquetRecordBatchReader>,
    batch: Option<RecordBatch>,
    next_in_batch: usize,
}

impl Rows {
    fn enter(&mut self, stretch: Stretch) -> Result<()> {
        // The rows before it are decoded and dropped: the library's own skipping panics on a damaged page.
        self.next_in_batch = (stretch.rows.start - self.file.group_starts[stretch.group]) as usize;
        (self.rows, self.batch) = (stretch.rows, None);
        self.reader = Some(self.file.parquet.read(stretch.group, &self.columns, self.batch_rows)?);
        Ok(())
    }

    fn decode_next(&mut self) -> Result<Row> {
        loop {
            if let Some(batch) = &self.batch {
                if self.next_in_batch < batch.num_rows() {
                    self.next_in_batch += 1;
                    let json_columns =
                        self.file.manifest().map_or(&[][..], |manifest| &manifest.json_columns);
                    return decode::row(batch, self.next_in_batch - 1, self.kind, json_columns);
                }
                self.next_in_batch -= batch.num_rows();
            }
            let batch = self.reader.as_mut().and_then(Iterator::next);
            let batch = batch.context("the file is damaged: it has fewer rows than its footer says")?;
            self.batch = Some(batch.context("the file is damaged")?);
        }
    }
}

impl Iterator for Rows {
    type Item = Result<Row>;

    fn next(&mut self) -> Option<Result<Row>> {
        let entered =
            if self.rows.is_empty() { self.stretches.next().map(|next| self.enter(next))? } else { Ok(()) };
        let number = self.rows.next()? + 1;
        let row = entered.and_then(|()| self.decode_next());
        if row.is_err() {
            (self.rows, self.stretches) = Default::default();
        }
        Some(row.with_context(|| format!("{}, row {number}", self.file.path.display())))
    }
}
