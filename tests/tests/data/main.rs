//! `rlhf-data`, through its command line.

mod bad_input;
mod hub;
mod inputs;
mod output;
mod recipes;
mod split;
mod stepwise;

use std::io::Write;

use rlhf_tests::Scratch;
use serde_json::{Value, json};

/// A folder with the tiny gpt2 in it.
fn scratch() -> Scratch {
    Scratch::new().with_model("gpt2")
}

fn lines(rows: impl IntoIterator<Item = Value>) -> String {
    rows.into_iter().map(|row| format!("{row}\n")).collect()
}

/// A stepwise row with one right step.
fn solution(prompt: impl std::fmt::Display) -> Value {
    json!({ "prompt": prompt.to_string(), "completions": ["step"], "labels": [true] })
}

fn solutions(prompts: std::ops::Range<usize>) -> String {
    lines(prompts.map(solution))
}

fn gzip(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes.as_ref()).unwrap();
    encoder.finish().unwrap()
}

/// The numbers that [`solution`] made the prompts of a file. The tiny gpt2's id 15 is `0`.
fn prompts(scratch: &Scratch, file: &str) -> Vec<usize> {
    let number = |ids: &Vec<i32>| {
        let digits = ids[1..].iter().take_while(|id| (15..25).contains(*id));
        digits.fold(0, |number, id| number * 10 + (id - 15) as usize)
    };
    scratch.table(file).lists("input_ids").iter().map(number).collect()
}
