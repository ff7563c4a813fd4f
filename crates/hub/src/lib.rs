//! Turns the name of a model or a dataset into local files.
//!
//! A [`Repo`] is a local folder or a repository on the Hugging Face hub, whose files are downloaded
//! on demand into the cache that Python uses. `HF_HOME`, `HF_HUB_CACHE`, `HF_TOKEN`, `HF_ENDPOINT`
//! and `HF_HUB_OFFLINE` mean what they mean there.
//!
//! A model's cached files are used without asking the hub, so a warm start costs no round trip.
//! A [`Dataset`] is listed afresh, and falls back to the cache when the hub cannot be reached.

mod cache;
mod dataset;
mod model;
mod remote;

pub use dataset::Dataset;
pub use model::{ADAPTER_CONFIG, MERGED_CONFIG, Repo};
pub use remote::Unreachable;
