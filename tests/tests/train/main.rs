//! `rlhf-train`, through its command line, on the tiny models.

mod bad_input;
mod bf16;
#[cfg(feature = "mpi")]
mod cluster;
mod command_reward;
mod evaluation;
mod gpu;
mod health;
mod lora;
mod memory;
mod methods;
mod oracles;
mod outputs;
mod own_data;
mod own_rewards;
mod pitfalls;
mod presets;
mod report;
mod resume;
mod rewards;
mod server_reward;
mod settings;
mod using;

use std::sync::Arc;
use std::time::{Duration, Instant};

use arrow::array::{ArrayRef, StringArray};
use rlhf_tests::{Scratch, expected, int_lists, write_parquet};
use serde_json::Value;

const METHODS: [&str; 6] = ["dpo", "prm", "ppo", "sft", "reward", "grpo"];

/// A folder with the tiny models, and each method's oracle rows in `METHOD.parquet` with no manifest.
fn scratch() -> Scratch {
    let scratch = Scratch::new().with_model("gpt2").with_model("distilbert");
    for method in METHODS {
        let twins = [("sft", "prm"), ("reward", "dpo"), ("grpo", "ppo")];
        let rows = twins.into_iter().find(|(own, _)| *own == method).map_or(method, |(_, twin)| twin);
        write_columns(&scratch, &format!("{method}.parquet"), &expected(rows)["columns"]);
    }
    scratch
}

/// Writes an object of lists of lists.
fn write_columns(scratch: &Scratch, name: &str, columns: &Value) {
    let lists = |rows: &Value| int_lists(serde_json::from_value::<Vec<Vec<i64>>>(rows.clone()).unwrap());
    let columns: Vec<_> =
        columns.as_object().unwrap().iter().map(|(name, rows)| (name.as_str(), lists(rows))).collect();
    write_parquet(scratch.path(name), &columns);
}

/// The flags that train on `METHOD.parquet`.
fn on(method: &str) -> String {
    let reward = " --reward classifier --reward-model distilbert --new-tokens 9 --rollouts 6";
    let own = match method {
        "ppo" => reward.into(),
        "grpo" => format!("{reward} --group-size 3"),
        _ => String::new(),
    };
    format!("--data {method}.parquet --model gpt2 --method {method} --batch-size 4{own}")
}

/// Makes `ppo.parquet` and its held-out file hold these prompts with their targets. Rewards read that text,
/// and the model sees one token in its place.
fn write_prompts(scratch: &Scratch, rows: &[(&str, &str)], others: &[(&str, ArrayRef)]) {
    let texts = |texts: Vec<&str>| Arc::new(StringArray::from(texts)) as ArrayRef;
    let (prompts, targets) = rows.iter().copied().unzip();
    let ids = int_lists((0..rows.len() as i64).map(|row| [row % 300]));
    let columns = [("prompt", texts(prompts)), ("prompt_ids", ids), ("target", texts(targets))];
    for name in ["ppo.parquet", "ppo.eval.parquet"] {
        write_parquet(scratch.path(name), &[&columns, others].concat());
    }
}

/// The flags for two rounds of one step on `ppo.parquet`, into `run`, short of a reward.
const UNREWARDED: &str = "--data ppo.parquet --model gpt2 --no-shuffle --new-tokens 9 --rollouts 4 --ppo-epochs 1 \
    --rounds 2 --out run";

/// Like [`scratch`], with each method's rows held out too.
fn with_held_out() -> Scratch {
    let scratch = scratch();
    for method in METHODS {
        scratch.write(&format!("{method}.eval.parquet"), scratch.read(&format!("{method}.parquet")));
    }
    scratch
}

#[track_caller]
fn wait_until(mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(120);
    while !condition() {
        assert!(Instant::now() < deadline, "it never came about");
        std::thread::sleep(Duration::from_millis(1));
    }
}

fn figures(scratch: &Scratch, run: &str, event: &str, name: &str) -> Vec<f64> {
    scratch.events(run, event).iter().map(|line| line[name].as_f64().unwrap()).collect()
}
