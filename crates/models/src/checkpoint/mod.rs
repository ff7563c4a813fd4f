//! Weights on disk, as `transformers` stores them.

mod load;
mod save;

const WEIGHTS_FILE: &str = "model.safetensors";
