use crate::inputs::write_solutions;
use crate::{scratch, solutions};

const PREPARE: &str = "stepwise --model gpt2 --input in.jsonl";

#[test]
fn replacing_a_prepared_file_says_what_it_held_and_removes_its_old_sibling() {
    let scratch = scratch();
    scratch.write("in.jsonl", solutions(0..100));
    scratch.data(PREPARE).ok();
    scratch.data(&format!("{PREPARE} --eval-rows 0")).fails(0, &["which held 98 stepwise rows"]);
    assert_eq!(scratch.names(), ["gpt2", "in.jsonl", "out.parquet"]);
}

#[test]
fn a_failure_leaves_the_earlier_files_whole() {
    let scratch = scratch();
    scratch.write("in.jsonl", solutions(0..100));
    scratch.data(PREPARE).ok();
    let state = || (scratch.names(), scratch.read("out.parquet"), scratch.read("out.eval.parquet"));
    let before = state();
    scratch.write("in.jsonl", solutions(0..50_000) + "{");
    scratch.data(PREPARE).fails(1, &["line 50001"]);
    assert!(state() == before);
}

#[test]
fn a_file_that_another_program_wrote_is_kept_unless_forced() {
    for name in ["out.parquet", "out.eval.parquet"] {
        let scratch = scratch();
        scratch.write("in.jsonl", solutions(0..100));
        scratch.write(name, "precious");
        scratch.data(PREPARE).fails(1, &[name, "not written by rlhf-data", "--force"]);
        assert_eq!(scratch.text(name), "precious");
        scratch.data(&format!("{PREPARE} --force")).ok();
        assert!(scratch.table(name).rows() > 0);
    }
}

#[test]
fn an_input_is_not_overwritten_under_any_spelling() {
    let scratch = scratch();
    write_solutions(&scratch, "in.parquet", 3);
    scratch
        .data("stepwise --model gpt2 --input in.parquet --out gpt2/../in.parquet")
        .fails(1, &["is an input"]);
}

#[test]
fn the_next_command_is_safe_to_paste() {
    let account =
        scratch().data("stepwise --model gpt2 --sample").flag("--out", "new folder/$(a).parquet").ok().stdout;
    assert!(account.ends_with("rlhf-train --data 'new folder/$(a).parquet'\n"), "{account}");
}
