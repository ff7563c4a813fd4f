//! Where `generate` and `score` put their rows: standard output, or a file of JSON Lines or Parquet.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use arrow::datatypes::{DataType, Field, Schema, SchemaRef};
use arrow::json::ReaderBuilder;
use clap::Args;
use parquet::arrow::ArrowWriter;
use rlhf_format::{Draft, json_for_terminal};
use serde_json::Value;

#[derive(Args)]
pub struct OutputOptions {
    /// Write to this file: Parquet if it ends in .parquet, else JSON Lines [default: standard output]
    #[arg(id = "results", long = "out", value_name = "FILE")]
    pub out: Option<PathBuf>,
    /// Overwrite that file
    #[arg(long)]
    force: bool,
}

pub struct Output {
    sink: Sink,
    draft: Option<Draft>,
}

enum Sink {
    Standard,
    Lines(BufWriter<File>),
    Parquet(Box<ArrowWriter<File>>, SchemaRef),
}

impl Output {
    /// Every row has these `columns`.
    pub fn create(options: &OutputOptions, columns: Vec<(&str, DataType)>) -> Result<Self> {
        let Some(path) = &options.out else { return Ok(Self { sink: Sink::Standard, draft: None }) };
        ensure!(!path.is_dir(), "{} is a folder; --out names a file", path.display());
        ensure!(
            options.force || !path.exists(),
            "{} already exists; choose another --out, or add --force to replace it",
            path.display()
        );
        let (draft, file) = Draft::create(path, ".rlhf-train-")?;
        let sink = if path.extension().is_some_and(|ending| ending == "parquet") {
            let schema = Arc::new(Schema::new(Vec::from_iter(
                columns.into_iter().map(|(name, kind)| Field::new(name, kind, true)),
            )));
            Sink::Parquet(Box::new(ArrowWriter::try_new(file, schema.clone(), None)?), schema)
        } else {
            Sink::Lines(BufWriter::new(file))
        };
        Ok(Self { sink, draft: Some(draft) })
    }

    /// Says whether anyone is still reading.
    pub fn push(&mut self, rows: &[Value]) -> Result<bool> {
        match &mut self.sink {
            Sink::Standard => {
                match rows
                    .iter()
                    .try_for_each(|row| writeln!(io::stdout(), "{}", json_for_terminal(&row.to_string())))
                {
                    Err(error) if error.kind() == io::ErrorKind::BrokenPipe => return Ok(false),
                    written => written.context("cannot write to standard output")?,
                }
            }
            Sink::Lines(file) => {
                rows.iter().try_for_each(|row| writeln!(file, "{row}")).context("cannot write --out")?
            }
            Sink::Parquet(writer, schema) => {
                let mut decoder = ReaderBuilder::new(schema.clone()).build_decoder()?;
                decoder.serialize(rows)?;
                decoder
                    .flush()?
                    .map_or(Ok(()), |batch| writer.write(&batch))
                    .context("cannot write --out")?;
            }
        }
        Ok(true)
    }

    /// Only now does a file take its name.
    pub fn finish(self) -> Result<()> {
        let Some(draft) = self.draft else { return Ok(()) };
        let finished = match self.sink {
            Sink::Standard => Ok(()),
            Sink::Lines(mut file) => file.flush().map_err(anyhow::Error::from),
            Sink::Parquet(writer, _) => writer.close().map(drop).map_err(Into::into),
        };
        finished.with_context(|| draft.cannot_write())?;
        draft.publish()
    }
}
