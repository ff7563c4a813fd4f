//! The commands on the tutorials' pages, for two steps a run.

use rlhf_tests::{Scratch, corpus, in_project, program};

fn run(page: &str) -> Option<Scratch> {
    corpus("gsm8k")?;
    let (scratch, others) = (Scratch::new(), std::env::var("PATH").unwrap());
    let path = format!("{}:{others}", program("rlhf-train").parent().unwrap().display());
    scratch
        .run(in_project("examples/run-tutorial"), "")
        .arg(in_project(page))
        .arg("--short")
        .env("PATH", path)
        .real_hub()
        .ok();
    assert_eq!(scratch.events("ppo", "step").len(), 2);
    Some(scratch)
}

#[test]
#[ignore = "needs the hub and the corpus"]
fn sft_a_reward_model_and_ppo_follow_one_another() {
    run("docs/tutorial-rlhf.md")
        .inspect(|scratch| assert!(scratch.path("reward/adapter/adapter_config.json").exists()));
}

#[test]
#[ignore = "needs the hub and the corpus"]
fn a_prm_chooses_and_then_teaches() {
    run("docs/tutorial-prm.md").inspect(|scratch| assert_eq!(scratch.json_lines("best-of-4.jsonl").len(), 4));
}
