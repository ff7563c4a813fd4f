//! Each method learns, and says so truthfully on the held-out rows.

use rlhf_tests::Scratch;
use serde_json::{Value, json};

use crate::{figures, on, scratch, write_columns};

fn last_samples(scratch: &Scratch, rows: usize) -> Vec<Value> {
    let mut samples = scratch.json_lines("run/samples.jsonl");
    samples.split_off(samples.len() - rows)
}

/// A step is right if it repeats the prompt's digit, so its own text says nothing.
#[test]
fn a_prm_learns_labels_that_depend_on_earlier_text() {
    let scratch = scratch();
    let row = |n: u64| {
        let bits = n.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40;
        let steps: Vec<_> = (1..4).map(|step| bits >> step & 1).collect();
        let labels: Vec<_> = steps.iter().map(|&digit| digit == bits & 1).collect();
        let steps: Vec<_> = steps.iter().map(u64::to_string).collect();
        let prompt = format!("{}{}:", bits & 1, char::from(b'a' + (n % 26) as u8));
        format!("{}\n", json!({ "prompt": prompt, "completions": steps, "labels": labels }))
    };
    scratch.write("in.jsonl", String::from_iter((0..2000).map(row)));
    scratch.data("stepwise --model gpt2 --input in.jsonl --eval-rows 300").ok();
    scratch.train("--data out.parquet --lr 3e-3 --batch-size 16 --steps 600 --eval-every 600 --out run").ok();
    let balanced = figures(&scratch, "run", "eval", "balanced_accuracy");
    assert!(balanced[0] == 0.5 && balanced[1] > 0.9, "{balanced:?}");
}

#[test]
fn prm_figures_follow_their_definitions_and_f1_leaves_out_cut_rows() {
    let scratch = scratch();
    let row = |steps: &str, labels: Value| {
        let steps: Vec<_> = steps.split(' ').collect();
        format!("{}\n", json!({ "prompt": "", "completions": steps, "labels": labels }))
    };
    // The model learns that "y" is right and "n" wrong.
    scratch.write(
        "in.jsonl",
        [row("y y n", json!([1, 1, 0])), row("n y", json!([0, 1])), row("y n y", json!([1, 0, 1]))].concat(),
    );
    let held_out = [
        row("y y", json!([1, 1])),
        row("y n", json!([1, 1])),
        row("y n", json!([1, 0])),
        row("n y", json!([0, 1])),
        row("y", json!([0])),
        row("y y 0123456789", json!([1, 1, 0])),
    ];
    scratch.write("held.jsonl", held_out.concat());
    scratch.data("stepwise --model gpt2 --input in.jsonl --eval-input held.jsonl --max-length 8 --step-separator ;").ok();
    scratch.train("--data out.parquet --lr 1e-2 --steps 150 --out run").ok();
    let last = scratch.events("run", "eval").pop().unwrap();
    let (on_right, on_wrong) = (1.0 / 2.0, 2.0 / 3.0);
    assert_eq!(last["accuracy"], 9.0 / 11.0);
    assert_eq!(last["balanced_accuracy"], (7.0 / 8.0 + 2.0 / 3.0) / 2.0);
    assert_eq!(last["f1"], 2.0 * on_right * on_wrong / (on_right + on_wrong));
}

#[test]
fn dpo_learns_the_chosen_answer_and_its_end_and_exact_match_ignores_case() {
    let scratch = scratch();
    // Ids 32 and 33 are "A" and "B"; 64 and 65 are "a" and "b".
    let pairs = |chosen: Value| json!({ "prompt_ids": [[1], [2]], "chosen_ids": chosen, "rejected_ids": [[319], [319]] });
    write_columns(&scratch, "dpo.parquet", &pairs(json!([[64, 65, 319], [65, 319]])));
    write_columns(&scratch, "dpo.eval.parquet", &pairs(json!([[32, 33, 319], [65, 65, 319]])));
    scratch.train(&format!("{} --lr 1e-2 --beta 0.01 --steps 100 --out run", on("dpo"))).ok();
    assert_eq!(figures(&scratch, "run", "eval", "exact_match"), [0.0, 0.5]);
    let sample = &last_samples(&scratch, 2)[0];
    assert_eq!(sample, &json!({ "step": 100, "prompt": "\"", "completion": "ab", "target": "AB" }));
}

#[test]
fn ppo_raises_the_held_out_reward_for_either_label() {
    for label in ["POSITIVE", "0"] {
        let scratch = scratch();
        write_columns(&scratch, "ppo.parquet", &json!({ "prompt_ids": [[68]] }));
        write_columns(&scratch, "ppo.eval.parquet", &json!({ "prompt_ids": vec![[68]; 200] }));
        let flags = "--new-tokens 1 --rollouts 64 --batch-size 32 --rounds 25 --lr 3e-3 --kl-coef 0 --eval-every 999 --out run";
        let shown = scratch.train(&format!("{} {flags} --reward-label {label}", on("ppo"))).ok().stdout;
        let (rewards, samples) = (figures(&scratch, "run", "eval", "reward"), last_samples(&scratch, 200));
        let first: Vec<f64> = scratch.json_lines("run/samples.jsonl")[..200]
            .iter()
            .map(|s| s["reward"].as_f64().unwrap())
            .collect();
        let deviation =
            (first.iter().map(|reward| (reward - rewards[0]).powi(2)).sum::<f64>() / 200.0).sqrt();
        assert!(rewards[1] > rewards[0] + deviation / 2.0, "{rewards:?}, deviation {deviation}");
        assert_eq!(samples[0]["step"], 200);
        assert!(
            shown.contains("\nbefore  [")
                && shown.contains("\nafter   [")
                && !shown.contains(['\u{1b}', '\r'])
        );
    }
}

#[test]
fn evaluation_comes_at_the_start_every_so_often_and_at_the_end_and_changes_no_weight() {
    let scratch = scratch();
    scratch.write("ppo.eval.parquet", scratch.read("ppo.parquet"));
    for (every, steps) in [(4, &[0.0, 4.0, 8.0, 10.0][..]), (0, &[])] {
        scratch
            .train(&format!(
                "{} --steps 10 --lr 1e-3 --eval-every {every} --eval-rows 3 --out {every}",
                on("ppo")
            ))
            .ok();
        assert_eq!(figures(&scratch, &every.to_string(), "eval", "step"), steps);
        assert_eq!(scratch.json_lines(&format!("{every}/samples.jsonl")).len(), 3 * steps.len());
    }
    assert!(scratch.read("0/model/model.safetensors") == scratch.read("4/model/model.safetensors"));
}
