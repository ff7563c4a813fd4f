use serde_json::{Value, json};

use crate::lines;
use crate::shown::{assert_has, on, scratch, shown};

/// Distinct words.
fn words(numbers: std::ops::Range<usize>) -> String {
    Vec::from_iter(numbers.map(|number| format!("w{number}"))).join(" ")
}

fn prompts(texts: &[String]) -> Value {
    texts.iter().map(|text| json!({ "prompt": text })).collect()
}

#[test]
fn duplicates_are_dropped_only_on_request_and_the_first_stays() {
    let scratch = scratch();
    let near = words(0..100).replace("w50 ", "other, ").to_uppercase();
    let texts = [words(0..100), words(40..140), words(0..100), near, "2+2".into(), "2*2".into()];
    for (flag, kept) in
        [("", &[0, 1, 2, 3, 4, 5][..]), ("--dedup", &[0, 1, 3, 4, 5]), ("--dedup near", &[0, 1, 4, 5])]
    {
        let account =
            on(&scratch, &format!("prompts gpt2 --max-length 999 {flag}"), prompts(&texts)).ok().stdout;
        assert_eq!(
            shown(&scratch, "out.parquet"),
            Vec::from_iter(kept.iter().map(|&row| texts[row].clone()))
        );
        assert_eq!(
            [account.contains("1 dropped: exact"), account.contains("1 dropped: near")],
            [kept.len() < 6, kept.len() < 5]
        );
    }
}

#[test]
fn near_duplicates_are_found_at_nine_tenths_and_not_at_six_tenths() {
    let scratch = scratch();
    // Each row has 100 runs of three words, and a shift of 5 leaves 95 of 105 shared; one of 25 leaves 75 of 125.
    for (shift, dropped) in [(5, 196..=200), (25, 0..=0)] {
        let pairs = (0..200)
            .flat_map(|pair| [0, shift].map(|start| words(pair * 200 + start..pair * 200 + start + 102)));
        on(&scratch, "prompts gpt2 --max-length 999 --dedup near", prompts(&Vec::from_iter(pairs))).ok();
        let count = 400 - scratch.table("out.parquet").rows();
        assert!(dropped.contains(&count), "{count}");
    }
}

#[test]
fn rows_that_overlap_a_benchmark_are_dropped() {
    let scratch = scratch();
    let questions = [words(0..30), words(100..109), "Why so?".into(), "一二三四五六七八九十".into()];
    scratch.write(
        "test.jsonl",
        lines(questions.iter().map(|question| json!({ "question": question, "answer": words(200..220) }))),
    );
    let kept = [words(5..17), words(100..108), "Why so late?".into(), words(200..220)];
    let dropped = [
        format!("Now: {}!", words(5..18).replace(' ', ", ").to_uppercase()),
        words(99..112),
        "why so".into(),
        "问一二三四五六七八九十吗".into(),
    ];
    let rows = prompts(&[kept.clone(), dropped].concat());
    assert_has(
        &on(&scratch, "prompts gpt2 --decontaminate test.jsonl", rows.clone()).ok().stdout,
        &["4 dropped: overlaps"],
    );
    assert_eq!(shown(&scratch, "out.parquet"), kept);
    let account =
        on(&scratch, "prompts gpt2 --decontaminate test.jsonl --decontaminate-column answer", rows.clone())
            .ok()
            .stdout;
    assert_has(&account, &["1 dropped: overlaps"]);
    scratch.write("test.jsonl", r#"{"riddle": "a"}"#);
    on(&scratch, "prompts gpt2 --decontaminate test.jsonl", rows)
        .fails(1, &["test.jsonl, line 1", "--decontaminate-column"]);
}

#[test]
fn a_malformed_row_stops_the_command_unless_it_is_to_be_skipped_and_dropped_rows_are_listed() {
    let scratch = scratch();
    let good = json!({ "prompt": "1", "chosen": "2", "rejected": "3" });
    let equal = json!({ "id": 7, "prompt": "1", "chosen": "2", "rejected": "2" });
    scratch.write("in.jsonl", format!("{good}\n{{\"prompt\n\n{equal}\n{good}\n"));
    let command = "preference --model gpt2 --input in.jsonl --dedup --dropped";
    let before = scratch.names();
    scratch.data(&format!("{command} left.jsonl")).fails(1, &["in.jsonl, line 2", "--skip-malformed"]);
    assert_eq!(scratch.names(), before);
    for _ in 0..2 {
        let account = scratch.data(&format!("{command} left.jsonl --skip-malformed")).ok().stdout;
        assert_has(
            &account,
            &["4 rows read", "1 written", "1 dropped: malformed; the first is in.jsonl, line 2"],
        );
    }
    let listed = scratch.json_lines("left.jsonl");
    assert_eq!(
        json!(Vec::from_iter(listed.iter().map(|line| [&line["reason"], &line["place"], &line["row"]]))),
        json!([
            ["malformed", "in.jsonl, line 2", null],
            ["equal answers", "in.jsonl, line 4", equal],
            ["exact duplicate", "in.jsonl, line 5", good]
        ])
    );
    scratch.write("notes.txt", "mine");
    for (name, fault) in [
        ("notes.txt", "not written by rlhf-data"),
        ("in.jsonl", "is an input"),
        ("./out.parquet", "is the prepared file"),
    ] {
        scratch.data(&format!("{command} {name} --skip-malformed")).fails(1, &[fault]);
    }
    assert_eq!(scratch.text("notes.txt"), "mine");
}
