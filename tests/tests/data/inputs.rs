use std::sync::Arc;

use arrow::array::{BooleanBuilder, Int64Array, LargeStringArray, ListBuilder, StringBuilder};
use rlhf_tests::{Scratch, write_parquet};
use serde_json::json;

use crate::{gzip, lines, prompts, scratch, solution, solutions};

const PREPARE: &str = "stepwise --model gpt2 --eval-rows 0";

#[track_caller]
fn read(scratch: &Scratch, flags: &str) -> Vec<usize> {
    scratch.data(&format!("{PREPARE} {flags}")).ok();
    prompts(scratch, "out.parquet")
}

/// The rows of `solutions(0..count)`, with a column `n` of their numbers.
pub fn write_solutions(scratch: &Scratch, name: &str, count: i64) {
    let (mut steps, mut labels) =
        (ListBuilder::new(StringBuilder::new()), ListBuilder::new(BooleanBuilder::new()));
    for _ in 0..count {
        steps.append_value([Some("step")]);
        labels.append_value([Some(true)]);
    }
    write_parquet(
        scratch.path(name),
        &[
            ("n", Arc::new(Int64Array::from_iter_values(0..count))),
            ("labels", Arc::new(labels.finish())),
            ("prompt", Arc::new(LargeStringArray::from_iter_values((0..count).map(|n| n.to_string())))),
            ("completions", Arc::new(steps.finish())),
        ],
    );
}

#[test]
fn a_file_gives_the_same_rows_however_it_was_saved() {
    let (scratch, clean) = (scratch(), solutions(0..3));
    write_solutions(&scratch, "in.parquet", 3);
    let utf16: Vec<u8> = format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let forms = [
        clean.clone().into_bytes(),
        clean.trim_end().into(),
        clean.replace('\n', "\r\n").into(),
        clean.replace('\n', "\r").into(),
        clean.replace('\n', "\n \n\n").into(),
        format!("\u{feff}{clean}").into(),
        utf16,
        gzip(&clean),
        [gzip(solutions(0..1)), gzip(solutions(1..3))].concat(),
        scratch.read("in.parquet"),
        gzip(scratch.read("in.parquet")),
    ];
    for form in forms {
        let path = scratch.write("rows", form);
        assert_eq!(read(&scratch, "--input rows"), [0, 1, 2]);
        scratch.data(&format!("{PREPARE} --input - --out piped.parquet")).stdin(&path).ok();
        assert_eq!(prompts(&scratch, "piped.parquet"), [0, 1, 2]);
    }
}

#[test]
fn of_a_folder_only_the_asked_split_is_read_and_a_glob_reads_what_it_matches() {
    let scratch = scratch();
    scratch.write("set/train-1.jsonl", solutions(1..2));
    scratch.write("set/train-0.jsonl.gz", gzip(solutions(0..1)));
    scratch.write("set/test/rows.jsonl", solutions(2..3));
    scratch.write("set/README.md", "about the data");
    assert_eq!(read(&scratch, "--input set"), [0, 1]);
    assert_eq!(read(&scratch, "--input set --split test"), [2]);
    assert_eq!(read(&scratch, "--input set/test"), [2]);
    assert_eq!(read(&scratch, "--input set/**/*.jsonl"), [2, 1]);
    scratch
        .data(&format!("{PREPARE} --input set --split validation"))
        .fails(1, &["only train, test", "--split"]);
}

#[test]
fn no_file_of_a_folder_is_left_out_silently_and_no_test_file_is_trained_on() {
    let scratch = scratch();
    for (number, name) in
        ["a/train/train.jsonl", "a/train/test.jsonl", "b/more_training.jsonl", "b/part.jsonl"]
            .iter()
            .enumerate()
    {
        scratch.write(name, solutions(number..number + 1));
    }
    assert_eq!(read(&scratch, "--input a"), [0]);
    scratch.data(&format!("{PREPARE} --input b")).fails(0, &["left out 1 files", "part.jsonl"]);
    scratch.write("c/rows.jsonl", solutions(0..1));
    scratch.data(&format!("{PREPARE} --input c --split test")).fails(1, &["none of its files names a split"]);
}

