//! Text to token ids and back, with the results that `transformers` gives.
//!
//! [`Tokenizer::load`] reads a model's `tokenizer.json`, or builds the same from `vocab.txt` or from
//! `vocab.json` and `merges.txt`. Truncation and padding saved in those files are never applied.

mod definition;
mod seam;
mod settings;
mod tokenizer;

pub use tokenizer::{SpecialIds, Tokenizer};
