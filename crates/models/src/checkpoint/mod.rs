//! Weights on disk, as `transformers` stores them.

mod load;
mod save;
mod stored;
mod write;

pub use stored::Stored;
pub use write::{Unwritten, write_tensors};

pub const WEIGHTS_FILE: &str = "model.safetensors";
