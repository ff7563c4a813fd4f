//! Each fault is named, and leaves no file behind.

use std::sync::Arc;

use arrow::array::StringArray;
use rlhf_tests::{Scratch, int_lists, write_parquet};

use crate::inputs::write_solutions;
use crate::{gzip, scratch, solutions};

#[track_caller]
fn refuses(scratch: &Scratch, command: &str, words: &[&str]) {
    let before = scratch.names();
    scratch.data(&format!("{command} --model gpt2")).fails(1, words);
    assert_eq!(scratch.names(), before);
}

#[test]
fn a_missing_file_is_named() {
    refuses(&scratch(), "stepwise --input absent.jsonl", &["absent.jsonl does not exist"]);
    refuses(&scratch(), "stepwise --input absent/*.jsonl", &["no file matches absent/*.jsonl"]);
}

#[test]
fn a_faulty_line_is_named_with_its_fault() {
    let faults: [(&[u8], &str); 11] = [
        (br#"{"asked": "a", "completions": [], "labels": []}"#, "no column `prompt` (it has `asked`"),
        (br#"{"prompt": null, "completions": [], "labels": []}"#, "`prompt` is null"),
        (br#"{"prompt": ["a"], "completions": [], "labels": []}"#, "`prompt` is a list, and must be text"),
        (
            br#"{"prompt": "a", "completions": "b", "labels": [true]}"#,
            "`completions` is the text \"b\", and must be a list",
        ),
        (br#"{"prompt": "a", "completions": ["b", null], "labels": [1, 1]}"#, "`completions[1]` is null"),
        (br#"{"prompt": "a", "completions": ["b"], "labels": [0.5]}"#, "`labels[0]` is the number 0.5"),
        (br#"{"prompt": "a", "completions": ["b", "c"], "labels": [true]}"#, "2 steps and `labels` has 1"),
        (br#"{"prompt": "a", "compl"#, "not one whole JSON object"),
        (br#"{"prompt": "a", "score": NaN}"#, "it holds NaN"),
        (b"prompt,completions,labels", "not a JSON object"),
        (b"{\"prompt\": \"caf\xe9\"}", "not UTF-8"),
    ];
    let scratch = scratch();
    let before = solutions(0..20_000).replace('\n', "\r\n") + "\r\n";
    for (line, fault) in faults {
        scratch.write("in.jsonl", [before.as_bytes(), line].concat());
        refuses(&scratch, "stepwise --input in.jsonl", &["in.jsonl, line 20002", fault]);
    }
}

#[test]
fn a_faulty_parquet_column_is_named() {
    let (scratch, command) = (scratch(), "prepare imdb --input in.parquet");
    write_parquet(scratch.path("in.parquet"), &[("review", Arc::new(StringArray::from(vec!["a"])))]);
    refuses(&scratch, command, &["no column `text` (it has `review`)", "--column text=NAME"]);
    write_parquet(scratch.path("in.parquet"), &[("text", int_lists([[7]]))]);
    refuses(&scratch, command, &["row 1", "`text` is a list, and must be text"]);
    write_parquet(
        scratch.path("in.parquet"),
        &[("text", Arc::new(StringArray::from(vec![Some("a"), None])))],
    );
    refuses(&scratch, command, &["in.parquet, row 2", "`text` is null"]);
}

#[test]
fn a_cut_off_file_is_not_taken_for_a_short_one() {
    let scratch = scratch();
    write_solutions(&scratch, "in.parquet", 5000);
    for (name, whole) in
        [("in.parquet", scratch.read("in.parquet")), ("in.jsonl.gz", gzip(solutions(0..50_000)))]
    {
        for length in [whole.len() / 2, whole.len() - 3] {
            scratch.write(name, &whole[..length]);
            refuses(&scratch, &format!("stepwise --input {name}"), &[name, "cut off"]);
        }
    }
}

#[test]
fn a_damaged_parquet_file_never_panics() {
    let scratch = scratch();
    write_solutions(&scratch, "in.parquet", 20);
    let whole = scratch.read("in.parquet");
    for position in (4..whole.len()).step_by(7) {
        let mut damaged = whole.clone();
        damaged[position] ^= 0x55;
        scratch.write("in.parquet", damaged);
        let outcome = scratch.data("stepwise --model gpt2 --input in.parquet").outcome();
        assert!(matches!(outcome.code, Some(0 | 1)), "{position}: {outcome:?}");
    }
}

#[test]
fn an_empty_result_says_why() {
    let scratch = scratch();
    scratch.write("in.jsonl", "");
    refuses(&scratch, "prepare imdb --input in.jsonl", &["no rows are left of in.jsonl: it is empty"]);
    scratch.write("in.jsonl", r#"{"text": "short"}"#);
    refuses(&scratch, "prepare imdb --input in.jsonl", &["1 dropped: review of 200 characters or fewer"]);
}

#[test]
fn a_line_without_end_is_refused_at_the_limit() {
    let scratch = scratch();
    scratch.write("in.jsonl.gz", gzip(vec![b' '; 1 << 20]).repeat(1000));
    refuses(&scratch, "stepwise --input in.jsonl.gz", &["line 1 is over 64 MB"]);
}

#[test]
fn a_files_text_cannot_drive_the_terminal() {
    let scratch = scratch();
    scratch.write("in.jsonl", r#"{"\u001b[2J": 1}"#);
    let outcome = scratch.data("stepwise --model gpt2 --input in.jsonl").fails(1, &[r"\u{1b}[2J"]);
    assert!(!outcome.stderr.contains('\u{1b}'));
}
