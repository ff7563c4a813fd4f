//! Any Parquet file, opened once and read from many places.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result, ensure};
use arrow::datatypes::{DataType, SchemaRef};
use bytes::Bytes;
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReader, ParquetRecordBatchReaderBuilder,
};
use parquet::file::metadata::ParquetMetaData;
use parquet::file::reader::{ChunkReader, Length};

const MAGIC: &[u8] = b"PAR1";

/// Clones share the open file, so they keep reading it if its path is replaced.
#[derive(Clone)]
pub struct ParquetFile {
    file: Cursor,
    metadata: ArrowReaderMetadata,
}

impl ParquetFile {
    /// Reads the footer. An error says what is wrong with "it", for the caller to name the file.
    pub fn new(file: File) -> Result<Self> {
        let length = file.metadata()?.len();
        ensure!(length > 0, "it is empty");
        let file = Cursor { file: Arc::new(Mutex::new(file)), length, position: 0 };
        let has_magic = |at| file.get_bytes(at, MAGIC.len()).is_ok_and(|bytes| bytes == MAGIC);
        ensure!(has_magic(0), "it is not a Parquet file");
        ensure!(
            length > 8 && has_magic(length - 4),
            "it is cut off: its Parquet footer is missing; copy or write it again"
        );
        // Without the writer's Arrow hints, large, view and dictionary types all read as the plain ones.
        let options = ArrowReaderOptions::new().with_skip_arrow_metadata(true);
        let metadata = ArrowReaderMetadata::load(&file, options).context("its Parquet footer is damaged")?;
        let groups = metadata.metadata().row_groups();
        let rows = groups.iter().try_fold(0i64, |sum, group| sum.checked_add(group.num_rows()));
        ensure!(
            rows.is_some() && groups.iter().all(|group| group.num_rows() >= 0),
            "its Parquet footer is damaged"
        );
        Ok(Self { file, metadata })
    }

    pub fn schema(&self) -> &SchemaRef {
        self.metadata.schema()
    }

    pub fn metadata(&self) -> &ParquetMetaData {
        self.metadata.metadata()
    }

    /// The number of rows in each row group.
    pub fn group_rows(&self) -> impl Iterator<Item = u64> {
        self.metadata().row_groups().iter().map(|group| group.num_rows().cast_unsigned())
    }

    /// Reads some top-level `columns` of one row group.
    pub fn read(
        &self,
        group: usize,
        columns: &[usize],
        batch_rows: usize,
    ) -> Result<ParquetRecordBatchReader> {
        let mask = ProjectionMask::roots(self.metadata.parquet_schema(), columns.iter().copied());
        let builder =
            ParquetRecordBatchReaderBuilder::new_with_metadata(self.file.clone(), self.metadata.clone())
                .with_row_groups(vec![group])
                .with_projection(mask)
                .with_batch_size(batch_rows);
        Ok(builder.build()?)
    }
}

/// A column's type in the words that messages use.
pub fn type_name(data_type: &DataType) -> String {
    match data_type {
        DataType::Utf8 => "text".into(),
        DataType::Binary => "bytes".into(),
        DataType::Struct(_) => "an object".into(),
        DataType::List(item) => format!("a list of {}", type_name(item.data_type())),
        other => other.to_string().to_lowercase(),
    }
}

/// A position of its own in a shared file. Clones of a `File` would all move one position.
#[derive(Clone)]
struct Cursor {
    file: Arc<Mutex<File>>,
    length: u64,
    position: u64,
}

impl Read for Cursor {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut file = self.file.lock().unwrap_or_else(PoisonError::into_inner);
        file.seek(SeekFrom::Start(self.position))?;
        let count = file.read(buffer)?;
        self.position += count as u64;
        Ok(count)
    }
}

impl Length for Cursor {
    fn len(&self) -> u64 {
        self.length
    }
}

impl ChunkReader for Cursor {
    type T = BufReader<Cursor>;

    fn get_read(&self, position: u64) -> parquet::errors::Result<Self::T> {
        Ok(BufReader::new(Self { position, ..self.clone() }))
    }

    fn get_bytes(&self, position: u64, count: usize) -> parquet::errors::Result<Bytes> {
        if count as u64 > self.length.saturating_sub(position) {
            return Err(io::Error::from(io::ErrorKind::UnexpectedEof).into());
        }
        let mut bytes = vec![0; count];
        Self { position, ..self.clone() }.read_exact(&mut bytes)?;
        Ok(bytes.into())
    }
}
