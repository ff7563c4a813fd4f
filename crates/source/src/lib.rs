//! Turns any input into chunks of records.
//!
//! [`locate`] finds the files that an `--input` names. [`Input::read`] cuts them into [`Chunk`]s, which
//! is cheap and runs on one thread. [`Chunk::visit`] does the decoding and may run on any. Whatever the
//! format, a [`Record`] holds plain [`Value`]s that borrow their text from the chunk.

mod chunk;
mod filter;
mod input;
mod json;
mod locate;
mod parquet;
mod record;
mod splits;

pub use chunk::{Chunk, Selection};
pub use input::Input;
pub use locate::{hub_input, locate};
pub use record::{Record, Value};
pub use splits::Wanted;
