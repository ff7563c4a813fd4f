//! `--reward number`, `model` and `prm`, on answers that a test writes out.

use rlhf_tests::{Scratch, assert_near};
use serde_json::{Value, json};

use crate::{on, scratch};

fn write_rows(scratch: &Scratch, rows: impl IntoIterator<Item = Value>) {
    scratch.write("in.jsonl", rows.into_iter().map(|row| format!("{row}\n")).collect::<String>());
}

/// What `reward` gives each answer to one question.
fn scores(scratch: &Scratch, reward: &str, answers: &[String]) -> Vec<f64> {
    write_rows(
        scratch,
        answers.iter().map(|answer| json!({ "prompt": "Go.", "chosen": "a", "rejected": answer })),
    );
    scratch.data("preference --input in.jsonl --model gpt2 --eval-rows 0 --out answers.parquet").ok();
    scratch.train(&format!("score --data answers.parquet {reward} --out scores.jsonl --force")).ok();
    scratch.json_lines("scores.jsonl").iter().map(|row| row["rejected_reward"].as_f64().unwrap()).collect()
}

/// A model that has learned to give one answer to each question says it, and the reward reads that.
#[test]
fn the_final_number_is_compared_by_value() {
    let cases = [
        ("It is 3+4=7.", "7", 1.0),
        ("7, no 8", "7", 0.0),
        ("17", "7", 0.0),
        ("#### 7\n8", "7", 1.0),
        ("#### A 1 7", "7", 1.0),
        ("\\boxed{7} 9", "7", 1.0),
        ("$1,200.00", "1200", 1.0),
        ("1,2", "12", 0.0),
        ("9-4", "4", 1.0),
        ("so -$4", "-4", 1.0),
        ("-4", "4", 0.0),
        ("\\frac{1}{2}", ".50", 1.0),
        ("100", "10", 0.0),
        ("0.05", "0.5", 0.0),
        ("-0.0", "0", 1.0),
        ("72", "4*18=72\n#### 72", 1.0),
        ("none", "0", 0.0),
        ("#### 1. A\n7", "7", 1.0),
        ("#### 7\n#### 8", "7", 1.0),
        ("2\\frac12", "2.5", 1.0),
        ("\\boxed{2^3}", "2", 0.0),
        ("\\boxed{5,6}", "5", 0.0),
        ("\\boxed{9*2=18}", "18", 1.0),
        ("18 m^2", "18", 1.0),
        ("1e-3", "0.001", 1.0),
    ];
    let scratch = scratch();
    let rows = ('a'..).zip(cases).map(
        |(prompt, (answer, target, _))| json!({ "prompt": prompt, "completion": answer, "target": target }),
    );
    write_rows(&scratch, rows);
    scratch.data("sft --input in.jsonl --model gpt2 --eval-rows 0 --column completion=completion").ok();
    scratch.train("--data out.parquet --batch-size 25 --steps 500 --lr 1e-2 --schedule linear --save-every 0 --out run").ok();
    scratch.data("prompts --input in.jsonl --model gpt2 --eval-rows 0 --column target=target").ok();
    let outcome = scratch
        .train("generate --data out.parquet --model run/model --greedy --reward number --out said.jsonl")
        .ok();
    let said = Vec::from_iter(
        scratch.json_lines("said.jsonl").iter().map(|row| json!([row["completion"], row["reward"]])),
    );
    assert_eq!(said, cases.map(|(answer, _, reward)| json!([answer, reward])));
    assert!(outcome.stderr.contains("mean accuracy: 0.640"), "{}", outcome.stderr);

    write_rows(&scratch, [json!({ "prompt": "a", "target": "seven" })]);
    scratch.data("prompts --input in.jsonl --model gpt2").ok();
    scratch.train("--data out.parquet --reward number").fails(2, &["needs a number", "seven"]);
}

