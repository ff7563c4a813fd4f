//! Each fault is named before training starts, and leaves no run folder.

use std::sync::Arc;

use arrow::array::StringArray;
use rlhf_tests::{Scratch, write_parquet};
use serde_json::json;

use crate::{on, scratch, write_columns};

#[track_caller]
fn refuses(scratch: &Scratch, flags: &str, words: &[&str]) {
    scratch.train(flags).fails(1, words);
    assert!(!scratch.path("runs").exists());
}

#[test]
fn a_missing_cut_off_or_untokenized_file_is_named() {
    let scratch = scratch();
    refuses(&scratch, "--data absent.parquet", &["absent.parquet", "No such file"]);
    let whole = scratch.read("dpo.parquet");
    scratch.write("dpo.parquet", &whole[..whole.len() / 2]);
    refuses(&scratch, &on("dpo"), &["dpo.parquet", "cut off"]);
    write_parquet(scratch.path("dpo.parquet"), &[("text", Arc::new(StringArray::from(vec!["a"])))]);
    refuses(&scratch, &on("dpo"), &["only: text", "rlhf-data"]);
    write_parquet(scratch.path("ppo.parquet"), &[("prompt_ids", Arc::new(StringArray::from(vec!["a"])))]);
    refuses(&scratch, &on("ppo"), &["`prompt_ids` is text, and must be a list of integers"]);
}

#[test]
fn a_faulty_row_is_named() {
    let scratch = scratch();
    let faults = [
        ("dpo", json!({ "prompt_ids": [[1]], "chosen_ids": [[1]] }), "no column `rejected_ids`"),
        (
            "dpo",
            json!({ "prompt_ids": [[1], [1]], "chosen_ids": [[1], []], "rejected_ids": [[2], [2]] }),
            "row 2: `chosen_ids` is empty",
        ),
        ("ppo", json!({ "prompt_ids": [] }), "no rows"),
        ("ppo", json!({ "prompt_ids": [[1], [-1]] }), "row 2: `prompt_ids` holds the negative id -1"),
        ("ppo", json!({ "prompt_ids": [[320]] }), "token id 320"),
        (
            "ppo",
            json!({ "prompt_ids": [vec![1], vec![1; 120]] }),
            "row 2 of ppo.parquet has 120 tokens, and with 9 new ones",
        ),
        (
            "prm",
            json!({ "input_ids": [vec![1; 129]], "labels": [vec![1; 129]] }),
            "row 1 of prm.parquet has 129 tokens",
        ),
        ("prm", json!({ "input_ids": [[1, 2]], "labels": [[1]] }), "they must match"),
        ("prm", json!({ "input_ids": [[1]], "labels": [[2]] }), "`labels` holds 2"),
        ("prm", json!({ "input_ids": [[1]], "labels": [[-100]] }), "nothing to learn"),
    ];
    for (method, columns, words) in faults {
        write_columns(&scratch, &format!("{method}.parquet"), &columns);
        refuses(&scratch, &on(method), &[words]);
    }
}

#[test]
fn a_damaged_file_never_panics() {
    let scratch = scratch();
    scratch.data("stepwise --model gpt2 --sample --limit 20 --eval-rows 0").ok();
    let whole = scratch.read("out.parquet");
    // Every byte of the first page's header, and a sample of the rest.
    for position in (4..40).chain((40..whole.len()).step_by(23)) {
        let mut damaged = whole.clone();
        damaged[position] ^= 0x55;
        scratch.write("out.parquet", damaged);
        let outcome = scratch.train("--data out.parquet --steps 1").outcome();
        assert!(matches!(outcome.code, Some(0..=2)), "{position}: {outcome:?}");
    }
}

#[test]
fn a_file_without_a_manifest_needs_its_model_and_an_open_method_named() {
    let scratch = scratch();
    scratch.train("--data dpo.parquet").fails(2, &["--model"]);
    scratch.train("--data prm.parquet --model gpt2").fails(2, &["--method prm"]);
    scratch.train("--data dpo.parquet --model gpt2").ok();
}

