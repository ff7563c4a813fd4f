//! The prepared file: all that `rlhf-data` and `rlhf-train` share.
//!
//! It is ordinary Parquet whose columns depend on its [`Kind`], with a JSON [`Manifest`] in its
//! metadata. [`Writer`] makes one atomically. [`PreparedFile`] reads one, also when another program
//! wrote it, as checked [`Row`]s in bounded memory. `docs/file-format.md` describes the format.
//!
//! How both programs print and end ([`say`], [`note`], [`exit_code`]) lives here too.

mod cell;
mod completions;
mod decode;
mod draft;
mod kind;
mod manifest;
mod parquet_file;
mod part;
mod prepared;
mod row;
mod rows;
mod shards;
mod shuffle;
mod terminal;
mod writer;

pub use cell::CellType;
pub use completions::Completions;
pub use draft::{Draft, cannot_write, folder_of, sync};
pub use kind::Kind;
pub use manifest::{Counts, FORMAT_VERSION, Manifest, Recipe, Shard, Source, SpecialIds, Split};
pub use parquet_file::{ParquetFile, type_name};
pub use prepared::{Order, PreparedFile, held_out_path};
pub use row::{IGNORE, LabelledRow, PreferenceRow, PromptRow, Row, Survey};
pub use rows::Share;
pub use shards::{is_glob, matching};
pub use terminal::{
    UsageError, exit_code, fall_silent, json_for_terminal, note, print, printable, report_failure, say,
    shell_word, unescaped,
};
pub use writer::{Encoder, RowGroup, Writer};