/// The PRM has learned that a step is wrong if it is `x`.
#[test]
fn adding_correct_steps_never_raises_the_return() {
    let scratch = scratch();
    let row = |steps: &[&str]| json!({ "prompt": "Go.", "completions": steps, "labels": Vec::from_iter(steps.iter().map(|&step| step != "x")) });
    write_rows(
        &scratch,
        [&["o", "o", "x", "o"][..], &["x", "o", "o", "x"], &["o", "x"], &["o"; 20]].map(row),
    );
    scratch.data("stepwise --input in.jsonl --model gpt2 --step-separator ; --eval-rows 0").ok();
    scratch.train("--data out.parquet --steps 100 --lr 3e-3 --out prm").ok();
    let reward = "--reward prm --reward-model prm/model";
    for start in ["o", "x", "o;x", "x;o;x"] {
        let longer = Vec::from_iter((0..8).map(|added| format!("{start}{}", ";o".repeat(added * added))));
        let scores = scores(&scratch, reward, &longer);
        assert!(scores.is_sorted_by(|a, b| *b <= a + 1e-6), "{start}: {scores:?}");
        assert_eq!(scores[0] > 0.5, start == "o", "{start}: {scores:?}");
    }
    let past_the_context = format!("x{}", "/1".repeat(55));
    let [empty, ended, open, blank] = ["", "o;x;", "o;x", "o;; ;x"].map(String::from);
    let plain = scores(&scratch, reward, &[empty, ended, open, blank]);
    assert!(plain[0] == 0.0 && plain[1..].iter().all(|score| (score - plain[1]).abs() < 1e-6), "{plain:?}");
    let other = scores(
        &scratch,
        &format!("{reward} --step-delimiter /"),
        &["o/x".into(), past_the_context, "x".into()],
    );
    assert!((other[0] - plain[1]).abs() < 1e-6 && other[1] <= other[2] + 1e-6, "{other:?}");
    let averaged =
        scores(&scratch, &format!("{reward} --step-aggregation mean"), &["x".into(), "x;o;o".into()]);
    assert!(averaged[1] > averaged[0], "the mean is what correct steps can raise: {averaged:?}");
}

/// The policy has learned the chosen answer, so one text is scored as a prepared row and as a response.
#[test]
fn a_reward_model_reads_a_response_in_the_layout_of_its_own_rows() {
    let asked = json!([{ "role": "user", "content": "Go." }]);
    let tools = json!([{ "type": "function", "function": { "name": "f" } }]);
    for (has_template, flags, others) in [
        (true, "", json!({})),
        (true, "--no-chat-template", json!({})),
        (true, r#"--chat-template-kwargs {"mood":"calm"} --date 2020-02-02"#, json!({})),
        (true, "", json!({ "tools": tools })),
        (false, "", json!({})),
        (false, "--system Be.", json!({ "prompt": asked })),
    ] {
        let scratch = scratch();
        if has_template {
            let opening = "{{ mood }}{{ strftime_now('%y') }}{{ tools | length if tools }}";
            let turns = "{% for m in messages %}{{ m.content }}{{ eos_token + ';' if m.role == 'assistant' else '=' }}{% endfor %}";
            scratch.write("gpt2/chat_template.jinja", [opening, turns].concat());
        }
        let mut row = json!({ "prompt": "Go.", "chosen": "yes", "rejected": "no" });
        row.as_object_mut().unwrap().extend(others.as_object().unwrap().clone());
        write_rows(&scratch, [row]);
        for command in ["preference", "prompts"] {
            scratch
                .data(&format!("{command} --input in.jsonl --model gpt2 {flags} --out {command}.parquet"))
                .ok();
        }
        let train = "--data preference.parquet --lr 1e-2 --save-every 0";
        scratch.train(&format!("{train} --method reward --steps 5 --out rm")).ok();
        scratch.train(&format!("{train} --sft-weight 5 --steps 60 --out policy")).ok();
        let printed = |line: &str| serde_json::from_str::<Value>(&scratch.train(line).ok().stdout).unwrap();
        let reward = "--reward model --reward-model rm/model";
        let scored = printed(&format!("score --data preference.parquet {reward}"));
        let margin = scored["chosen_reward"].as_f64().unwrap() - scored["rejected_reward"].as_f64().unwrap();
        assert_near(
            flags,
            &margin.into(),
            &printed("eval --data preference.parquet --method reward --model rm/model --json")["margin"],
        );
        let said =
            printed(&format!("generate --data prompts.parquet --model policy/model --greedy {reward}"));
        assert_eq!(said["completion"], scored["chosen"]);
        assert_near(&format!("{flags} {others}"), &said["reward"], &scored["chosen_reward"]);
    }
}

#[test]
fn a_model_without_a_trained_head_is_no_reward() {
    let scratch = scratch();
    let generate = |reward: &str| {
        scratch.train(&format!("generate --model gpt2 a --reward-model gpt2 --reward {reward}"))
    };
    generate("model").fails(2, &["no trained head", "--method reward"]);
    scratch.train(&format!("{} --out rm", on("reward"))).ok();
    generate("prm --reward-model rm/model").fails(2, &["for --reward model"]);
    generate("model --reward-model rm/model --model rm/model").fails(2, &["writes no text"]);
    scratch.edit_json("gpt2/config.json", |config| config["architectures"] = Value::Null);
    generate("prm").fails(2, &["--step-delimiter"]);
    generate("prm --step-delimiter \\n").fails(2, &["no trained head"]);
}
