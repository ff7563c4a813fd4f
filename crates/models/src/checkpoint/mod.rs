//! Weights on disk, as `transformers` stores them.

mod adapter;
mod load;
mod save;
mod stored;
mod write;

pub(crate) use load::Source;
pub use stored::Stored;
pub use write::{Unwritten, Written, write_tensors};

pub const WEIGHTS_FILE: &str = "model.safetensors";
