//! What a user's own reward is sent and must answer, over a pipe or over HTTP.

use anyhow::{Result, bail};
use serde_json::{Value, json};

use super::Exchange;
use super::exchange::excerpt;

/// The most bytes of an answer that are read.
pub const LONGEST_ANSWER: usize = 64 << 20;

/// A list with an object for each response.
pub fn request(batch: &[Exchange]) -> Value {
    let record = |Exchange { row, prompt, response, finished, group, .. }: &Exchange| {
        let mut columns = row.other_columns.clone();
        let messages = columns.shift_remove("messages");
        json!({
            "prompt": prompt,
            "messages": messages,
            "response": response,
            "finished": finished,
            "group": group,
            "target": row.target,
            "columns": columns,
        })
    };
    batch.iter().map(record).collect()
}

/// A list of numbers, where true and false count as 1 and 0. `hide` takes secrets out of what is quoted.
pub fn scores(answer: &str, hide: impl Fn(&str) -> String) -> Result<Vec<f64>> {
    let number = |value: Value| value.as_f64().or(value.as_bool().map(f64::from));
    let list = serde_json::from_str::<Vec<Value>>(answer.trim_start_matches('\u{feff}')).ok();
    if let Some(scores) = list.and_then(|list| list.into_iter().map(number).collect()) {
        return Ok(scores);
    }
    // Python writes the first two, which are not JSON, and JavaScript writes the third for them.
    let fault = match ["NaN", "Infinity", "null"].into_iter().find(|word| answer.contains(word)) {
        Some(word) => format!("holds {word}, and each score must be a finite number"),
        None => "is not a JSON list of numbers".into(),
    };
    bail!("its answer {fault}: {}", excerpt(&hide(answer)))
}
