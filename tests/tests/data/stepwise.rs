//! Rows are spelled with digits, each of which is one token of the tiny gpt2.

use rlhf_tests::Scratch;
use serde_json::{Value, json};

use crate::{lines, scratch};

const BOS: i32 = 319;
const NEWLINE: i32 = 198;

/// The first row's ids, and each label with its position.
fn convert(flags: &str, prompt: &str, steps: &[&str], labels: Value) -> (Vec<i32>, Vec<(usize, i32)>) {
    let scratch = scratch();
    scratch.write("in.jsonl", lines([json!({ "prompt": prompt, "completions": steps, "labels": labels })]));
    scratch.data(&format!("stepwise --model gpt2 --input in.jsonl {flags}")).ok();
    let table = scratch.table("out.parquet");
    let labels = table.lists("labels").remove(0).into_iter().enumerate().filter(|&(_, label)| label != -100);
    (table.lists("input_ids").remove(0), labels.collect())
}

fn three_steps(flags: &str) -> (Vec<i32>, Vec<(usize, i32)>) {
    convert(flags, "0", &["11", "22", "33"], json!([true, false, true]))
}

#[test]
fn a_typed_backslash_n_is_a_newline_and_a_doubled_backslash_is_one() {
    let (ids, labels) = three_steps(r"--step-separator \n");
    assert_eq!(ids, [BOS, 15, 16, 16, NEWLINE, 17, 17, NEWLINE, 18, 18, NEWLINE]);
    assert_eq!(labels, [(4, 1), (7, 0), (10, 1)]);
    let (ids, labels) = three_steps(r"--step-separator \t\\n");
    assert_eq!((&ids[4..7], labels[0]), (&[197, 59, 77][..], (6, 1)));
}

#[test]
fn a_cut_inside_the_third_step_leaves_exactly_the_first_two_labels() {
    for flags in ["--max-length 10", "--max-completion-length 8"] {
        let (ids, labels) = three_steps(flags);
        assert_eq!((ids.len(), labels), (10, vec![(4, 1), (7, 0)]));
    }
    assert_eq!(three_steps("--max-length 11").1.len(), 3);
}

#[test]
fn only_the_last_step_is_labelled_on_request() {
    assert_eq!(three_steps("--train-on-last-step-only").1, [(10, 1)]);
}

#[test]
fn a_row_that_the_cut_leaves_nothing_to_learn_is_dropped_and_counted() {
    let scratch = scratch();
    let row = |step| json!({ "prompt": "0", "completions": ["1", step], "labels": [true, false] });
    scratch.write("in.jsonl", lines([row("2"), row("2222")]));
    let account = scratch
        .data("stepwise --model gpt2 --input in.jsonl --train-on-last-step-only --max-length 6")
        .ok()
        .stdout;
    assert!(account.contains("1 dropped: no label within the length limit"), "{account}");
    assert_eq!(scratch.table("out.parquet").rows(), 1);
}

#[test]
fn a_separator_inside_a_step_or_merging_with_its_text_moves_no_label() {
    assert_eq!(convert("", "0", &["1\n1\n", "\n2"], json!([false, true])).1, [(6, 0), (9, 1)]);
    // Tokenized together, " th" and "e" would be the one token " the".
    let (ids, labels) = convert("--step-separator e", "0", &[" th"], json!([true]));
    assert_eq!((ids.last(), labels), (Some(&68), vec![(ids.len() - 1, 1)]));
}

#[test]
fn numbers_are_labels_too_and_minus_100_stays_unlabelled() {
    assert_eq!(convert("", "0", &["1", "2", "3"], json!([0, -100, 1.0])).1, [(3, 0), (7, 1)]);
}

#[test]
fn a_row_starts_with_one_bos_also_when_its_prompt_has_one() {
    assert_eq!(convert("", "<|endoftext|>0", &["1"], json!([true])).0, [BOS, 15, 16, NEWLINE]);
}

#[test]
fn a_separator_that_the_tokenizer_cannot_spell_is_refused() {
    let scratch = Scratch::new().with_model("t5");
    scratch
        .data(r"stepwise --model t5 --sample --step-separator \n")
        .fails(2, &["--step-separator", "encodes to nothing"]);
    scratch.data("stepwise --model t5 --sample --step-separator <").fails(2, &["the unknown token"]);
}
