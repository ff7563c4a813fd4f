use std::assert_matches;

use rlhf_tests::{Run, Scratch, expected, fixture};
use serde_json::json;

use crate::{lines, scratch};

#[test]
fn every_recipe_writes_the_ids_and_labels_of_the_python_oracle() {
    for (case, columns) in expected("prepared").as_object().unwrap() {
        let (recipe, model) = case.split_once(' ').unwrap();
        let scratch = Scratch::new().with_model(model);
        let command = if recipe == "stepwise" { recipe.into() } else { format!("prepare {recipe}") };
        let input = fixture(&format!("data/{recipe}.jsonl"));
        scratch
            .data(&format!("{command} --model {model} --eval-rows 0 --max-length 128"))
            .flag("--input", input)
            .ok();
        for (name, rows) in columns.as_object().unwrap() {
            assert_eq!(&json!(scratch.table("out.parquet").lists(name)), rows, "{name} of {case}");
        }
    }
}

#[test]
fn imdbs_variants_and_bbh_write_the_prompts_of_the_python_oracle() {
    let scratch = Scratch::new();
    for (case, columns) in expected("prompts").as_object().unwrap() {
        let words = case.split(' ').map(|word| if word.contains('/') { fixture(word) } else { word.into() });
        words.fold(scratch.data("prepare"), Run::arg).flag("--eval-rows", "0").ok();
        let table = scratch.table("out.parquet");
        for (name, rows) in columns.as_object().unwrap() {
            let ours = if name == "prompt_ids" { json!(table.lists(name)) } else { json!(table.texts(name)) };
            assert_eq!(&ours, rows, "{name} of {case}");
        }
    }
}

#[test]
fn imdb_draws_numpys_lengths_and_keeps_the_decoded_prompt() {
    let scratch = scratch();
    scratch.write("in.jsonl", lines(vec![json!({ "text": "z".repeat(201) }); 12]));
    // From `numpy.random.default_rng(seed).choice(range(2, 8))`.
    let draws: [(u64, _); 2] =
        [(2023, [4, 2, 2, 3, 3, 2, 5, 4, 3, 6, 2, 5]), (1 << 40, [7, 4, 4, 5, 6, 7, 3, 2, 5, 6, 4, 4])];
    for (seed, lengths) in draws {
        scratch.data(&format!("prepare imdb --model gpt2 --input in.jsonl --eval-rows 0 --seed {seed}")).ok();
        assert_eq!(scratch.table("out.parquet").texts("prompt"), lengths.map(|length| "z".repeat(length)));
    }
}

#[test]
fn an_encoder_decoders_prompt_ends_in_one_eos_also_when_the_whole_review_fits() {
    let scratch = Scratch::new().with_model("t5");
    scratch.write("in.jsonl", lines([json!({ "text": format!("good{}", " ".repeat(200)) })]));
    scratch.data("prepare imdb --model t5 --input in.jsonl").ok();
    assert_matches!(scratch.table("out.parquet").lists("prompt_ids")[0][..], [word, 1] if word != 1);
}

fn sql(answer: &str) -> String {
    lines([json!({ "context": "TABLE t (a, b)", "question": "What is b?", "answer": answer })])
}

#[test]
fn an_answer_ends_in_one_eos_also_when_its_text_has_one() {
    let scratch = scratch();
    scratch.write("in.jsonl", sql("SELECT a, b, c FROM t") + &sql("SELECT a, b, c FROM t<|endoftext|>"));
    scratch.data("prepare sql --model gpt2 --input in.jsonl").ok();
    let chosen = scratch.table("out.parquet").lists("chosen_ids");
    assert_eq!(chosen[0], chosen[1]);
    assert_eq!(chosen[0].iter().position(|&id| id == 319), Some(chosen[0].len() - 1));
}

#[test]
fn an_answer_that_needs_the_unknown_token_is_dropped_and_its_characters_are_named() {
    let scratch = Scratch::new().with_model("t5");
    scratch.write("in.jsonl", sql("SELECT a < b") + &sql("SELECT a > b"));
    let account = scratch.data("prepare sql --model t5 --input in.jsonl").ok().stdout;
    assert!(account.contains("1 dropped: answer needs the unknown token, for <"), "{account}");
    assert_eq!(scratch.table("out.parquet").rows(), 1);
}

#[test]
fn a_pair_over_the_length_limit_is_dropped_and_never_cut() {
    let scratch = scratch();
    scratch.write("in.jsonl", sql("SELECT a, b, c FROM t"));
    scratch
        .data("prepare sql --model gpt2 --input in.jsonl --max-length 30")
        .fails(1, &["1 dropped: longer than --max-length"]);
}

#[test]
fn the_manifest_and_the_account_say_what_became_of_every_row() {
    let scratch = scratch();
    let account = scratch
        .data("stepwise --model gpt2 --eval-rows 1")
        .flag("--input", fixture("data/stepwise.jsonl"))
        .ok()
        .stdout;
    let manifest = scratch.table("out.parquet").manifest;
    let dropped = json!({ "no label within the length limit": 1, "no labelled step": 1 });
    let counts = json!({ "read": 7, "written": 4, "held_out": 1, "dropped": dropped, "shortened": { "--max-length": 1 }, "repeated": 0 });
    assert_eq!(manifest["counts"], counts);
    assert_eq!((&manifest["kind"], &manifest["max_length"]), (&json!("stepwise"), &json!(128)));
    assert_eq!(manifest["recipe"]["options"]["step_separator"], "\n");
    assert_eq!(manifest["special_ids"], json!({ "bos": 319, "eos": 319, "pad": null, "end_of_turn": 319 }));
    assert_eq!(manifest["id"], scratch.table("out.eval.parquet").manifest["id"]);
    for line in ["7 rows read", "4 written", "1 held out", "1 shortened", "3 steps contain the separator"] {
        assert!(account.contains(line), "{account}");
    }
    assert!(account.ends_with("rlhf-train --data out.parquet\n"));
}
