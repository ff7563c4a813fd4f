//! Model families, their heads, loading, saving and generation.
//!
//! A [`Model`] is only a description: where each parameter lies and which operations use it. The numbers
//! are separate [`rlhf_ops::Weights`], so one description serves a policy and its reference.

mod checkpoint;
mod family;
mod generate;
mod head;
mod lora;
mod model;
mod plan;
mod shape;
mod stack;
mod trunk;

pub use checkpoint::{Stored, Unwritten, WEIGHTS_FILE, Written, write_tensors};
pub use generate::{Prompt, Response, Sampler, States};
pub use head::{Head, Task, ValueHead};
pub use lora::Lora;
pub use model::Model;
pub use plan::Trained;
pub use shape::Shape;
pub use trunk::{HostTrunk, Trunk};
