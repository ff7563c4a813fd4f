use rlhf_hub::Repo;
use rlhf_models::{Model, Task, Trained};
use rlhf_ops::{Forest, Tape};
use rlhf_tests::{Scratch, assert_near, corpus};
use serde_json::json;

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
    let ids: &[u32] = &[464, 2646, 373, 922, 11, 290, 314, 6151, 340, 13, 198, 50256];
    let folder = scratch.path("run/model").display().to_string();
    let input = scratch.write("ids.json", json!([ids]).to_string());
    let theirs = printed(python(scratch, "tests/oracles/saved_model.py", "run/model").stdin(&input));
    assert_eq!(theirs["texts"][0], "The film was good, and I loved it.\n");

    let repo = Repo::model(&folder).unwrap();
    let model = Model::describe(&repo, task, Trained::Nothing).unwrap();
    let (weights, mut forest) = (model.load(&repo, 0).unwrap(), Forest::default());
    forest.push_root(ids);
    let rows = Vec::from_iter(0..ids.len() as u32 - u32::from(task != Task::Steps));
    let mut tape = Tape::inference(&weights);
    let states = model.states(&mut tape, &forest, None, &rows).unwrap();
    let output = match model.vocabulary(1.0) {
        Ok(vocabulary) => vocabulary.log_probs(&mut tape, &states, &ids[1..]).unwrap(),
        Err(_) => model.head().unwrap().forward(&mut tape, &states).unwrap(),
    };
    let ours: Vec<f32> = output.tensor().flatten_all().unwrap().to_vec1().unwrap();
    assert_eq!(ours.len(), theirs["outputs"][0].as_array().unwrap().len());
    for (index, ours) in ours.into_iter().enumerate() {
        assert_near("output", &ours.into(), &theirs["outputs"][0][index]);
    }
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
