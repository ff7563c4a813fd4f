//! `rlhf-train`: trains a language model on a prepared file.
//!
//! `settings` layers the defaults, a preset, a config and the flags. `job` opens the data and the
//! model and checks that they fit, and `launch` plans the run. `trainer` is the one loop; it knows no method. A `method` turns
//! batches into gradients, and knows no model family. `run` is what a run leaves on disk, and `using`
//! has the commands that use a model without training it. `cluster` shares the work among processes.

mod batch;
mod budget;
mod cluster;
mod data;
mod device;
mod doctor;
mod interrupt;
mod job;
mod launch;
mod memory;
mod method;
mod progress;
mod reading;
mod report;
mod reward;
mod run;
mod schedule;
mod settings;
mod trainer;
mod using;

use std::process::ExitCode;

use anyhow::Result;
use clap::{ArgMatches, FromArgMatches};
use rlhf_format::{Completions, PreparedFile};

use crate::doctor::Doctor;
use crate::launch::{Briefing, follow, train};
use crate::method::{Dpo, Grpo, MethodName, Offline, Online, Ppo, Prm, RewardModel, Sft};
use crate::report::Compare;
use crate::run::RunFolder;
use crate::settings::{Layer, Settings, resolve, resolve_resumed};
pub use crate::settings::{command, config_schema};
use crate::using::{Eval, Generate, Score};

/// Calls `$work` with the type of the method that the settings name.
macro_rules! with_method {
    ($settings:expr, $($work:ident).+($($argument:expr),*)) => {
        match $settings.method() {
            MethodName::Ppo => $($work).+::<Online<Ppo>>($($argument),*),
            MethodName::Grpo => $($work).+::<Online<Grpo>>($($argument),*),
            MethodName::Dpo => $($work).+::<Offline<Dpo>>($($argument),*),
            MethodName::Reward => $($work).+::<Offline<RewardModel>>($($argument),*),
            MethodName::Prm => $($work).+::<Offline<Prm>>($($argument),*),
            MethodName::Sft => $($work).+::<Offline<Sft>>($($argument),*),
        }
    };
}

/// Does what the arguments of [`command`] ask.
pub fn run(arguments: &ArgMatches) -> ExitCode {
    let (name, arguments) = arguments.subcommand().unwrap_or(("", arguments));
    cluster::end(cluster::join(name).and_then(|()| run_command(name, arguments)))
}

fn run_command(name: &str, arguments: &ArgMatches) -> Result<()> {
    let default_threads = cluster::default_threads()?;
    let with_threads = |settings: Settings| {
        rlhf_ops::start_threads(settings.run.threads.map_or(default_threads, usize::from)).map(|()| settings)
    };
    let flags = Layer::typed(arguments);
    let plain = || anyhow::Ok(with_threads(flags.config()?.under(flags.clone()).settings()?)?);
    match name {
        "completions" => {
            Ok(Completions::from_arg_matches(arguments).map(|completions| completions.print(command()))?)
        }
        "doctor" => Doctor::from_arg_matches(arguments)?.run(),
        "report" => Compare::from_arg_matches(arguments)?.run(),
        "generate" => Generate::from_arg_matches(arguments)?.run(plain()?),
        "score" => Score::from_arg_matches(arguments)?.run(plain()?),
        "eval" => {
            let (settings, file) = resolve(flags.clone(), flags.config()?, None)?;
            let eval =
                Eval::from_arg_matches(arguments)?.starting_from(flags.config()?.settings()?.run.model);
            with_method!(settings, eval.run(with_threads(settings)?, file))
        }
        _ if !cluster::is_leader() => {
            let Some(briefing) = Briefing::receive()? else { return Ok(()) };
            let (settings, file) = resolve_training(flags)?;
            with_method!(settings, follow(with_threads(settings)?, file, briefing))
        }
        _ => {
            let resumed = flags.settings()?.run.resume.map(|run| RunFolder::reopen(&run)).transpose()?;
            let (settings, file) = resolve_training(flags)?;
            with_method!(settings, train(with_threads(settings)?, file, resumed))
        }
    }
}

fn resolve_training(flags: Layer) -> Result<(Settings, PreparedFile)> {
    match flags.settings()?.run.resume {
        Some(run) => resolve_resumed(&run, flags),
        None => resolve(flags.clone(), flags.config()?, None),
    }
}