#[test]
fn a_folder_can_hold_the_output_and_a_validation_split() {
    let scratch = scratch();
    scratch.write("set/train.jsonl", solutions(0..2));
    scratch.write("set/dev.jsonl", solutions(2..3));
    for _ in 0..2 {
        scratch.data("stepwise --model gpt2 --input set --eval-input set --out set/train.parquet").ok();
        assert_eq!(prompts(&scratch, "set/train.parquet"), [0, 1]);
        assert_eq!(prompts(&scratch, "set/train.eval.parquet"), [2]);
    }
}

#[test]
fn the_limit_applies_to_each_input() {
    let scratch = scratch();
    scratch.write("in.jsonl", solutions(10..20));
    write_solutions(&scratch, "in.parquet", 10);
    assert_eq!(read(&scratch, "--input in.jsonl --input in.parquet --limit 2"), [10, 11, 0, 1]);
}

#[test]
fn a_role_is_read_from_the_column_named() {
    let scratch = scratch();
    scratch.write(
        "in.jsonl",
        lines([json!({ "prompt": "1", "problem": "2", "steps": ["a"], "labels": [true] })]),
    );
    assert_eq!(read(&scratch, "--input in.jsonl --column prompt=problem --column completions=steps"), [2]);
    scratch
        .data(&format!("{PREPARE} --input in.jsonl --column text=steps"))
        .fails(2, &["prompt, completions, labels, first_error"]);
}

#[test]
fn a_condition_keeps_the_rows_that_meet_it() {
    let scratch = scratch();
    write_solutions(&scratch, "in.parquet", 12);
    let row = |n: usize| {
        let mut row = solution(n);
        row["n"] = n.into();
        row["about"] = json!({ "odd": n % 2 == 1 });
        if n == 5 {
            row["note"] = "rare".into();
        }
        row
    };
    scratch.write("in.jsonl", lines((0..12).map(row)));
    let kept = |input: &str, condition: &str| {
        scratch.data(PREPARE).flag("--input", input).flag("--where", condition).ok();
        prompts(&scratch, "out.parquet")
    };
    for input in ["in.parquet", "in.jsonl"] {
        assert_eq!(kept(input, "n > 1 AND prompt LIKE '1%' AND array_length(labels) = 1"), [10, 11]);
        scratch
            .data(PREPARE)
            .flag("--input", input)
            .flag("--where", "m IS NULL")
            .fails(1, &["`m`", "--where"]);
        scratch
            .data(PREPARE)
            .flag("--input", input)
            .flag("--where", "n + 1")
            .fails(1, &["not true or false"]);
    }
    assert_eq!(kept("in.jsonl", "note = 'rare'"), [5]);
    assert_eq!(kept("in.jsonl", "n IN (2, 7)"), [2, 7]);
    scratch
        .data(PREPARE)
        .flag("--input", "in.jsonl")
        .flag("--where", "n > avg(n)")
        .fails(2, &["no aggregate"]);
    // In the first chunks the column is nothing but nulls.
    scratch.write("sparse.jsonl", solutions(0..30_000) + &lines([row(5)]));
    assert_eq!(kept("sparse.jsonl", "lower(note) LIKE 'r%'"), [5]);
    assert_eq!(kept("in.jsonl", "about.odd AND n < 4"), [1, 3]);
    scratch.data(PREPARE).flag("--input", "in.jsonl").flag("--where", "n >").fails(2, &["--where"]);
}

#[test]
fn rows_keep_their_order_and_the_bytes_do_not_depend_on_the_threads() {
    let scratch = scratch();
    scratch.write("in.jsonl", solutions(0..60_000));
    let written = |threads| {
        scratch.data(&format!("stepwise --model gpt2 --input in.jsonl --threads {threads}")).ok();
        (scratch.read("out.parquet"), scratch.read("out.eval.parquet"))
    };
    assert!(written(1) == written(5));
    assert!(prompts(&scratch, "out.parquet").is_sorted());
}
