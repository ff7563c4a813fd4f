use serde_json::{Value, json};

use crate::{METHODS, figures, on, scratch};

#[test]
fn a_run_is_never_overwritten() {
    let scratch = scratch();
    scratch.train(&format!("{} --out run", on("dpo"))).ok();
    let metrics = scratch.read("run/metrics.jsonl");
    scratch.train(&format!("{} --out run", on("dpo"))).fails(1, &["run already exists", "--out"]);
    assert_eq!(scratch.read("run/metrics.jsonl"), metrics);
}

#[test]
fn the_saved_model_is_the_one_trained_and_can_be_trained_further() {
    let scratch = scratch();
    scratch.write("prm.eval.parquet", scratch.read("prm.parquet"));
    scratch
        .train(&format!("{} --steps 5 --lr 1e-2 --save-every 2 --unfrozen-layers 1 --out first", on("prm")))
        .ok();
    scratch.train(&format!("{} --model first/model --out second", on("prm"))).ok();
    let [first, second] = ["first", "second"].map(|run| figures(&scratch, run, "eval", "loss"));
    assert!(first[0] != first[1] && first[1] == second[0], "{first:?} {second:?}");
}

#[test]
fn a_run_folder_holds_its_files_and_nothing_half_written() {
    let scratch = scratch();
    for method in METHODS {
        scratch.train(&format!("{} --save-every 1 --out {method}", on(method))).ok();
        let mut names: Vec<_> =
            scratch.path(method).read_dir().unwrap().map(|entry| entry.unwrap().file_name()).collect();
        names.sort();
        assert_eq!(
            names,
            [
                ".lock",
                "checkpoints",
                "config.toml",
                "metrics.jsonl",
                "model",
                "report.html",
                "samples.jsonl",
                "tensorboard"
            ]
        );
        assert!(figures(&scratch, method, "step", "elapsed_s").is_sorted());
        assert!(scratch.events(method, "step").iter().all(|line| line["tokens"].as_u64() > Some(0)));
    }
    let generation: Value =
        serde_json::from_slice(&scratch.read("ppo/model/generation_config.json")).unwrap();
    assert_eq!(generation["eos_token_id"], 319);
}

#[test]
fn a_prm_is_saved_with_its_separator() {
    let scratch = scratch();
    scratch.data(r"stepwise --model gpt2 --sample --step-separator \n\n --limit 20").ok();
    scratch.train("--data out.parquet --out run").ok();
    let config: Value = serde_json::from_slice(&scratch.read("run/model/config.json")).unwrap();
    assert_eq!(
        (&config["step_separator"], &config["architectures"]),
        (&json!("\n\n"), &json!(["GPT2ForTokenClassification"]))
    );
}

#[test]
fn a_round_with_every_response_masked_changes_nothing() {
    let scratch = scratch();
    scratch
        .train(&format!(
            "{} --truncated mask --new-tokens 1 --temperature 100 --rollouts 1 --rounds 1 --no-shuffle --out run",
            on("ppo")
        ))
        .ok();
    assert_eq!(figures(&scratch, "run", "round", "cut_off"), [1.0]);
    assert_eq!(figures(&scratch, "run", "step", "grad_norm"), [0.0; 4]);
}
