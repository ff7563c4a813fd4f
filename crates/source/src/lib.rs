//! Turns any input into chunks of records.
//!
//! [`locate`] finds the files that an `--input` names. [`Input::read`] cuts them into [`Chunk`]s, which
//! is cheap and runs on one thread. [`Chunk::visit`] does the decoding and may run on any. Whatever the
//! format, a [`Record`] holds plain [`Value`]s that borrow their text from the chunk, and finds them by
//! the [`Role`] that they play.

mod chunk;
mod columnar;
mod delimited;
mod detect;
mod document;
mod field;
mod filter;
mod input;
mod json;
mod lines;
mod locate;
mod record;
mod selection;
mod splits;
mod template;
mod value;

pub use chunk::{Chunk, Visit};
pub use field::Field;
pub use input::Input;
pub use locate::{hub_input, is_collection, locate};
pub use record::Record;
pub use selection::{Request, Role, Selection};
pub use splits::Wanted;
pub use value::Value;

/// The most bytes of one row of JSON or CSV.
const LONGEST_ROW: usize = 64 << 20;
/// About how many bytes of rows a chunk holds.
const CHUNK_BYTES: usize = 512 << 10;
const NOT_UTF8: &str = "it is not UTF-8 text; save the file as UTF-8";
