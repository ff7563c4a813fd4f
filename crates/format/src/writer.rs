//! Writing a prepared file: row groups are encoded on any thread, appended in order, and the file
//! takes its name only once it is whole and on disk.

use std::fs::File;
use std::io::BufWriter;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use arrow::array::{ArrayRef, Int32Array, ListArray, StringArray};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_writer::{
    ArrowColumnChunk, ArrowRowGroupWriterFactory, ArrowWriterOptions, compute_leaves,
};
use parquet::basic::{Compression, Encoding};
use parquet::file::metadata::KeyValue;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use parquet::file::writer::SerializedFileWriter;
use serde_json::Value;

use crate::{CellType, Draft, Kind, Manifest, Row, Survey, manifest};

pub(crate) const CREATED_BY: &str = "rlhf-data";

/// A file being written under a hidden name. Dropping it removes that file.
pub struct Writer {
    parquet: SerializedFileWriter<BufWriter<File>>,
    encoder: Encoder,
    file: Draft,
    rows: u64,
    survey: Survey,
}

/// Turns rows into row groups for its [`Writer`].
#[derive(Clone)]
pub struct Encoder {
    schema: SchemaRef,
    others: Arc<[(String, CellType)]>,
    factory: Arc<ArrowRowGroupWriterFactory>,
}

/// Encoded rows, ready to append.
pub struct RowGroup {
    columns: Vec<ArrowColumnChunk>,
    rows: u64,
    survey: Survey,
}

impl Writer {
    /// `with_target` says whether a prompts file has the optional `target` column, and `others`
    /// which of its rows' other columns.
    pub fn create(path: &Path, kind: Kind, with_target: bool, others: &[(String, CellType)]) -> Result<Self> {
        let all = kind.schema();
        let fields = all.fields().iter().filter(|field| with_target || !field.is_nullable());
        let other = |(name, cells): &(String, CellType)| {
            Arc::new(Field::new(name, cells.array([].iter()).data_type().clone(), true))
        };
        let schema =
            Arc::new(Schema::new(fields.cloned().chain(others.iter().map(other)).collect::<Vec<_>>()));
        let (draft, file) = Draft::create(path, ".rlhf-data-")?;
        // With an Arrow schema stored, pyarrow would show that schema's metadata and not the manifest.
        let options =
            ArrowWriterOptions::new().with_properties(properties(&schema)).with_skip_arrow_metadata(true);
        let arrow = ArrowWriter::try_new_with_options(
            BufWriter::with_capacity(1 << 18, file),
            schema.clone(),
            options,
        )?;
        let (parquet, factory) = arrow.into_serialized_writer()?;
        Ok(Self {
            parquet,
            encoder: Encoder { schema, others: others.into(), factory: Arc::new(factory) },
            file: draft,
            rows: 0,
            survey: Survey::default(),
        })
    }

    pub fn encoder(&self) -> Encoder {
        self.encoder.clone()
    }

    pub fn append(&mut self, group: RowGroup) -> Result<()> {
        self.survey.include(self.rows, group.survey);
        self.rows += group.rows;
        let written = self.parquet.next_row_group().and_then(|mut writer| {
            group.columns.into_iter().try_for_each(|column| column.append_to_row_group(&mut writer))?;
            writer.close()
        });
        written.map(drop).with_context(|| self.file.cannot_write())
    }

    /// Stores `manifest`, with its longest row, largest id and JSON columns taken from the rows appended.
    pub fn finish(mut self, manifest: Manifest) -> Result<Draft> {
        let Survey { longest_row, longest_row_index, largest_id } = self.survey;
        let as_json = self.encoder.others.iter().filter(|(_, cells)| *cells == CellType::Json);
        let json_columns = as_json.map(|(name, _)| name.clone()).collect();
        let json = serde_json::to_string(&Manifest {
            longest_row,
            longest_row_index,
            largest_id,
            json_columns,
            ..manifest
        })?;
        self.parquet.append_key_value_metadata(KeyValue::new(manifest::KEY.into(), json));
        self.finish_bare()
    }

