//! `--reward command`. The commands are shell scripts, but for the example in Python.

use std::collections::BTreeSet;
use std::process::Stdio;
use std::sync::Arc;
use std::thread;

use arrow::array::{
    ArrayRef, BooleanArray, Float64Array, ListArray, StringArray, StructArray, TimestampMillisecondArray,
};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::Field;
use rlhf_tests::{Run, Scratch, in_project, int_lists};
use serde_json::{Value, json};

use crate::{UNREWARDED, figures, scratch, wait_until, write_prompts};

fn with_command(scratch: &Scratch, flags: &str, command: &str) -> Run {
    scratch.train(&format!("{UNREWARDED} --reward command {flags}")).flag("--reward-command", command)
}

/// A list of one message for each of two rows.
fn messages() -> ArrayRef {
    let texts = |texts: [&str; 2]| Arc::new(StringArray::from(texts.to_vec())) as ArrayRef;
    let members = vec![("role", texts(["user"; 2])), ("content", texts(["Hi", "Ho"]))];
    let messages: ArrayRef = Arc::new(StructArray::try_from(members).unwrap());
    let item = Arc::new(Field::new("item", messages.data_type().clone(), true));
    Arc::new(ListArray::new(item, OffsetBuffer::from_lengths([1, 1]), messages, None))
}

#[test]
fn one_process_gets_each_batch_once_with_the_rows_own_text_and_columns() {
    let scratch = scratch();
    let prompts = ["$(touch x) `touch x` \"é\"\n{response}", "two"];
    let others: [(_, ArrayRef); 5] = [
        ("messages", messages()),
        ("tests", int_lists([vec![1, i64::MAX], vec![]])),
        ("response", Arc::new(Float64Array::from(vec![0.25, f64::NAN]))),
        ("hard", Arc::new(BooleanArray::from(vec![Some(true), None]))),
        ("when", Arc::new(TimestampMillisecondArray::from(vec![1500, 0]).with_timezone("UTC"))),
    ];
    write_prompts(&scratch, &[(prompts[0], "A"), (prompts[1], "B")], &others);
    let script = r#"echo $$ >> started; while read -r line; do printf '%s\n' "$line" >> seen; echo '[1, 2.5, true, -1e0]'; done; echo > ended"#;
    with_command(
        &scratch,
        "--group-size 2 --eval-every 0 --new-tokens 120 --rounds 9 --save-rollouts",
        script,
    )
    .ok();
    assert_eq!(figures(&scratch, "run", "round", "reward"), [0.875; 9]);
    assert_eq!(scratch.text("started").lines().count(), 1);
    assert!(scratch.path("ended").exists() && !scratch.path("x").exists());

    let records: Vec<Value> =
        scratch.json_lines("seen").iter().flat_map(|batch| batch.as_array().unwrap().clone()).collect();
    let rollouts = scratch.json_lines("run/rollouts.jsonl");
    assert_eq!(records.len(), rollouts.len());
    assert!(rollouts.iter().any(|rollout| rollout["finished"] == true));
    let columns = [
        json!({ "tests": [1, i64::MAX], "response": 0.25, "hard": true, "when": "1970-01-01T00:00:01.500Z" }),
        json!({ "tests": [], "response": null, "hard": null, "when": "1970-01-01T00:00:00Z" }),
    ];
    for (place, (record, rollout)) in records.iter().zip(&rollouts).enumerate() {
        let (row, response) = (place / 2 % 2, record["response"].as_str().unwrap());
        assert!(!response.contains("<|endoftext|>"));
        let (content, target) = [("Hi", "A"), ("Ho", "B")][row];
        let expected = json!({
            "prompt": prompts[row],
            "messages": [{ "role": "user", "content": content }],
            "response": response,
            "finished": rollout["finished"],
            "group": row,
            "target": target,
            "columns": columns[row],
        });
        assert_eq!(record, &expected);
    }
}

