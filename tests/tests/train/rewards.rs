//! The rewards that run inside the program, and their sums.

use rlhf_tests::{Scratch, assert_near, expected, fixture};
use serde_json::{Value, json};

use crate::{UNREWARDED, figures, on, scratch, write_columns, write_prompts};

/// The cases cover T5 as a policy with the two-layer value head; a judge that is an encoder-decoder, has a
/// chat template, or is the starting model; a cut question; control tokens; skipped batches; a cosine schedule
/// longer than the run; and a sum.
#[test]
fn presets_and_rewards_match_pytorch_replaying_their_rollouts() {
    let models = ["t5", "flan-t5", "llama", "qwen3", "bert"];
    let scratch = models.into_iter().fold(scratch(), Scratch::with_model).with_fixtures("data", "data");
    scratch
        .write("t5/model.safetensors", std::fs::read(fixture("expected/t5-value-head.safetensors")).unwrap());
    let expected = expected("rewards");
    for (name, text) in expected["files"].as_object().unwrap() {
        scratch.write(name, text.as_str().unwrap());
    }
    for (index, case) in expected["cases"].as_array().unwrap().iter().enumerate() {
        scratch.data(case["data"].as_str().unwrap()).ok();
        for piece in [40, 9999] {
            let run = format!("run-{index}-{piece}");
            scratch
                .train(&format!("{} --piece-tokens {piece} --out {run}", case["flags"].as_str().unwrap()))
                .ok();
            scratch.assert_replay(&run, case);
        }
        let again = format!("again-{index}");
        scratch.train(&format!("--config run-{index}-40/config.toml --out {again}")).ok();
        scratch.assert_replay(&again, case);
    }
}

/// Ids 16 and 17 are "1" and "2"; 56, 36 and 50 spell "YES", and 77 and 78 "no".
fn teach_yes_after_1_and_no_after_2(scratch: &Scratch) {
    let prompts: Vec<_> = (0..600).map(|n| [vec![n / 2; n % 7 % 3], vec![16 + n % 2]].concat()).collect();
    let chosen: Vec<_> = (0..600).map(|n| [&[56, 36, 50, 319][..], &[77, 78, 319]][n % 2]).collect();
    let columns = json!({ "prompt_ids": prompts, "chosen_ids": chosen, "rejected_ids": vec![[319]; 600] });
    write_columns(scratch, "dpo.parquet", &columns);
    scratch
        .train(&format!("{} --lr 1e-2 --beta 0.01 --batch-size 16 --steps 200 --out taught", on("dpo")))
        .ok();
}

#[test]
fn a_verdict_is_one_for_yes_in_any_case_and_the_starting_model_stays_frozen() {
    let scratch = scratch();
    teach_yes_after_1_and_no_after_2(&scratch);
    write_prompts(&scratch, &[("1", "x"), ("2", "x"), ("1", "x"), ("1", "x")], &[]);
    let judge = "--reward judge --reward-output verdict --reward-template {response}{prompt} --new-tokens 1";
    for (run, models) in [("own", "--reward-model taught/model"), ("self", "--model taught/model")] {
        scratch.train(&format!("{UNREWARDED} {judge} {models} --lr 1 --warmup 0 --out {run}")).ok();
        let rewards = scratch
            .json_lines(&format!("{run}/samples.jsonl"))
            .into_iter()
            .map(|line| line["reward"].clone());
        assert_eq!(Value::from_iter(rewards), json!([1.0, 0.0, 1.0, 1.0, 1.0, 0.0, 1.0, 1.0]), "{run}");
    }
}

