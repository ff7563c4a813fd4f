//! `rlhf-data`, through its command line.

mod bad_input;
mod bbh;
mod chat;
mod cleaning;
mod formats;
mod hub;
mod imdb;
mod inputs;
mod inspect;
mod layouts;
mod mix;
mod output;
mod recipes;
mod shards;
mod shown;
mod split;
mod stepwise;
mod tokens;

use std::collections::HashMap;
use std::io::Write;

use rlhf_tests::{Scratch, fixture};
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

/// The numbers that [`solution`] made the prompts of a file.
fn prompts(scratch: &Scratch, file: &str) -> Vec<usize> {
    let definition = std::fs::read(fixture("models/gpt2/tokenizer.json")).unwrap();
    let definition: Value = serde_json::from_slice(&definition).unwrap();
    let tokens = definition["model"]["vocab"].as_object().unwrap().iter();
    let digits: HashMap<i64, &str> = tokens
        .filter(|(token, _)| token.bytes().all(|byte| byte.is_ascii_digit()))
        .map(|(token, id)| (id.as_i64().unwrap(), token.as_str()))
        .collect();
    let number = |ids: &Vec<i32>| {
        String::from_iter(ids.iter().filter_map(|&id| digits.get(&id.into()).copied())).parse().unwrap()
    };
    scratch.table(file).lists("input_ids").iter().map(number).collect()
}