#[test]
fn the_example_rewards_finished_responses_without_repeats() {
    let scratch = scratch();
    write_prompts(&scratch, &[("q", "a"); 40], &[]);
    let example = with_command(&scratch, "--new-tokens 120", r#"tee seen | python3 "$EXAMPLE""#);
    example.env("EXAMPLE", in_project("examples/reward.py")).ok();
    let (seen, samples) = (scratch.json_lines("seen"), scratch.json_lines("run/samples.jsonl"));
    let mut rewarded = 0;
    for (record, sample) in seen[0].as_array().unwrap().iter().zip(&samples) {
        assert_eq!(record["response"], sample["completion"]);
        let text = record["response"].as_str().unwrap().to_lowercase();
        // Python also splits at the four ASCII separators.
        let is_space = |c: char| c.is_whitespace() || ('\x1c'..='\x1f').contains(&c);
        let words: Vec<_> = text.split(is_space).filter(|word| !word.is_empty()).collect();
        let share = BTreeSet::from_iter(&words).len() as f64 / words.len().max(1) as f64;
        assert_eq!(sample["reward"], if record["finished"] == true { share } else { 0.0 });
        rewarded += usize::from(sample["reward"] != 0.0);
    }
    assert!((1..40).contains(&rewarded));
}

/// The request and the answer are each far over a pipe's capacity, and the answer comes before the request is read.
#[test]
fn a_large_batch_does_not_deadlock() {
    let scratch = scratch();
    write_prompts(&scratch, &[(&"long ".repeat(1000), "a")], &[]);
    scratch.write("answer", format!("[{}1]\n", format!("1,{}", " ".repeat(1000)).repeat(999)));
    let flags =
        "--rollouts 1000 --batch-size 1000 --new-tokens 1 --rounds 1 --eval-every 0 --reward-timeout 60";
    with_command(&scratch, flags, "head -c 1 > first; cat answer; wc -c > count").ok();
    assert_eq!(figures(&scratch, "run", "round", "reward"), [1.0]);
    assert!(scratch.text("count").trim().parse::<usize>().unwrap() > 5_000_000);
}

#[test]
fn a_failing_command_stops_the_run_with_its_message_and_the_model_so_far() {
    const GOOD: &str = "read -r _; echo '[0, 1, 2, 3]'";
    let scratch = scratch();
    with_command(&scratch, "--lr 1e-3 --rounds 1 --out good", GOOD).ok();
    let faults: [(_, &[&str]); 8] = [
        (
            "read -r _; echo 'no such table' >&2; exit 3",
            &["no such table", "ended without answering", "status: 3"],
        ),
        ("read -r _; echo '[0, NaN, 2, 3]'", &["holds NaN"]),
        ("read -r _; echo '[0, 1e300, 2, 3]'", &["response 2", "too large"]),
        ("read -r _; echo '[0, 1, 2]'", &["3 scores for 4 responses"]),
        ("read -r _; printf 'loading \\033[2J\\n'", &["not a JSON list of numbers: loading \\u{1b}"]),
        ("read -r _; printf '[\\n0, 1, 2, 3]\\n'", &["on one line"]),
        ("sleep 600", &["timed out", "--reward-timeout"]),
        ("exec >&-; sleep 600", &["closed its output"]),
    ];
    for (run, (fault, words)) in faults.into_iter().enumerate() {
        let flags = format!("--lr 1e-3 --reward-timeout 3 --out {run}");
        let saved = format!("saved in {run}/model");
        with_command(&scratch, &flags, &format!("{GOOD}; {fault}")).fails(1, &[words, &[&saved]].concat());
        let weights = |run: &str| scratch.read(&format!("{run}/model/model.safetensors"));
        assert!(weights(&run.to_string()) == weights("good"), "{fault}");
    }
    with_command(&scratch, "--out absent", "./no-such-program").fails(1, &["no-such-program", "127"]);
    let twice = "read -r _; printf '[0, 1, 2, 3]\\n[0, 1, 2, 3]\\n'; sleep 600";
    with_command(&scratch, "--out twice --ppo-epochs 50", twice).fails(1, &["a line that answers nothing"]);
}

#[track_caller]
#[test]
fn neither_the_command_nor_its_children_outlive_the_run_even_a_killed_one() {
    for is_killed in [false, true] {
        let scratch = scratch();
        let answers = if is_killed { "" } else { "while read -r _; do echo '[0, 1, 2, 3]'; done;" };
        let script = format!("trap '' HUP INT TERM PIPE; sleep 300 & echo > started; {answers} sleep 300");
        let mut command = with_command(&scratch, "", &script).into_command();
        let mut run = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        wait_until(|| scratch.path("started").exists());
        if is_killed {
            run.kill().unwrap();
        }
        let ending = thread::spawn(|| run.wait_with_output().unwrap());
        wait_until(|| ending.is_finished());
        assert_eq!(ending.join().unwrap().status.success(), !is_killed);
    }
}