#[test]
fn a_cut_question_keeps_its_own_words_and_the_end_of_the_response() {
    let scratch = scratch().with_model("t5");
    // The judge has 128 tokens: 3 for its answer, 124 for these words, and one for the response.
    let rewards = |run: &str, ending: &str| {
        let template = format!("{}{{prompt}}{{response}}{}{ending}", "7".repeat(60), "7".repeat(62));
        write_prompts(&scratch, &[("a prompt", "x"); 60], &[]);
        let flags =
            format!("--model t5 --reward judge --reward-model gpt2 --reward-template {template} --out {run}");
        scratch.train(&format!("{UNREWARDED} {flags} --ignore-eos")).ok();
        assert_eq!(figures(&scratch, run, "round", "reward_input_cut"), [1.0; 2]);
        let samples = scratch.json_lines(&format!("{run}/samples.jsonl"));
        let pair = |line: &Value| {
            (line["completion"].as_str().unwrap().chars().last(), line["reward"].as_f64().unwrap())
        };
        samples
            .iter()
            .map(pair)
            .filter(|(last, _)| last.is_some_and(|last| last.is_ascii_uppercase()))
            .collect::<Vec<_>>()
    };
    let (first, second) = (rewards("first", "1"), rewards("second", "2"));
    assert!(first.len() > 10 && first[0].1 != second[0].1);
    for (one, other) in first.iter().flat_map(|one| first.iter().map(move |other| (one, other))) {
        assert_eq!(one.0 == other.0, (one.1 / other.1 - 1.0).abs() < 1e-5, "{one:?} {other:?}");
    }
}

/// Each row is a prompt, its target, whether the response below matches, and whether it does so strictly.
#[test]
fn match_finds_the_target_anywhere_and_strict_accuracy_wants_it_named_first() {
    let response = "(b) (A) know 12 yes no Bo Al";
    let listed = "Who?\nOptions:\n- Al\n- Bo. \nLet's think step by step";
    let rows = [
        ("q", "(B)", 1.0, 1.0),
        ("q", "(a)", 1.0, 0.0),
        ("q", "(C)", 0.0, 0.0),
        ("q", "Yes", 1.0, 1.0),
        ("q", "No", 1.0, 0.0),
        ("q", "12", 1.0, 1.0),
        ("q", "2", 1.0, 0.0),
        (listed, "Bo", 1.0, 1.0),
        (listed, "Al", 1.0, 0.0),
        ("q", "know", 1.0, 0.0),
        ("q", response, 1.0, 1.0),
    ];
    let scratch = scratch();
    // Printable ASCII starts at id 0, and 220 is a space.
    let ids: Vec<_> = response
        .bytes()
        .map(|byte| if byte == b' ' { 220 } else { u32::from(byte) - 33 })
        .chain([319])
        .collect();
    write_columns(
        &scratch,
        "dpo.parquet",
        &json!({ "prompt_ids": [[0]], "chosen_ids": [ids], "rejected_ids": [[319]] }),
    );
    scratch.train(&format!("{} --lr 1e-2 --beta 0.001 --steps 300 --out taught", on("dpo"))).ok();
    for (run, (prompt, target, matches, is_strict)) in rows.into_iter().enumerate() {
        write_prompts(&scratch, &[(prompt, target)], &[]);
        let flags = "--model taught/model --reward match --new-tokens 40 --eval-temperature 0";
        scratch.train(&format!("{UNREWARDED} {flags} --out {run}")).ok();
        assert_eq!(scratch.json_lines(&format!("{run}/samples.jsonl"))[0]["completion"], response);
        let first = |name| figures(&scratch, &run.to_string(), "eval", name)[0];
        assert_eq!(
            ["reward", "accuracy", "strict_accuracy"].map(first),
            [matches, matches, is_strict],
            "{target}"
        );
    }
}

#[test]
fn a_control_file_is_rewarded_by_its_targets_logit_and_evaluated_for_each_token() {
    let scratch = scratch();
    scratch.data("prepare imdb --sample --model gpt2 --tokens 5 --control --eval-rows 20").ok();
    let flags = "--data out.parquet --reward-model distilbert --steps 1";
    let shown = scratch.train(&format!("{flags} --out logit")).ok().stdout;
    assert!(shown.contains("reward: the logit of {target} by"), "{shown}");
    scratch.train(&format!("{flags} --reward-label POSITIVE --out chance")).ok();
    let (samples, evaluation) =
        (scratch.json_lines("chance/samples.jsonl"), &scratch.events("logit", "eval")[0]);
    for control in ["0", "1"] {
        let of_control = samples[..20].iter().filter(|line| line["target"] == control);
        let chances: Vec<_> = of_control.map(|line| line["reward"].as_f64().unwrap()).collect();
        let mean = json!(chances.iter().sum::<f64>() / chances.len() as f64);
        assert_near(control, &evaluation[format!("prob_positive_{control}")], &mean);
    }
    assert!(evaluation.get("accuracy").is_none());
}

