//! Faults in training that other trainers have shipped. Those of batch splitting and sampling are in
//! `oracles.rs`, those of resuming in `resume.rs`, and that of logits in `memory.rs`.

use std::f64::consts::LN_2;

use rlhf_tests::Scratch;
use serde_json::{Value, json};

use crate::{figures, on, scratch, with_held_out};

fn printed(scratch: &Scratch, line: &str) -> Vec<Value> {
    scratch.train(line).ok().stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn the_first_dpo_loss_and_a_new_heads_first_loss_are_ln_2() {
    let scratch = scratch();
    for method in ["dpo", "prm"] {
        scratch.train(&format!("{} --steps 1 --out {method}", on(method))).ok();
        assert!((figures(&scratch, method, "step", "loss")[0] - LN_2).abs() < 1e-12, "{method}");
    }
}

#[test]
fn an_epochs_short_last_batch_is_averaged_over_the_rows_in_it() {
    let scratch = scratch();
    let row = json!({ "prompt": "1", "chosen": "2", "rejected": "3" });
    scratch.write("in.jsonl", format!("{row}\n").repeat(5));
    scratch.data("preference --model gpt2 --input in.jsonl --eval-rows 0").ok();
    scratch.train("--data out.parquet --batch-size 4 --lr 0 --out run").ok();
    let [tokens, losses, norms] =
        ["tokens", "loss", "grad_norm"].map(|name| figures(&scratch, "run", "step", name));
    assert!(
        tokens[0] == 4.0 * tokens[1]
            && (losses[1] - LN_2).abs() < 1e-12
            && (norms[1] / norms[0] - 1.0).abs() < 1e-5
    );
}

#[test]
fn a_rows_score_does_not_depend_on_its_neighbours_so_no_padding_is_ever_scored() {
    let scratch = scratch();
    scratch.train(&format!("{} --lr 1e-2 --out run", on("prm"))).ok();
    let row = |text: &str| {
        json!({ "prompt": text, "completion": text, "completions": [text], "labels": [true] }).to_string()
            + "\n"
    };
    for (command, flags, name) in [
        ("stepwise", "--model run/model", "step_rewards"),
        ("sft", "--reward classifier --reward-model distilbert", "reward"),
    ] {
        let [alone, among] =
            [vec!["good"], vec!["a much longer and very bad film", "good", "no"]].map(|texts| {
                scratch.write("in.jsonl", String::from_iter(texts.iter().copied().map(row)));
                scratch.data(&format!("{command} --model gpt2 --input in.jsonl --eval-rows 0")).ok();
                let score = printed(&scratch, &format!("score --data out.parquet {flags}"))[texts.len() / 2]
                    [name]
                    .clone();
                score.as_f64().or(score[0].as_f64()).unwrap()
            });
        assert!((alone - among).abs() < 1e-6 && alone != 0.5, "{command}: {alone} {among}");
    }
}

#[test]
fn a_reference_that_shares_frozen_layers_never_drifts() {
    let scratch = with_held_out();
    // Each step's loss is over all rows, so the last is that of the model before it, against the run's reference.
    let line =
        format!("{} --batch-size 100 --lr 1e-2 --warmup 0 --weight-decay 1 --unfrozen-layers 1", on("dpo"));
    scratch.train(&format!("{line} --steps 5 --out shorter")).ok();
    scratch.train(&format!("{line} --steps 6 --out run")).ok();
    let fresh = printed(&scratch, "eval --data dpo.parquet --model shorter/model --reference gpt2 --json")[0]
        ["loss"]
        .as_f64()
        .unwrap();
    assert!((figures(&scratch, "run", "step", "loss")[5] - fresh).abs() < 1e-5 && fresh < 0.6, "{fresh}");
}

#[test]
fn the_kl_controller_compares_a_responses_whole_kl_with_its_target() {
    let scratch = scratch();
    scratch
        .train(&format!(
            "{} --rounds 3 --lr 1e-2 --ignore-eos --kl-penalty full --kl-target 1e9 --out probe",
            on("ppo")
        ))
        .ok();
    let kl = figures(&scratch, "probe", "round", "kl")[1];
    // The nine tokens together are over this target, and each alone is far under it.
    let flags = format!(
        "--rounds 3 --lr 1e-2 --ignore-eos --kl-penalty full --kl-target {} --kl-horizon 60",
        kl / 2.0
    );
    scratch.train(&format!("{} {flags} --out run", on("ppo"))).ok();
    let weights = figures(&scratch, "run", "round", "kl_coef");
    assert!(
        (weights[1] / weights[0] - 0.98).abs() < 1e-9 && (weights[2] / weights[1] - 1.02).abs() < 1e-9,
        "{weights:?}"
    );
}
