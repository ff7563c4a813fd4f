//! Each family's checkpoints, and what `rlhf-train` saves of them, against `transformers`.

#[path = "../../../crates/models/tests/families/case.rs"]
mod case;

use rlhf_hub::Repo;
use rlhf_models::{Model, Task, Trained};
use rlhf_ops::Device;
use rlhf_tests::{Scratch, fixture};

use self::case::{Case, LANGUAGE};
use crate::python;

const TOLERANCE: f32 = 1e-3;
const RATE: f32 = 1e-4;

/// Each model is given after the one that it came from, whose tokenizer it must have.
pub fn assert_transformers_agrees(scratch: &Scratch, models: &[(&str, String, Task)]) {
    let pairs = models.iter().map(|(origin, model, _)| format!("{origin}={model}"));
    pairs.fold(python(scratch, "tests/oracles/outputs.py", ""), |run, pair| run.arg(pair)).ok();
    for (index, (_, model, task)) in models.iter().enumerate() {
        let expected = scratch.path(&format!("{index}.safetensors"));
        Case::open(model, &expected, (*task, Trained::All), Device::Cpu, TOLERANCE).check_everything();
    }
}

/// Takes two steps, and gives the saved model's folder.
fn train(scratch: &Scratch, model: &str, task: Task) -> String {
    let recipe = if task == LANGUAGE { "prepare sql" } else { "stepwise --step-separator ;" };
    scratch.data(&format!("{recipe} --sample --eval-rows 0")).flag("--model", model).real_hub().ok();
    let out = scratch.path(&format!("run-{}", scratch.names().len()));
    let flags = format!("--data out.parquet --steps 2 --batch-size 2 --warmup 0 --lr {RATE}");
    scratch.train(&flags).flag("--out", &out).real_hub().ok();
    let saved = out.join("model").display().to_string();
    assert_moved_a_little(model, &saved, task);
    saved
}

/// A step of Adam moves no weight by much more than the rate.
fn assert_moved_a_little(origin: &str, saved: &str, task: Task) {
    let [(model, before), (_, after)] = [origin, saved].map(|name| {
        let repo = Repo::model(name).unwrap();
        let model = Model::describe(&repo, task, Trained::All).unwrap();
        let weights = model.load(&repo, Device::Cpu, 0).unwrap();
        (model, weights)
    });
    for entry in model.layout().entries().iter().filter(|entry| entry.shape.len() == 2) {
        let [before, after] = [&before, &after].map(|weights| weights.read(entry.param).unwrap());
        let moved = before.iter().zip(&*after).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
        assert!(moved > 0.0 && moved < 4.0 * RATE, "{origin}: {} moved by {moved}", entry.name);
    }
}

/// Each as it comes, after DPO, and as a process-reward model.
fn check_language_models(models: &[&str]) {
    let (scratch, mut cases) = (Scratch::new(), Vec::new());
    for &model in models {
        cases.push((model, model.to_owned(), LANGUAGE));
        cases.extend([LANGUAGE, Task::Steps].map(|task| (model, train(&scratch, model, task), task)));
    }
    assert_transformers_agrees(&scratch, &cases);
}

#[test]
#[ignore = "needs the hub and Python"]
fn t5_and_flan_t5_match_before_and_after_training() {
    check_language_models(&["google-t5/t5-small", "google/flan-t5-small"]);
}

#[test]
#[ignore = "needs the hub and Python"]
fn bart_matches_before_and_after_training() {
    check_language_models(&["facebook/bart-base"]);
}

#[test]
#[ignore = "needs the hub and Python"]
fn smollm2_matches_before_and_after_training() {
    check_language_models(&["HuggingFaceTB/SmolLM2-135M"]);
}

#[test]
#[ignore = "needs Python"]
fn tiny_llamas_match_before_and_after_training() {
    let folders = ["llama", "mistral", "qwen2", "qwen3"].map(|name| fixture(&format!("models/{name}")));
    check_language_models(&folders.each_ref().map(String::as_str));
}

#[test]
#[ignore = "needs the hub and Python"]
fn a_bert_classifier_matches() {
    const BERT: &str = "cross-encoder/ms-marco-MiniLM-L6-v2";
    assert_transformers_agrees(&Scratch::new(), &[(BERT, BERT.into(), Task::Classify)]);
}
