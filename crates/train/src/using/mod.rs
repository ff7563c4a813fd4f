//! Using a model without training it. Each command takes some of training's settings, and a few of its own.

mod eval;
mod generate;
mod output;
mod score;
mod stopwatch;

use clap::{Args, Command, CommandFactory};

pub use self::eval::Eval;
pub use self::generate::Generate;
pub use self::score::Score;
use crate::reward::RewardSettings;
use crate::settings::{Settings, names};

const GENERAL: [&str; 9] =
    ["data", "model", "config", "seed", "device", "dtype", "threads", "piece-tokens", "generation-mb"];
const SAMPLING: [&str; 5] = ["new-tokens", "ignore-eos", "temperature", "top-k", "top-p"];

pub fn commands() -> [Command; 3] {
    let evaluating = [
        "method",
        "preset",
        "eval-rows",
        "beta",
        "loss",
        "label-smoothing",
        "simpo-gamma",
        "sft-weight",
        "eval-new-tokens",
        "eval-temperature",
        "eval-top-k",
        "eval-top-p",
    ];
    [
        command::<Eval>("eval", &[&SAMPLING[..], &evaluating].concat()),
        command::<Generate>("generate", &SAMPLING),
        command::<Score>("score", &[]),
    ]
}

fn command<Own: Args>(name: &'static str, further: &[&str]) -> Command {
    let of_rewards = names::<RewardSettings>();
    let is_taken = |long: &str| {
        GENERAL.contains(&long) || further.contains(&long) || of_rewards.iter().any(|name| name == long)
    };
    let settings = Settings::command();
    let taken = settings.get_arguments().filter(|arg| arg.get_long().is_some_and(is_taken));
    Own::augment_args(Command::new(name).args_override_self(true))
        .args(taken.cloned())
        .mut_arg("data", |arg| arg.help("A prepared file"))
        .mut_arg("model", |arg| arg.help("A hub id or a folder, such as RUN/model [default: the file's own]"))
}
