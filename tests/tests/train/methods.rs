//! SFT, reward models, GRPO, DPO's variants, LoRA and our own rewards, against what fixtures/make_methods.py
//! recorded from TRL and PyTorch.

use std::f64::consts::LN_2;

use rlhf_tests::{Run, Scratch, assert_near, expected};
use serde_json::json;

use crate::{figures, on, scratch, write_columns};

const MODELS: [&str; 8] = ["llama", "llama-biased", "mistral", "qwen2", "qwen3", "t5", "flan-t5", "bart"];

/// `train` starts the last command of a case, which is the run.
pub fn assert_every_case(train: impl Fn(&Scratch, &str) -> Run) {
    let expected = expected("methods");
    for case in expected["cases"].as_array().unwrap() {
        let scratch = MODELS.into_iter().fold(scratch(), Scratch::with_model);
        for (name, text) in expected["files"].as_object().unwrap() {
            scratch.write(name, text.as_str().unwrap());
        }
        let mut lines =
            Vec::from_iter(case["lines"].as_array().unwrap().iter().map(|line| line.as_str().unwrap()));
        let last = lines.pop().unwrap();
        for line in lines {
            if line.starts_with("--") { scratch.train(line) } else { scratch.data(line) }.ok();
        }
        println!("{last}");
        train(&scratch, &format!("{last} --out run")).ok();
        scratch.assert_events("run", case);
    }
}

#[test]
fn each_loss_and_gradient_matches_its_oracle_however_a_batch_is_cut_into_pieces() {
    for piece in [1, 60, 9999] {
        assert_every_case(|scratch, line| scratch.train(&format!("{line} --piece-tokens {piece}")));
    }
}

/// The two answers differ only in their last tokens, of which one is id 0 and one the end token.
#[test]
fn a_reward_model_starts_at_ln_2_and_scores_the_last_real_token() {
    let scratch = scratch();
    let rows =
        json!({ "prompt_ids": [[5, 6]], "chosen_ids": [[7, 319, 319]], "rejected_ids": [[7, 319, 0]] });
    write_columns(&scratch, "reward.parquet", &rows);
    scratch.edit_json("gpt2/config.json", |config| config["pad_token_id"] = 319.into());
    scratch.train(&format!("{} --steps 3 --lr 1e-2 --out run", on("reward"))).ok();
    let losses = figures(&scratch, "run", "step", "loss");
    assert!((losses[0] - LN_2).abs() < 1e-12 && losses[2] < 0.6, "{losses:?}");
    assert_eq!(figures(&scratch, "run", "step", "tokens")[0], 6.0, "what the texts share is computed once");
    assert!(scratch.text("run/model/config.json").contains("\"pad_token_id\": null"));
    scratch.train("eval --data reward.parquet --model run/model").fails(2, &["--method reward"]);
}

#[test]
fn a_loss_that_needs_no_reference_computes_and_holds_none() {
    let scratch = scratch();
    let flops = |run: &str, line: String| {
        scratch.train(&format!("{line} --steps 1 --out {run}")).ok();
        figures(&scratch, run, "step", "flops")[0]
    };
    let with = flops("sigmoid", on("dpo"));
    assert_near(
        "three passes of four",
        &(flops("simpo", on("dpo") + " --loss simpo") / with).into(),
        &0.75.into(),
    );
    assert!(flops("free", on("grpo") + " --kl-coef 0") < flops("held", on("grpo")));
    assert!(scratch.events("free", "round")[0]["kl"].is_null());
    assert!(figures(&scratch, "held", "round", "kl")[0].abs() < 1e-6);
}

#[test]
fn a_group_computes_its_prompt_once_and_one_of_equal_scores_not_at_all() {
    let scratch = scratch();
    write_columns(&scratch, "grpo.parquet", &json!({ "prompt_ids": [vec![5; 40], vec![6; 30]] }));
    let line = format!(
        "{} --no-shuffle --batch-size 6 --ignore-eos --steps 1 --kl-coef 0 --reward command",
        on("grpo")
    );
    let line = line.replace("--reward-model distilbert", "");
    for (run, scores, tokens) in
        [("both", "[0, 0, 2, 3, 3, 5]", 40 + 30 + 6 * 8), ("one", "[0.1, 0.1, 0.1, 3, 3, 5]", 30 + 3 * 8)]
    {
        scratch
            .train(&format!("{line} --out {run}"))
            .flag("--reward-command", format!("read -r _; echo '{scores}'"))
            .ok();
        assert_eq!(figures(&scratch, run, "step", "tokens"), [f64::from(tokens)]);
    }
}

#[test]
fn settings_that_do_not_go_together_are_refused_by_name() {
    let scratch = scratch();
    for (method, flags, words) in [
        ("dpo", "--loss ipo --label-smoothing 0.1", "sigmoid or simpo"),
        ("dpo", "--simpo-gamma 1", "--loss simpo"),
        ("dpo", "--label-smoothing 0.5", "below 0.5"),
        ("grpo", "--group-size 1", "2 or more"),
        ("grpo", "--value-weight 1", "belongs to ppo"),
        ("grpo", "--beta 0.1", "use --kl-coef"),
        ("grpo", "--kl-coef 0 --kl-target 1", "--kl-target needs"),
        ("ppo", "--baseline rloo", "belongs to grpo"),
        ("ppo", "--step-delimiter x", "does not use --step-delimiter"),
        ("sft", "--lora-alpha 8", "need --lora-rank"),
    ] {
        scratch.train(&format!("{} {flags}", on(method))).fails(2, &[words]);
    }
}

#[test]
fn another_method_on_a_recipes_rows_takes_the_presets_settings_that_it_uses() {
    let scratch = scratch();
    scratch.data("prepare gsm8k --sample --model gpt2").ok();
    for (flags, wanted) in [("", "method = \"grpo\""), ("--method ppo", "method = \"ppo\"")] {
        let printed = scratch.train(&format!("--data out.parquet --dry-run {flags}")).ok().stdout;
        assert!(printed.contains(wanted) && printed.contains("reward = \"number\""), "{printed}");
    }
}
