use rlhf_models::Task;
use rlhf_tests::{Scratch, assert_near, corpus};

use crate::families::assert_transformers_agrees;
use crate::{DISTILGPT2, GPT2, printed, python, recipe};

const AS_THE_ORACLE: &str = "--no-shuffle --schedule constant --warmup 0 --weight-decay 0 --max-grad-norm 1";

/// From the corpus, or without it from the built-in sample.
fn prepare(name: &str, flags: &str) -> Scratch {
    let (scratch, (command, file)) = (Scratch::new(), recipe(name));
    let run = scratch.data(&format!("{command} --eval-rows 0 {flags}")).real_hub();
    match corpus(file) {
        Some(input) => run.flag("--input", input).ok(),
        None => run.arg("--sample").ok(),
    };
    scratch
}

fn assert_steps_match(scratch: &Scratch, method: &str, model: &str) {
    let flags = format!("--data out.parquet --model {model} --batch-size 4 --steps 4 --lr 1e-5");
    scratch.train(&format!("{flags} {AS_THE_ORACLE} --out run")).real_hub().ok();
    let expected = printed(python(scratch, "benches/peers/oracle.py", &format!("{method} {flags}")));
    let steps = scratch.events("run", "step");
    assert_eq!(steps.len(), 4);
    for (index, step) in steps.iter().enumerate() {
        println!("{method}: {step} for {} and {}", expected["losses"][index], expected["grad_norms"][index]);
        assert_near("loss", &step["loss"], &expected["losses"][index]);
        assert_near("grad_norm", &step["grad_norm"], &expected["grad_norms"][index]);
    }
}

fn assert_transformers_agrees_on_the_saved_model(scratch: &Scratch, task: Task) {
    assert_transformers_agrees(scratch, &[(GPT2, scratch.path("run/model").display().to_string(), task)]);
}

#[test]
#[ignore = "needs the hub and Python"]
fn dpo_on_gpt2_matches_pytorch() {
    let scratch = prepare("sql", "");
    assert_steps_match(&scratch, "dpo", GPT2);
    assert_transformers_agrees_on_the_saved_model(&scratch, Task::Language(None));
}

#[test]
#[ignore = "needs the hub and Python"]
fn prm_on_gpt2_matches_pytorch() {
    let scratch = prepare("stepwise", "--max-length 384");
    // A step at no rate saves gpt2 with its new head, for both sides to start from.
    scratch.train("--data out.parquet --steps 1 --batch-size 1 --lr 0 --out start").real_hub().ok();
    assert_steps_match(&scratch, "prm", "start/model");
    assert_transformers_agrees_on_the_saved_model(&scratch, Task::Steps);
}

#[test]
#[ignore = "needs the hub and Python"]
fn ppo_on_gpt2_matches_pytorch_replaying_its_rollouts() {
    for layers in ["all", "2"] {
        let scratch = prepare("imdb", "");
        let rounds = "--rounds 2 --rollouts 6 --batch-size 4 --ppo-epochs 1 --new-tokens 12 --lr 1e-5 --value-head linear";
        let flags = format!(
            "--data out.parquet {AS_THE_ORACLE} {rounds} --unfrozen-layers {layers} --save-rollouts --out run"
        );
        scratch.train(&flags).real_hub().ok();
        let expected = printed(python(&scratch, "tests/oracles/ppo.py", "run"));
        println!("ppo, {layers} layers: {} for {expected}", scratch.text("run/metrics.jsonl"));
        scratch.assert_events("run", &expected);
        assert_transformers_agrees_on_the_saved_model(&scratch, Task::Language(None));
    }
}

/// In the sample, a step is right if it repeats what the prompt said.
#[test]
#[ignore = "needs the hub"]
fn a_prm_on_distilgpt2_learns_labels_that_depend_on_earlier_text() {
    let scratch = Scratch::new();
    scratch.data(&format!("stepwise --sample --model {DISTILGPT2} --eval-rows 200")).real_hub().ok();
    scratch
        .train("--data out.parquet --lr 1e-4 --schedule linear --steps 150 --eval-every 150 --out run")
        .real_hub()
        .ok();
    let last = scratch.events("run", "eval").pop().unwrap();
    assert!(last["balanced_accuracy"].as_f64().unwrap() > 0.9, "{last}");
}
