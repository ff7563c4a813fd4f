//! `rlhf-train`, through its command line, on the tiny models.

mod bad_input;
mod evaluation;
mod oracles;
mod outputs;
mod settings;

use rlhf_tests::{Scratch, expected, int_lists, write_parquet};
use serde_json::Value;

const METHODS: [&str; 3] = ["dpo", "prm", "ppo"];

/// A folder with the tiny models, and each method's oracle rows in `METHOD.parquet` with no manifest.
fn scratch() -> Scratch {
    let scratch = Scratch::new().with_model("gpt2").with_model("distilbert");
    for method in METHODS {
        write_columns(&scratch, &format!("{method}.parquet"), &expected(method)["columns"]);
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
    format!(
        "--data {method}.parquet --model gpt2 --method {method} --batch-size 4{}",
        if method == "ppo" { reward } else { "" }
    )
}

fn figures(scratch: &Scratch, run: &str, event: &str, name: &str) -> Vec<f64> {
    scratch.events(run, event).iter().map(|line| line[name].as_f64().unwrap()).collect()
}
