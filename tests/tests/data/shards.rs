//! `--shard`, and training on a folder or glob of shards.

use rlhf_tests::Scratch;
use serde_json::{Value, json};

use crate::{lines, scratch, solution, solutions};

fn shard_name(folder: &str, index: usize, count: usize) -> String {
    format!("{folder}/{index:05}-of-{count:05}.parquet")
}

/// Runs `command` whole and in `count` shards, and holds the shards to the whole.
#[track_caller]
fn assert_shards_make_the_whole(scratch: &Scratch, command: &str, column: &str, count: usize) {
    let _ = std::fs::remove_dir_all(scratch.path("shards"));
    scratch.data(&format!("{command} --model gpt2")).ok();
    let mut rows = Vec::new();
    for index in 0..count {
        scratch.data(&format!("{command} --model gpt2 --shard {index}/{count} --threads {}", index + 1)).ok();
        rows.extend(scratch.table(&shard_name("shards", index, count)).lists(column));
    }
    let mut whole = scratch.table("out.parquet").lists(column);
    whole.sort();
    rows.sort();
    assert!(rows == whole, "{command}");

    let held_out = |name: &str| scratch.path(name).exists().then(|| scratch.table(name).batches);
    assert_eq!(
        held_out(&format!("shards/00000-of-{count:05}.eval.parquet")),
        held_out("out.eval.parquet"),
        "{command}"
    );
    let summary = |name| {
        serde_json::from_str::<Value>(&scratch.data(&format!("inspect {name} --json")).ok().stdout).unwrap()
    };
    let [joint, whole] = ["shards", "out.parquet"].map(summary);
    for key in ["counts", "sources", "longest_row", "largest_id", "chat_template"] {
        assert_eq!(joint["manifest"][key], whole["manifest"][key], "{command}: {key}");
    }
}

#[test]
fn shards_hold_the_rows_and_the_split_of_one_run_for_every_command() {
    let scratch = scratch();
    for (command, column) in [
        ("prepare imdb --control", "prompt_ids"),
        ("prepare gsm8k", "prompt_ids"),
        ("stepwise --limit 77", "input_ids"),
        ("preference --eval-rows 30", "chosen_ids"),
        ("prompts --dedup", "prompt_ids"),
        ("sft --limit 2", "input_ids"),
    ] {
        assert_shards_make_the_whole(&scratch, &format!("{command} --sample"), column, 3);
    }
}

/// Past the first 50,000 rows, a shard converts only some of the others' rows.
#[test]
fn so_do_they_on_a_large_input_with_repeated_prompts_and_dropped_rows() {
    let scratch = scratch();
    let row = |number: usize| match number % 7 {
        0 => {
            json!({ "prompt": (number % 90_001).to_string(), "completions": ["step ".repeat(30)], "labels": [true] })
        }
        _ => solution(number % 90_001),
    };
    scratch.write("rows.jsonl", lines((0..200_000).map(row)));
    scratch.write("test.jsonl", solutions(5..50));
    scratch.write(
        "mix.toml",
        "[[source]]\ninput = 'rows.jsonl'\nweight = 2\n[[source]]\ninput = 'test.jsonl'\n",
    );
    scratch.write("drawn.toml", "[[source]]\ninput = 'rows.jsonl'\nweight = 0.3\n");
    for flags in [
        "--input rows.jsonl",
        "--input rows.jsonl --eval-rows 12000",
        "--input rows.jsonl --eval-input test.jsonl",
        "--input test.jsonl --input rows.jsonl --eval-rows 0 --where prompt<>'99'",
        "--input rows.jsonl --dedup",
        "--mix mix.toml",
        "--mix drawn.toml",
    ] {
        assert_shards_make_the_whole(&scratch, &format!("stepwise --max-length 20 {flags}"), "input_ids", 3);
    }
}

#[test]
fn a_missing_repeated_or_foreign_shard_is_named() {
    let scratch = scratch();
    scratch.write("rows.jsonl", solutions(0..60_000));
    let shard = |index, flags: &str| {
        scratch
            .data(&format!(
                "stepwise --input rows.jsonl --model gpt2 --eval-rows 0 --shard {index}/3 {flags}"
            ))
            .ok()
    };
    let train = |data: &str| scratch.train(&format!("--data {data} --dry-run"));
    [0, 2].into_iter().for_each(|index| drop(shard(index, "")));
    train("shards").fails(1, &["only 2 of the 3 shards", "missing are 1/3"]);
    train(&shard_name("shards", 0, 3)).fails(1, &["missing are 1/3, 2/3"]);

    let stray = ["00001-of-00003.parquet does not belong with"];
    shard(1, "--seed 1");
    train("shards").fails(1, &stray);
    // Only the last row differs, which is another shard's.
    scratch.write("other.jsonl", solutions(0..59_999) + &solutions(7..8));
    scratch.data("stepwise --input other.jsonl --model gpt2 --eval-rows 0 --shard 1/3").ok();
    train("shards").fails(1, &stray);
    shard(1, "");
    train("shards/*.parquet").ok();

    shard(1, "--out shards/again.parquet");
    train("shards").fails(1, &["again.parquet are both shard 1/3"]);
    scratch.data("stepwise --sample --model gpt2 --out shards/again.parquet").ok();
    train("shards").fails(1, &["again.parquet does not belong with"]);
    train("nowhere/*").fails(1, &["has no Parquet file"]);
}

#[test]
fn a_shard_is_not_written_over_another_and_its_number_is_checked() {
    let scratch = scratch();
    let shard =
        |shard: &str| scratch.data(&format!("sft --sample --model gpt2 --out one.parquet --shard {shard}"));
    shard("0/2").ok();
    shard("1/2").fails(1, &["one.parquet is shard 0/2", "its own --out"]);
    ["2/2", "1", "0/0", "0/1001"]
        .into_iter()
        .for_each(|wrong| drop(shard(wrong).fails(2, &["from 0 to N-1"])));
}

#[test]
fn a_run_on_shards_never_trains_on_held_out_rows_and_resumes_without_them() {
    let scratch = scratch();
    scratch.write("rows.jsonl", solutions(0..100));
    (0..2).for_each(|index| {
        drop(
            scratch
                .data(&format!("stepwise --input rows.jsonl --model gpt2 --shard {index}/2 --out a[1]"))
                .ok(),
        )
    });
    let printed = scratch.train("--data a[1]/* --steps 1 --out run").ok().stdout;
    assert!(printed.contains("on 98 rows"), "{printed}");
    std::fs::remove_dir_all(scratch.path("a[1]")).unwrap();
    scratch.train("--resume run --steps 2").ok();
    assert!(scratch.events("run", "eval").iter().map(|line| &line["rows"]).eq([&json!(2); 3]));
}