fn first_rewards(scratch: &Scratch, run: &str, flags: &str) -> Vec<f64> {
    scratch.train(&format!("{flags} --steps 1 --out {run}")).ok();
    let samples = scratch.json_lines(&format!("{run}/samples.jsonl"));
    samples.iter().filter(|line| line["step"] == 0).map(|line| line["reward"].as_f64().unwrap()).collect()
}

#[test]
fn control_tokens_mean_negative_and_positive_wherever_those_labels_are() {
    let scratch = scratch().with_model("roberta");
    scratch.data("prepare imdb --sample --model gpt2 --tokens 5 --control --eval-rows 20").ok();
    let flags = "--data out.parquet --reward-model roberta --reward-output logit";
    let name = |labels| scratch.edit_json("roberta/config.json", |config| config["id2label"] = labels);
    name(json!({ "0": "Positive", "1": "neutral", "2": "Negative" }));
    let by_label = ["negative", "positive"]
        .map(|label| first_rewards(&scratch, label, &format!("{flags} --reward-label {label}")));
    let (rewards, samples) = (first_rewards(&scratch, "run", flags), scratch.json_lines("run/samples.jsonl"));
    for (row, reward) in rewards.into_iter().enumerate() {
        assert_eq!(reward, by_label[usize::from(samples[row]["target"] == "1")][row]);
    }
    name(json!({ "0": "sad", "1": "calm", "2": "glad" }));
    scratch.train(&format!("{flags} --dry-run")).fails(1, &["two labels", "sad, calm, glad"]);
}

#[test]
fn a_classifiers_problem_type_decides_what_its_logit_becomes() {
    let scratch = scratch();
    write_prompts(&scratch, &[("q", "x"); 4], &[]);
    let flags = "--data ppo.parquet --model gpt2 --new-tokens 9 --rollouts 4 --reward classifier --reward-model distilbert";
    let logits = first_rewards(&scratch, "logits", &format!("{flags} --reward-output logit"));
    let sigmoids: Vec<_> = logits.iter().map(|logit| 1.0 / (1.0 + (-logit).exp())).collect();
    for (kind, expected) in [("regression", logits), ("multi_label_classification", sigmoids)] {
        scratch.edit_json("distilbert/config.json", |config| config["problem_type"] = kind.into());
        let rewards = first_rewards(&scratch, kind, flags);
        assert_eq!(rewards.len(), 4);
        rewards
            .iter()
            .zip(expected)
            .for_each(|(ours, expected)| assert_near(kind, &json!(ours), &json!(expected)));
    }
}

#[test]
fn a_local_judge_is_told_not_to_think_and_refused_if_it_would() {
    let scratch = scratch().with_model("qwen3");
    let flags =
        format!("{UNREWARDED} --reward judge --reward-model qwen3 --reward-template {{response}} --dry-run");
    let template = "{{ messages[0].content }}{% if enable_thinking is not false %}<think>{% endif %}";
    scratch.write("qwen3/chat_template.jinja", template);
    scratch.train(&flags).ok();
    scratch.write("qwen3/chat_template.jinja", "{{ messages[0].content }}<think>\n");
    scratch.train(&flags).fails(2, &["think before it answers"]);
}

const SUM: &str = "[[rewards]]\nreward = 'match'\nreward_weight = 3\n\
    [[rewards]]\nreward = 'classifier'\nreward-model = 'distilbert'\nreward-offset = -1\n";

