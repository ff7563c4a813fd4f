//! One Parquet file of prepared data, which is all of it or a shard.

use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use crate::writer::CREATED_BY;
use crate::{Kind, Manifest, ParquetFile, Split, decode, held_out_path, manifest};

pub(crate) struct Part {
    pub path: PathBuf,
    pub parquet: ParquetFile,
    pub manifest: Option<Manifest>,
    /// The manifest's kind or, without one, those that the columns allow. Never empty.
    pub kinds: Vec<Kind>,
}

impl Part {
    /// Checks its manifest and columns.
    pub fn open(path: &Path) -> Result<Self> {
        Self::load(path).with_context(|| format!("cannot read {}", path.display()))
    }

    fn load(path: &Path) -> Result<Self> {
        ensure!(!path.is_dir(), "it is a folder; name a Parquet file");
        let parquet = ParquetFile::new(File::open(path)?)?;
        let pairs = parquet.metadata().file_metadata().key_value_metadata();
        let json = pairs.into_iter().flatten().find(|pair| pair.key == manifest::KEY);
        let manifest = json.and_then(|pair| pair.value.as_deref()).map(Manifest::parse).transpose()?;
        let is_shard = manifest.as_ref().is_some_and(|manifest| manifest.shard.is_some());
        ensure!(is_shard || parquet.group_rows().any(|rows| rows > 0), "it has no rows");
        let kinds = match &manifest {
            Some(manifest) => vec![manifest.kind],
            None => kinds_by_columns(&parquet)?,
        };
        decode::columns(parquet.schema(), kinds[0])?;
        Ok(Self { path: path.into(), parquet, manifest, kinds })
    }

    pub fn rows(&self) -> u64 {
        self.parquet.group_rows().sum()
    }

    pub fn is_untouched(&self) -> bool {
        self.parquet.metadata().file_metadata().created_by() == Some(CREATED_BY)
    }

    pub fn is_marked_held_out(&self) -> bool {
        self.manifest.as_ref().is_some_and(|manifest| manifest.split == Split::HeldOut)
    }

    /// Its held-out sibling, if there is one. A sibling that was made with other rows is an error.
    pub fn sibling(&self) -> Result<Option<Self>> {
        let path = held_out_path(&self.path);
        if !path.exists() || self.is_marked_held_out() {
            return Ok(None);
        }
        let (sibling, own, its) = (Self::open(&path)?, self.path.display(), path.display());
        let belongs = match (&self.manifest, &sibling.manifest) {
            (Some(ours), Some(theirs)) => ours.id == theirs.id && theirs.split == Split::HeldOut,
            (None, None) => self.kinds == sibling.kinds,
            _ => bail!(
                "only one of {own} and {its} has a manifest, so they were not made together; remove or rewrite the second"
            ),
        };
        ensure!(
            belongs,
            "{its} does not belong to {own}: its id or its columns differ; prepare the data again, or remove it"
        );
        Ok(Some(sibling))
    }

    /// For each row group, the mean number of values that a row has in `columns`. At least 1.
    pub fn values_per_row(&self, columns: &[usize]) -> impl Iterator<Item = u64> {
        self.parquet.metadata().row_groups().iter().map(|group| {
            let leaves = group.columns().iter().enumerate();
            let read =
                leaves.filter(|(leaf, _)| columns.contains(&group.schema_descr().get_column_root_idx(*leaf)));
            let values =
                read.fold(0u64, |sum, (_, leaf)| sum.saturating_add(leaf.num_values().unsigned_abs()));
            (values / group.num_rows().unsigned_abs().max(1)).max(1)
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
