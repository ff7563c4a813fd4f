//! Parquet files read and written with none of the project's code.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, ListArray, RecordBatch};
use arrow::datatypes::{Int32Type, Int64Type};
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use serde_json::Value;

/// A whole prepared file.
pub struct Table {
    pub batches: Vec<RecordBatch>,
    /// Null if the file has none.
    pub manifest: Value,
}

impl Table {
    #[track_caller]
    pub fn read(path: impl AsRef<Path>) -> Self {
        let builder = ParquetRecordBatchReaderBuilder::try_new(File::open(path).unwrap()).unwrap();
        let pairs = builder.metadata().file_metadata().key_value_metadata();
        let json =
            pairs.into_iter().flatten().find(|pair| pair.key == "rlhf").and_then(|pair| pair.value.clone());
        let manifest = json.map_or(Value::Null, |json| serde_json::from_str(&json).unwrap());
        Self { batches: builder.build().unwrap().map(Result::unwrap).collect(), manifest }
    }

    pub fn rows(&self) -> usize {
        self.batches.iter().map(RecordBatch::num_rows).sum()
    }

    /// A `list<int32>` column.
    pub fn lists(&self, name: &str) -> Vec<Vec<i32>> {
        let lists = self.batches.iter().flat_map(|batch| batch[name].as_list::<i32>().iter());
        lists.map(|list| list.unwrap().as_primitive::<Int32Type>().values().to_vec()).collect()
    }

    pub fn texts(&self, name: &str) -> Vec<String> {
        let texts = self.batches.iter().flat_map(|batch| batch[name].as_string::<i32>().iter());
        texts.map(|text| text.unwrap().to_owned()).collect()
    }
}

/// A `list<int64>` column, which is what Python writes by default.
pub fn int_lists<L: AsRef<[i64]>>(rows: impl IntoIterator<Item = L>) -> ArrayRef {
    let rows = rows.into_iter().map(|row| Some(row.as_ref().iter().copied().map(Some).collect::<Vec<_>>()));
    Arc::new(ListArray::from_iter_primitive::<Int64Type, _, _>(rows))
}

/// Writes a file with no manifest.
pub fn write_parquet(path: impl AsRef<Path>, columns: &[(&str, ArrayRef)]) {
    let batch = RecordBatch::try_from_iter(columns.iter().cloned()).unwrap();
    let mut writer = ArrowWriter::try_new(File::create(path).unwrap(), batch.schema(), None).unwrap();
    writer.write(&batch).unwrap();
    writer.close().unwrap();
}