#[test]
fn each_part_of_a_sum_is_logged_and_a_reward_flag_replaces_the_sum() {
    let scratch = scratch();
    write_prompts(&scratch, &[("q", "e"), ("q", "t"), ("q", "a"), ("q", "o")], &[]);
    scratch.write("sum.toml", SUM);
    scratch.train(&format!("{UNREWARDED} --config sum.toml")).ok();
    for line in [scratch.events("run", "round"), scratch.events("run", "eval")].concat() {
        let [matched, chance] =
            ["reward_match", "reward_classifier"].map(|name| line[name].as_f64().unwrap());
        assert!(matched > 0.0);
        assert_near("the sum", &line["reward"], &json!(3.0 * matched + chance - 1.0));
    }
    let shown = scratch
        .train(&format!("{UNREWARDED} --config sum.toml --reward match --out x --dry-run"))
        .ok()
        .stdout;
    assert!(shown.contains("reward: a match of the target\n"), "{shown}");
}

#[test]
fn a_template_of_several_lines_is_the_same_in_a_config_saved_on_windows() {
    let scratch = scratch();
    let [unix, windows] = ["\n", "\r\n"].map(|end| {
        scratch
            .write("judge.toml", format!("reward = 'judge'{end}reward-template = '''{{text}}{end}Good?'''"));
        scratch.train(&format!("{UNREWARDED} --config judge.toml --dry-run")).ok().stdout
    });
    assert!(unix.contains("{text}\nGood?") && unix == windows, "{windows}");
}

#[test]
fn a_wrong_reward_setting_is_a_wrong_call_that_names_it() {
    let scratch = scratch();
    let long = format!("--reward judge --reward-template {{response}}{}", "7".repeat(128));
    let faults = [
        ("--reward match", "needs a `target`"),
        ("--reward classifier", "needs --reward-model"),
        ("--reward classifier --reward-model distilbert --reward-label {target}", "needs a `target`"),
        ("--reward classifier --reward-model distilbert --reward-output verdict", "probability or logit"),
        ("--reward classifier --reward-model distilbert --reward-name kl", "another --reward-name"),
        ("--reward classifier --reward-model distilbert --reward-url x", "does not use --reward-url"),
        ("--reward judge --reward-template {prompt}?", "needs {response} or {text}"),
        ("--reward judge --reward-template {respons}", "has {respons}"),
        ("--reward judge --reward-template {response}{target}", "needs a `target`"),
        ("--reward judge --reward-output logit", "probability or verdict"),
        ("--reward judge --reward-new-tokens 3", "is for --reward-output verdict"),
        ("--reward judge --reward-url http://127.0.0.1", "needs --reward-model"),
        (&long, "context of 128 tokens"),
        ("--reward command", "needs --reward-command"),
        ("--reward http --reward-url localhost:80", "http://"),
        ("--reward http --reward-url http://127.0.0.1 --reward-key-env NOT_SET", "--reward-key-env"),
    ];
    for (flags, words) in faults {
        scratch.train(&format!("{UNREWARDED} {flags}")).fails(2, &[words]);
    }
    let configs = [
        ("rewards = []", "list of tables"),
        ("[rewards]\nreward = 'match'", "list of tables"),
        ("[[rewards]]\nreward-weight = 2", "needs its `reward`"),
        ("[[rewards]]\nreward = 'match'\nlr = 1", "`lr` is not a reward's setting"),
        ("[[rewards]]\nreward = 'judge'\n[[rewards]]\nreward = 'command'", "in reward 2"),
        ("reward-weight = 2\n[[rewards]]\nreward = 'judge'", "reward-weight belongs in one of them"),
    ];
    for (text, words) in configs {
        scratch.write("sum.toml", text);
        scratch.train(&format!("{UNREWARDED} --config sum.toml")).fails(2, &[words]);
    }
    scratch.write("sum.toml", SUM);
    scratch.train(&format!("{} --config sum.toml", on("dpo"))).fails(2, &["rewards", "belongs to ppo"]);
    assert!(!scratch.path("run").exists());
}
