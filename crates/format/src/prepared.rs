//! Reading prepared data: one file, or several shards as one.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, ensure};

use crate::part::Part;
use crate::rows::{self, Group, Rows, Share, Slot};
use crate::shuffle::Shuffled;
use crate::{Kind, Manifest, Row, Survey, shards};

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
    /// Never empty.
    parts: Arc<[Arc<Part>]>,
    manifest: Option<Arc<Manifest>>,
    rows: u64,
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
    /// Opens a file, or a folder or glob of all the shards of one, and checks manifests and columns. Rows are
    /// checked as they are read.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let parts = shards::parts(path)?;
        let file = Self::of(path, shards::joint_manifest(&parts), parts);
        ensure!(file.rows > 0, "the shards in {} have no rows", path.display());
        Ok(file)
    }

    /// Opens one file, also if it is a shard, which may have no rows.
    pub fn open_one(path: &Path) -> Result<Self> {
        Part::open(path).map(|part| Self::of(path, part.manifest.clone(), vec![part]))
    }

    fn of(path: &Path, manifest: Option<Manifest>, parts: Vec<Part>) -> Self {
        let rows = parts.iter().fold(0u64, |sum, part| sum.saturating_add(part.rows()));
        let (parts, manifest) = (parts.into_iter().map(Arc::new).collect(), manifest.map(Arc::new));
        Self { path: path.into(), parts, manifest, rows, reads_other_columns: false }
    }

    /// The same file, whose prompt rows also hold the columns that their kind does not name.
    pub fn with_other_columns(&self) -> Self {
        Self { reads_other_columns: true, ..self.clone() }
    }

    /// As it was named.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// In the order of their rows.
    pub fn files(&self) -> impl ExactSizeIterator<Item = &Path> {
        self.parts.iter().map(|part| &*part.path)
    }

    /// `None` for a file that another program wrote.
    pub fn manifest(&self) -> Option<&Manifest> {
        self.manifest.as_deref()
    }

    /// The manifest's kind or, without one, the kinds that the columns allow. Never empty.
    pub fn kinds(&self) -> Vec<Kind> {
        self.parts[0].kinds.clone()
    }

    pub fn has_column(&self, name: &str) -> bool {
        self.parts.iter().any(|part| part.parquet.schema().column_with_name(name).is_some())
    }

    pub fn rows(&self) -> u64 {
        self.rows
    }

    /// The file and the row there, counted from 1, for a message about a row that is counted from 0.
    pub fn place(&self, mut row: u64) -> String {
        let has_it = |part: &&Arc<Part>| row.checked_sub(part.rows()).inspect(|&rest| row = rest).is_none();
        let path = self.parts.iter().find(has_it).map_or(&*self.path, |part| &part.path);
        format!("row {} of {}", row + 1, path.display())
    }

    /// The held-out siblings, if there are any. A sibling that was made with other rows is an error.
    pub fn held_out(&self) -> Result<Option<Self>> {
        let siblings: Vec<_> =
            self.parts.iter().filter_map(|part| part.sibling().transpose()).collect::<Result<_>>()?;
        let Some(Part { path, manifest, .. }) = siblings.first() else { return Ok(None) };
        Ok(Some(Self::of(&path.clone(), manifest.clone(), siblings)))
    }

    /// Every row once, in bounded memory. An error names the file and the row, counted from 1.
    pub fn stream(
        &self,
        kind: Kind,
        order: Order,
    ) -> Result<impl Iterator<Item = Result<Row>> + Send + use<>> {
        Ok(self.stream_share(kind, order, Share::ALL)?.filter_map(Result::transpose))
    }

    /// Likewise, with `None` in place of each row that another share reads.
    pub fn stream_share(
        &self,
        kind: Kind,
        order: Order,
        share: Share,
    ) -> Result<impl Iterator<Item = Result<Option<Row>>> + Send + use<>> {
        let groups = self.groups(kind, share)?;
        let slots: Box<dyn Iterator<Item = Result<Slot>> + Send> = match order {
            Order::File => Box::new(Rows::new(kind, rows::stretches(&groups, 0..self.rows))),
            Order::Shuffled { seed, epoch } => Box::new(Shuffled::new(&groups, kind, seed, epoch)),
        };
        Ok(slots.map(|slot| Ok(slot?.row)))
    }

    /// Some consecutive rows, counted from 0.
    pub fn stretch(&self, kind: Kind, rows: Range<u64>) -> Result<impl Iterator<Item = Result<Row>> + use<>> {
        let slots = Rows::new(kind, rows::stretches(&self.groups(kind, Share::ALL)?, rows));
        Ok(slots.filter_map(|slot| slot.map(|slot| slot.row).transpose()))
    }

    fn groups(&self, kind: Kind, share: Share) -> Result<Vec<Arc<Group>>> {
        let kinds = self.kinds();
        ensure!(kinds.contains(&kind), "{} holds {} rows, not {kind} rows", self.path.display(), kinds[0]);
        rows::groups(&self.parts, kind, self.reads_other_columns, share)
    }

    /// Whether `rlhf-data` wrote it. A tool that edits the rows may copy the manifest along, but it
    /// signs the file with its own name.
    pub fn is_untouched(&self) -> bool {
        self.parts.iter().all(|part| part.is_untouched())
    }

    /// The longest row and the largest id: from the manifest, else from one pass over the rows.
    pub fn survey(&self, kind: Kind) -> Result<Survey> {
        if let Some(manifest) =
            self.manifest().filter(|manifest| self.is_untouched() && manifest.kind == kind)
        {
            return Ok(manifest.survey());
        }
        let mut survey = Survey::default();
        for (index, row) in (0..).zip(self.stream(kind, Order::File)?) {
            survey.include(index, Survey::of(&row?));
        }
        Ok(survey)
    }
}