#[test]
fn data_made_for_another_vocabulary_or_other_special_tokens_is_refused() {
    let scratch = scratch().with_model("t5");
    scratch.data("stepwise --sample --model t5 --step-separator ;").ok();
    refuses(&scratch, "--data out.parquet --model gpt2", &["was made for", "another vocabulary"]);
    scratch.data("stepwise --sample --model gpt2").ok();
    scratch.edit_json("gpt2/tokenizer_config.json", |config| config["eos_token"] = "!".into());
    refuses(&scratch, "--data out.parquet", &["another set of special tokens"]);
}

#[test]
fn a_prepared_row_longer_than_the_context_is_refused_with_the_flag_that_fixes_it() {
    let scratch = scratch();
    scratch.write(
        "in.jsonl",
        json!({ "prompt": "7".repeat(200), "completions": ["1"], "labels": [1] }).to_string(),
    );
    scratch
        .data("stepwise --input in.jsonl --model gpt2 --max-length 999")
        .fails(0, &["over this model's context"]);
    refuses(&scratch, "--data out.parquet", &["row 1 of out.parquet has 203 tokens", "--max-length 128"]);
}

#[test]
fn held_out_rows_of_another_file_are_refused() {
    let scratch = scratch();
    scratch.data("stepwise --sample --model gpt2").ok();
    scratch.data("stepwise --sample --model gpt2 --seed 1 --out other.parquet").ok();
    scratch.write("out.eval.parquet", scratch.read("other.eval.parquet"));
    refuses(&scratch, "--data out.parquet", &["out.eval.parquet does not belong"]);
}

#[test]
fn a_faulty_model_is_named() {
    let faults = [
        ("model_type", json!("mamba"), "`mamba`"),
        ("n_layer", json!(4), "no weight named transformer.h.3"),
        ("n_embd", json!(48), "has the shape"),
        ("activation_function", json!("mish"), "`mish`"),
    ];
    for (key, value, words) in faults {
        let scratch = scratch();
        scratch.edit_json("gpt2/config.json", |config| config[key] = value);
        refuses(&scratch, &on("dpo"), &[words]);
    }
    let scratch = scratch();
    refuses(&scratch, &format!("{} --unfrozen-layers 4", on("dpo")), &["only 3 layers"]);
    refuses(&scratch, &format!("{} --model some/model", on("dpo")), &["some/model", "HF_HUB_OFFLINE"]);
    let whole = scratch.read("gpt2/model.safetensors");
    scratch.write("gpt2/model.safetensors", &whole[..whole.len() - 1]);
    refuses(&scratch, &on("dpo"), &["model.safetensors", "cut off"]);
}

#[test]
fn a_run_whose_loss_is_not_finite_stops_and_saves_no_model() {
    let scratch = scratch();
    let mut weights = scratch.read("gpt2/model.safetensors");
    let half = weights.len() / 2;
    weights[half..half + 8].fill(0xff);
    scratch.write("gpt2/model.safetensors", weights);
    scratch
        .train(&format!("{} --steps 9 --out run", on("dpo")))
        .fails(1, &["step 1 is skipped", "not finite at step 3"]);
    assert!(!scratch.path("run/model").exists());
}

#[test]
fn weights_that_overflowed_are_not_saved() {
    let scratch = scratch();
    scratch.train(&format!("{} --steps 1 --lr 1e39 --out run", on("dpo"))).fails(1, &["overflowed", "--lr"]);
    assert!(!scratch.path("run/model").exists());
}

#[test]
fn a_process_that_cannot_reach_the_others_of_its_launcher_refuses_to_train_alone() {
    let scratch = scratch();
    for variable in ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS", "WORLD_SIZE"] {
        let cause = if cfg!(feature = "mpi") { "cannot reach the others" } else { "make mpi" };
        scratch.train(&on("dpo")).env(variable, "4").fails(2, &["one of 4 processes", cause, variable]);
        scratch.train("generate --model gpt2 a").env(variable, "4").fails(2, &["is for one process"]);
        assert!(!scratch.path("runs").exists());
    }
    // A batch script has the job's number of tasks, and is itself one process.
    scratch.train(&on("dpo")).env("SLURM_NTASKS", "4").env("SLURM_STEP_NUM_TASKS", "1").ok();
}