    /// With no manifest.
    pub fn finish_bare(self) -> Result<Draft> {
        let synced = || -> Result<()> { Ok(self.parquet.into_inner()?.into_inner()?.sync_all()?) };
        synced().with_context(|| self.file.cannot_write())?;
        Ok(self.file)
    }
}

impl Encoder {
    pub fn encode(&self, rows: &[Row]) -> Result<RowGroup> {
        let mut columns = Vec::new();
        // The row group's index only matters to encryption.
        for (field, mut writer) in self.schema.fields().iter().zip(self.factory.create_column_writers(0)?) {
            let array = match self.others.iter().find(|(name, _)| name == field.name()) {
                Some((name, cells)) => cells.array(rows.iter().map(|row| match row {
                    Row::Prompt(row) => row.other_columns.get(name).unwrap_or(&Value::Null),
                    _ => &Value::Null,
                })),
                None => column(field, rows)?,
            };
            for leaf in compute_leaves(field, &array)? {
                writer.write(&leaf)?;
            }
            columns.push(writer.close()?);
        }
        let mut survey = Survey::default();
        (0..).zip(rows).for_each(|(index, row)| survey.include(index, Survey::of(row)));
        Ok(RowGroup { columns, rows: rows.len() as u64, survey })
    }
}

fn column(field: &Field, rows: &[Row]) -> Result<ArrayRef> {
    let name = field.name().as_str();
    let DataType::List(item) = field.data_type() else {
        let texts = rows.iter().map(|row| match (name, row) {
            ("prompt", Row::Prompt(row)) => Ok(Some(row.prompt.as_deref().unwrap_or_default())),
            ("target", Row::Prompt(row)) => Ok(row.target.as_deref()),
            _ => bail!("a row has no `{name}`"),
        });
        return Ok(Arc::new(texts.collect::<Result<StringArray>>()?));
    };
    let mut values: Vec<i32> = Vec::with_capacity(rows.iter().map(Row::length).sum());
    let mut offsets = vec![0];
    for row in rows {
        let mut add_ids = |ids: &[u32]| values.extend(ids.iter().map(|id| id.cast_signed()));
        match (name, row) {
            ("prompt_ids", Row::Prompt(row)) => add_ids(&row.prompt_ids),
            ("prompt_ids", Row::Preference(row)) => add_ids(&row.prompt_ids),
            ("chosen_ids", Row::Preference(row)) => add_ids(&row.chosen_ids),
            ("rejected_ids", Row::Preference(row)) => add_ids(&row.rejected_ids),
            ("input_ids", Row::Labelled(row)) => add_ids(&row.input_ids),
            ("labels", Row::Labelled(row)) => values.extend_from_slice(&row.labels),
            ("attention_mask", Row::Labelled(row)) => values.resize(values.len() + row.input_ids.len(), 1),
            _ => bail!("a row has no `{name}`"),
        }
        offsets.push(i32::try_from(values.len()).context("too many tokens for one row group")?);
    }
    let values = Arc::new(Int32Array::from(values));
    Ok(Arc::new(ListArray::try_new(item.clone(), OffsetBuffer::new(offsets.into()), values, None)?))
}

fn properties(schema: &Schema) -> WriterProperties {
    let mut properties = WriterProperties::builder()
        .set_created_by(CREATED_BY.into())
        .set_statistics_enabled(EnabledStatistics::None)
        .set_dictionary_enabled(false)
        .set_write_batch_size(16 * 1024)
        // Bit-packing takes an id to about two bytes and a run to nothing, faster than a compressor.
        .set_encoding(Encoding::DELTA_BINARY_PACKED);
    for field in schema.fields().iter().filter(|field| !field.data_type().is_nested()) {
        let name = field.name().as_str();
        properties = properties
            .set_column_encoding(name.into(), Encoding::PLAIN)
            .set_column_compression(name.into(), Compression::SNAPPY);
    }
    properties.build()
}
