use rlhf_tests::{Scratch, int_lists, write_parquet};
use serde_json::{Value, json};

use crate::shown::{assert_has, on, scratch};

fn as_json(scratch: &Scratch, line: &str) -> Value {
    serde_json::from_str(&scratch.data(&format!("inspect {line} --json")).ok().stdout).unwrap()
}

#[test]
fn the_summary_has_lengths_the_share_learned_and_the_length_bias() {
    let scratch = scratch();
    let rows = ["1", "111", "1111", "11"]
        .map(|chosen| json!({ "prompt": "010", "chosen": chosen, "rejected": "22" }));
    on(&scratch, "preference gpt2", json!(rows)).ok();
    let summary = as_json(&scratch, "out.parquet");
    assert_eq!((&summary["tokens"], &summary["learned_tokens"]), (&json!(38), &json!(26)));
    assert_eq!(summary["length_bias"], json!({ "chosen_longer": 2, "equal": 1, "rejected_longer": 1 }));
    assert_eq!(summary["lengths"]["prompt"]["histogram"], json!([{ "from": 3, "to": 3, "rows": 4 }]));
    assert_eq!(summary["manifest"], scratch.table("out.parquet").manifest);
    let printed = scratch.data("inspect out.parquet").ok().stdout;
    assert_has(
        &printed,
        &["26 tokens, 68.4%", "longer in 50.0%", "chosen tokens: 2 to 5, median 3, mean 3.5"],
    );
}

#[test]
fn a_row_shows_what_is_learned_and_its_text_cannot_drive_the_terminal() {
    let scratch = scratch();
    let rows =
        json!([{ "prompt": "1", "completion": "2" }, { "prompt": "\u{1b}[2J\u{9b}⟦", "completion": "é\r3" }]);
    on(&scratch, "sft chat", rows).ok();
    let marked = scratch.data("inspect out.parquet --row 2").ok().stdout;
    assert_has(
        &marked,
        &["<open>user↵\n\\u{1b}[2J\\u{9b}\\u{27e6}<shut>↵\n<open>assistant↵\n⟦é\\r3<shut>⟧↵\n"],
    );
    let coloured = scratch.data("inspect out.parquet --row 2 --color always").ok().stdout;
    assert_has(&coloured, &["\u{1b}[32mé\\r3\u{1b}[0m\u{1b}[1m\u{1b}[32m<shut>\u{1b}[0m"]);
    let printed = scratch.data("inspect out.parquet --row 2 --json").ok().stdout;
    assert!(
        [marked, coloured, printed]
            .iter()
            .all(|text| !text.contains("\u{1b}[2J") && !text.contains(['\u{9b}', '\r']))
    );
    assert_eq!(
        as_json(&scratch, "out.parquet --row 2")["parts"][0]["runs"][2]["text"],
        "user\n\u{1b}[2J\u{9b}⟦"
    );
    scratch.data("inspect out.parquet --row 3").fails(2, &["has 2 rows"]);
    scratch.data("inspect out.parquet --row 0").fails(2, &["counted from 1"]);
}

#[test]
fn steps_show_their_labels_also_in_a_file_from_another_program() {
    let scratch = scratch();
    let columns = [
        ("input_ids", int_lists([[16, 17, 198, 18, 198, 198]])),
        ("labels", int_lists([[-100, -100, 1, -100, 1, 0]])),
    ];
    write_parquet(scratch.path("own.parquet"), &columns);
    assert_eq!(as_json(&scratch, "own.parquet")["labels"], json!({ "right": 2, "wrong": 1 }));
    scratch.data("inspect own.parquet --row 1").fails(2, &["--model"]);
    assert_has(
        &scratch.data("inspect own.parquet --row 1 --model gpt2").ok().stdout,
        &["12⟦↵ ✓⟧\n3⟦↵ ✓⟧\n⟦↵ ✗⟧\n"],
    );
}
