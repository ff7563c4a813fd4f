//! `rlhf-train`: trains a language model on a prepared file.
//!
//! `settings` layers the defaults, a preset, a config and the flags. `job` opens the data and the
//! model and checks that they fit. `trainer` is the one loop; it knows no method. A `method` turns
//! batches into gradients, and knows no model family.

mod batch;
mod data;
mod job;
mod memory;
mod method;
mod report;
mod reward;
mod run_folder;
mod schedule;
mod settings;
mod trainer;

use anyhow::Result;
use clap::ArgMatches;

use crate::method::{Dpo, MethodName, Ppo, Prm};
pub use crate::settings::{command, config_schema};

/// Does what the arguments of [`command`] ask.
pub fn run(arguments: &ArgMatches) -> Result<()> {
    let (settings, file) = settings::resolve(arguments)?;
    rlhf_ops::start_threads(settings.run.threads.map_or(0, usize::from))?;
    match settings.method() {
        MethodName::Ppo => trainer::train::<Ppo>(settings, file),
        MethodName::Dpo => trainer::train::<Dpo>(settings, file),
        MethodName::Prm => trainer::train::<Prm>(settings, file),
    }
}
