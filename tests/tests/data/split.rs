use std::collections::BTreeSet;

use serde_json::json;

use crate::{lines, prompts, scratch, solution, solutions};

#[test]
fn by_default_two_percent_are_held_out_up_to_a_thousand_and_never_over_a_fifth() {
    let scratch = scratch();
    for (rows, held_out) in [(4, 0), (5, 1), (500, 10), (60_000, 1000)] {
        scratch.write("in.jsonl", solutions(0..rows));
        scratch.data("stepwise --model gpt2 --input in.jsonl").ok();
        assert_eq!(scratch.table("out.parquet").rows(), rows - held_out);
        assert_eq!(scratch.path("out.eval.parquet").exists(), held_out > 0);
    }
}

#[test]
fn a_seeded_split_loses_no_row_and_puts_no_prompt_on_both_sides() {
    let scratch = scratch();
    let all: Vec<usize> = (0..3000).flat_map(|prompt| vec![prompt; 1 + prompt % 3]).collect();
    scratch.write("in.jsonl", lines(all.iter().map(solution)));
    let held_out = |seed| {
        scratch.data(&format!("stepwise --model gpt2 --input in.jsonl --eval-rows 101 --seed {seed}")).ok();
        let (training, held_out) = (prompts(&scratch, "out.parquet"), prompts(&scratch, "out.eval.parquet"));
        let keys = BTreeSet::from_iter(held_out.clone());
        assert_eq!(held_out.len(), 101);
        assert_eq!((held_out, training), all.iter().partition(|prompt| keys.contains(prompt)));
        keys
    };
    assert_ne!(held_out(1), held_out(2));
}

#[test]
fn where_every_prompt_has_many_rows_one_prompt_is_held_out() {
    let scratch = scratch();
    scratch.write("in.jsonl", solutions(0..10).repeat(40));
    scratch.data("stepwise --model gpt2 --input in.jsonl").ok();
    assert_eq!(scratch.table("out.eval.parquet").rows(), 40);
    scratch.write("in.jsonl", solutions(0..2).repeat(40));
    scratch.data("stepwise --model gpt2 --input in.jsonl").fails(0, &["nothing is held out"]);
}

#[test]
fn imdb_holds_out_its_last_rows_and_reports_the_overlap() {
    let scratch = scratch();
    let review = |start: &str| json!({ "text": start.repeat(201) });
    scratch.write("in.jsonl", lines([vec![review("z"); 599], vec![review("q")]].concat()));
    let account = scratch.data("prepare imdb --model gpt2 --input in.jsonl").ok().stdout;
    let held_out = scratch.table("out.eval.parquet").texts("prompt");
    assert!(held_out.len() == 100 && held_out[99].starts_with('q'));
    assert!(account.contains("99 of those overlap"), "{account}");
}

#[test]
fn held_out_rows_can_come_from_an_input_of_their_own() {
    let scratch = scratch();
    scratch.write("in.jsonl", solutions(0..3));
    scratch.write("other.jsonl", solutions(7..10));
    let command = "stepwise --model gpt2 --input in.jsonl --eval-input other.jsonl";
    for (flags, held_out) in [("", &[7, 8, 9][..]), ("--eval-rows 2", &[7, 8])] {
        scratch.data(&format!("{command} {flags}")).ok();
        assert_eq!(prompts(&scratch, "out.parquet"), [0, 1, 2]);
        assert_eq!(prompts(&scratch, "out.eval.parquet"), held_out);
    }
}

#[test]
fn holding_out_every_row_is_refused() {
    let scratch = scratch();
    scratch.write("in.jsonl", solutions(0..3));
    scratch
        .data("stepwise --model gpt2 --input in.jsonl --eval-rows 3")
        .fails(1, &["--eval-rows 3", "only 3 rows"]);
}
