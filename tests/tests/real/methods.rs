//! Each loss and its gradient against TRL's own trainers, and adapters against PEFT.

use rlhf_tests::Scratch;
use serde_json::Value;

use crate::{DISTILGPT2, python};

const SMOLLM2: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// Each case is a run's flags. One that starts from random numbers is run without learning too.
fn assert_trl_agrees(data: &str, model: &str, shared: &str, cases: &[&str]) {
    let scratch = Scratch::new();
    scratch.data(&format!("{data} --sample --eval-rows 0 --model {model}")).real_hub().ok();
    for (run, flags) in cases.iter().enumerate() {
        let line = format!("--data out.parquet --no-shuffle --warmup 0 --steps 2 --lr 1e-5 {shared} {flags}");
        scratch.train(&format!("{line} --out {run}")).real_hub().ok();
        if flags.contains("lora") || flags.contains("method reward") {
            scratch
                .train(&format!("{line} --lr 0 --steps 1 --save-every 0 --out {run}-start"))
                .real_hub()
                .ok();
        }
    }
    let runs = String::from_iter((0..cases.len()).map(|run| format!("{run} ")));
    let printed = python(&scratch, "tests/oracles/trl_replay.py", &runs).ok().stdout;
    let replays = Vec::from_iter(printed.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok()));
    assert_eq!(replays.len(), cases.len());
    for (run, (flags, replay)) in cases.iter().zip(replays).enumerate() {
        println!("{data} {flags}: {replay}");
        scratch.assert_events(&run.to_string(), &replay);
        assert!(
            replay["errors"].as_object().unwrap().values().all(|error| error.as_f64().unwrap() < 1e-3),
            "{replay}"
        );
    }
}

#[test]
#[ignore = "needs the hub and Python"]
fn dpos_variants_match_trl() {
    let cases = [
        "--label-smoothing 0.1 --sft-weight 0.5",
        "--loss ipo",
        "--loss hinge",
        "--loss simpo --beta 2",
        "--loss orpo",
    ];
    assert_trl_agrees("prepare sql", DISTILGPT2, "--batch-size 2", &cases);
}

#[test]
#[ignore = "needs the hub and Python"]
fn sft_reward_models_and_their_adapters_match_trl_and_peft() {
    assert_trl_agrees("sft", SMOLLM2, "--batch-size 2", &[""]);
    assert_trl_agrees(
        "preference",
        SMOLLM2,
        "--batch-size 2",
        &["--method reward", "--lora-rank 8 --lr 1e-4"],
    );
}

#[test]
#[ignore = "needs the hub and Python"]
fn grpo_matches_trl_replaying_its_rollouts() {
    let shared = "--rollouts 4 --group-size 4 --new-tokens 16 --save-rollouts --ppo-epochs 2 --reward classifier \
        --reward-model distilbert/distilbert-base-uncased-finetuned-sst-2-english --lr 1e-6";
    let cases =
        ["", "--normalization grpo --baseline rloo --kl-coef 0", "--normalization dr-grpo --kl-coef 0"];
    assert_trl_agrees("prepare gsm8k", SMOLLM2, shared, &cases);
}
