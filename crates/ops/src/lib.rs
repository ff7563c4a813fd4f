//! The tape, parameters, fused operations and optimizers.
//!
//! A batch is a [`Forest`] of token segments with no padding, and every activation is a plain
//! `[tokens, width]` matrix. Operations run on a [`Tape`], which remembers a hand-written backward
//! step for each; running those steps adds into flat [`Gradients`] that mirror the [`Weights`].
//!
//! Each operation is one folder: `mod.rs` says what it computes and records it, `cpu.rs` is the form for a
//! CPU, `cuda.rs` launches `kernels.cu` on a GPU, and `reference.rs` is the same thing in stock candle,
//! which [`check`] holds both to.
//!
//! Work is cut by shape, never by thread count, and partial sums are added in index order, so results
//! repeat bit for bit on one kind of machine.

pub mod activation;
pub mod adapter;
mod array;
pub mod attention;
mod cache;
pub mod check;
pub mod cluster;
mod cpu;
pub mod cuda;
mod device;
pub mod embedding;
pub mod flops;
mod forest;
mod gradients;
mod layout;
pub mod linear;
mod machine;
pub mod norm;
pub mod optimizer;
pub mod rearrange;
pub mod rotary;
mod storage;
mod tape;
pub mod vocabulary;
mod weights;

pub use array::Array;
pub use cache::{Cache, LayerCache};
pub use cpu::bf16::Instruction as Bf16Instruction;
pub use device::{Device, Precision};
pub use forest::{Forest, SegmentId, Split};
pub use gradients::Gradients;
pub use layout::{Entry, Layout, Param};
pub use machine::start_threads;
pub use tape::{Tape, Value};
pub use weights::Weights;
