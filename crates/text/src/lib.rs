//! Text to token ids and back, with the results that `transformers` gives.
//!
//! [`Tokenizer::load`] reads a model's `tokenizer.json`, or builds the same from `vocab.txt` or from
//! `vocab.json` and `merges.txt`. Truncation and padding saved in those files are never applied.
//! [`ChatTemplate`] renders messages as the text that a chat model was trained on, and [`Chat`] finds
//! the answers in it.

mod chat;
mod definition;
mod message;
mod older;
mod pieces;
mod python;
mod seam;
mod settings;
mod steps;
mod template;
mod tokenizer;

pub use chat::{Chat, Rendered, Turn};
pub use message::{Call, Message, Speaker};
pub use steps::StepLayout;
pub use template::ChatTemplate;
pub use tokenizer::{SpecialIds, Tokenizer};
