//! Against a mock hub on this machine.

use std::time::Duration;

use rlhf_tests::{MockHub, Scratch, fixture};
use serde_json::json;

use crate::inputs::write_solutions;
use crate::{lines, prompts, scratch, solutions};

const CONVERTED: &str = "refs/convert/parquet";

fn hub_with_model() -> MockHub {
    let hub = MockHub::start();
    hub.add_model("openai-community/gpt2", fixture("models/gpt2"));
    hub
}

#[test]
fn the_default_dataset_and_model_come_from_the_hub_and_then_from_the_cache() {
    let (hub, scratch) = (hub_with_model(), Scratch::new());
    for (split, rows) in [("train", 3), ("test", 2)] {
        write_solutions(&scratch, "rows", rows);
        hub.add_dataset_file(
            "trl-lib/math_shepherd",
            CONVERTED,
            &format!("default/{split}/0000.parquet"),
            scratch.read("rows"),
        );
    }
    scratch.data("stepwise").hub(&hub.url()).ok();
    assert_eq!(prompts(&scratch, "out.parquet"), [0, 1, 2]);
    let online = scratch.read("out.parquet");

    let requests = hub.requests();
    scratch.data("stepwise --out offline.parquet").hub(&hub.url()).env("HF_HUB_OFFLINE", "1").ok();
    scratch.data("stepwise --out down.parquet").hub(&MockHub::closed_url()).ok();
    assert_eq!(hub.requests(), requests);
    assert!(scratch.read("offline.parquet") == online && scratch.read("down.parquet") == online);
}

#[test]
fn imdb_holds_out_the_first_test_rows_with_the_sampler_restarted() {
    let (hub, scratch) = (hub_with_model(), Scratch::new());
    for (split, letter) in [("train", "z"), ("test", "q"), ("unsupervised", "x")] {
        let rows = lines(vec![json!({ "text": letter.repeat(201) }); 150]);
        hub.add_dataset_file("stanfordnlp/imdb", "main", &format!("plain_text/{split}-00000.jsonl"), rows);
    }
    scratch.data("prepare imdb").hub(&hub.url()).ok();
    let [training, held_out] =
        ["out.parquet", "out.eval.parquet"].map(|name| scratch.table(name).texts("prompt"));
    assert_eq!(training.len(), 150);
    assert_eq!(held_out, training[..100].iter().map(|prompt| prompt.replace('z', "q")).collect::<Vec<_>>());
}

#[test]
fn a_dataset_with_several_configs_asks_for_one() {
    let (hub, scratch) = (MockHub::start(), scratch());
    for (config, rows) in [("easy", 0..1), ("hard", 1..2)] {
        hub.add_dataset_file("some/set", CONVERTED, &format!("{config}/train/0000.jsonl"), solutions(rows));
    }
    scratch
        .data("stepwise --model gpt2 --input hf://datasets/some/set")
        .hub(&hub.url())
        .fails(1, &["easy, hard"]);
    scratch.data("stepwise --model gpt2 --input hf://datasets/some/set/hard").hub(&hub.url()).ok();
    assert_eq!(prompts(&scratch, "out.parquet"), [1]);
}

#[test]
fn an_unreachable_hub_is_named_with_the_forms_that_need_none() {
    let (scratch, url) = (scratch(), MockHub::closed_url());
    let forms = ["rlhf-data prepare sql --input FILE", "rlhf-data prepare sql --sample"];
    scratch.data("prepare sql --model gpt2").hub(&url).fails(1, &[&url, forms[0], forms[1]]);
    scratch.data("prepare sql --model gpt2").fails(1, &["HF_HUB_OFFLINE", forms[0], forms[1]]);
    scratch
        .data("prepare sql --sample")
        .hub(&url)
        .fails(1, &["cannot reach the hub", "openai-community/gpt2"]);
    assert!(!scratch.path("out.parquet").exists());
}

#[test]
fn a_silent_hub_is_given_up_on() {
    let (hub, scratch) = (MockHub::start(), scratch());
    hub.add_dataset_file("some/set", "main", "train.jsonl", solutions(0..1));
    hub.slow_down(Duration::from_secs(600));
    let run = scratch.data("stepwise --model gpt2 --input hf://datasets/some/set").hub(&hub.url());
    run.env("HF_HUB_ETAG_TIMEOUT", "1").fails(1, &["no answer for 1 seconds"]);
}

#[test]
fn a_gated_model_needs_its_token_which_is_never_written_down() {
    let (hub, scratch) = (hub_with_model(), Scratch::new());
    hub.require_token("the-secret");
    scratch.data("stepwise --sample").hub(&hub.url()).fails(1, &["HF_TOKEN"]);
    let outcome = scratch.data("stepwise --sample").hub(&hub.url()).env("HF_TOKEN", "the-secret").ok();
    assert!(!format!("{outcome:?}{}", scratch.table("out.parquet").manifest).contains("the-secret"));
}

#[test]
fn a_config_a_split_and_a_revision_choose_the_files() {
    let (hub, scratch) = (hub_with_model(), Scratch::new());
    let files = [
        (CONVERTED, "easy/train"),
        (CONVERTED, "hard/train"),
        (CONVERTED, "hard/test"),
        ("v1", "hard/train"),
        ("refs/pr/2", "hard/train"),
    ];
    for (number, (revision, folder)) in files.into_iter().enumerate() {
        hub.add_dataset_file("a/b", revision, &format!("{folder}/0.jsonl"), solutions(number..number + 1));
    }
    for (address, number) in [("/hard", 1), ("/hard --split test", 2), ("@v1/hard", 3), ("@refs%2Fpr%2F2", 4)]
    {
        scratch.data(&format!("stepwise --input hf://datasets/a/b{address}")).hub(&hub.url()).ok();
        assert_eq!(prompts(&scratch, "out.parquet"), [number]);
    }
    scratch.data("stepwise --input hf://datasets/a/b@v9").hub(&hub.url()).fails(1, &["no dataset a/b at v9"]);
    scratch.data("stepwise --input hf://datasets/a/b@..%2Fx").hub(&hub.url()).fails(1, &["not a branch"]);
}

#[test]
fn gsm8k_reads_the_main_config_and_holds_out_its_test_split_with_final_numbers_as_targets() {
    let (hub, scratch) = (hub_with_model(), Scratch::new());
    let row = |question, answer| format!("{}\n", json!({ "question": question, "answer": answer }));
    for (file, rows) in [
        ("main/train.jsonl", row("How many?", "2 × 600 = 1,200\n#### 1,200") + &row("How cold?", "#### -3")),
        ("main/test.jsonl", row("How far?", "#### 7\n")),
        ("socratic/train.jsonl", row("Why?", "#### 1")),
    ] {
        hub.add_dataset_file("openai/gsm8k", "main", file, rows.into_bytes());
    }
    scratch.data("prepare gsm8k").hub(&hub.url()).ok();
    let columns = |file| ["prompt", "target"].map(|name| scratch.table(file).texts(name));
    assert_eq!(json!(columns("out.parquet")), json!([["How many?", "How cold?"], ["1200", "-3"]]));
    assert_eq!(json!(columns("out.eval.parquet")), json!([["How far?"], ["7"]]));
    scratch.write("in.jsonl", row("How many?", "It is 7."));
    scratch.data("prepare gsm8k --input in.jsonl").hub(&hub.url()).fails(1, &["line 1", "#### NUMBER"]);
}
