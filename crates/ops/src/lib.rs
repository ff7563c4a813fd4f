//! The tape, parameters, fused operations and optimizers.
//!
//! A batch is a [`Forest`] of token segments with no padding, and every activation is a plain
//! `[tokens, width]` matrix. Operations run on a [`Tape`], which remembers a hand-written backward
//! step for each; running those steps adds into flat [`Gradients`] that mirror the [`Weights`].
//!
//! Each operation is one folder: `mod.rs` says what it computes and records it, `cpu.rs` is the fast
//! form, and `reference.rs` is the same thing in stock candle, which the tests hold it to.
//!
//! Work is cut by shape, never by thread count, and partial sums are added in index order, so results
//! repeat bit for bit on one kind of machine.

pub mod activation;
pub mod attention;
mod cache;
mod cpu;
pub mod embedding;
pub mod flops;
mod forest;
pub mod linear;
mod machine;
pub mod norm;
pub mod optimizer;
pub mod select;
mod tape;
pub mod vocabulary;
mod weights;

pub use cache::{Cache, LayerCache};
pub use forest::{Forest, SegmentId};
pub use machine::{Allocator, start_threads};
pub use tape::{Tape, Value};
pub use weights::{Entry, Gradients, Layout, Param, Weights};
