//! `--words`, `--tokens` and `--control`.

use rlhf_tests::{MockHub, Scratch};
use serde_json::json;

use crate::{lines, scratch};

fn reviews(word: &str, count: usize) -> String {
    lines((0..count).map(|number| json!({ "text": format!("{word}\t{number}  and so on") })))
}

#[test]
fn words_come_from_train_and_then_test_and_the_last_64_are_held_out() {
    let (hub, scratch) = (MockHub::start(), scratch());
    for (split, count) in [("train", 300), ("test", 100), ("unsupervised", 7)] {
        hub.add_dataset_file("stanfordnlp/imdb", "main", &format!("{split}.jsonl"), reviews(split, count));
        scratch.write(&format!("set/{split}.jsonl"), reviews(split, count));
    }
    let openings = |word, count| (0..count).map(move |number| format!("{word} {number}"));
    let all: Vec<_> = openings("train", 300).chain(openings("test", 100)).collect();
    for (flags, training, held_out) in [
        ("", 0..336, 336..400),
        ("--input set", 0..336, 336..400),
        ("--input set --split train", 0..240, 240..300),
        ("--input set --eval-input set", 0..300, 300..364),
    ] {
        scratch.data(&format!("prepare imdb --model gpt2 --words 2 {flags}")).hub(&hub.url()).ok();
        assert_eq!(scratch.table("out.parquet").texts("prompt"), all[training], "{flags}");
        assert_eq!(scratch.table("out.eval.parquet").texts("prompt"), all[held_out], "{flags}");
    }
}

#[test]
fn a_review_with_too_few_tokens_or_no_word_is_dropped_and_counted() {
    let scratch = scratch();
    scratch.write("set/train.jsonl", lines(["zzzz", "zzzzz", " "].map(|text| json!({ "text": text }))));
    for (flag, kept, dropped) in [
        ("--tokens 5", &["zzzzz"][..], "2 dropped: review shorter than --tokens"),
        ("--words 4", &["zzzz", "zzzzz"], "1 dropped: review with no word"),
    ] {
        let account = scratch.data(&format!("prepare imdb --model gpt2 --input set {flag}")).ok().stdout;
        assert!(account.contains(dropped), "{account}");
        assert_eq!(scratch.table("out.parquet").texts("prompt"), kept);
    }
}

#[test]
fn only_a_control_file_has_targets_and_its_manifest_says_so() {
    let scratch = scratch();
    scratch.write("in.jsonl", reviews("film", 600));
    for control in [false, true] {
        let flag = if control { "--control" } else { "" };
        scratch.data(&format!("prepare imdb --model gpt2 --input in.jsonl --tokens 5 {flag}")).ok();
        for (name, rows) in [("out.parquet", 500), ("out.eval.parquet", 100)] {
            let table = scratch.table(name);
            let options = &table.manifest["recipe"]["options"];
            assert_eq!((&options["control"], &options["tokens"]), (&json!(control), &json!(5)));
            assert_eq!((table.rows(), table.batches[0].column_by_name("target").is_some()), (rows, control));
        }
    }
}

#[test]
fn the_length_limit_spares_the_control_token_and_the_end_token() {
    let scratch = scratch();
    scratch.edit_json("gpt2/config.json", |config| config["is_encoder_decoder"] = true.into());
    scratch.write("in.jsonl", lines([json!({ "text": "zzzzzz" })]));
    let command = "prepare imdb --model gpt2 --input in.jsonl --words 1 --control --max-length";
    assert!(scratch.data(&format!("{command} 4")).ok().stdout.contains("1 shortened: cut by --max-length"));
    let table = scratch.table("out.parquet");
    assert_eq!(table.texts("prompt"), [format!("{}zz", table.texts("target")[0])]);
    assert_eq!(table.lists("prompt_ids")[0][3..], [319]);
    scratch.data(&format!("{command} 2")).fails(2, &["--max-length leaves no room"]);
}

#[test]
fn options_that_cannot_work_are_refused() {
    let scratch = Scratch::new().with_model("t5");
    for (flags, cause) in [
        ("--control", "`0` to be one token, and this tokenizer makes it 2 tokens"),
        ("--words 4 --tokens 5", "cannot be used with"),
        ("--tokens 0", "--tokens"),
    ] {
        scratch.data(&format!("prepare imdb --sample --model t5 {flags}")).fails(2, &[cause]);
    }
}
