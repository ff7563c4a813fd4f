//! `eval`, `generate` and `score`.

use arrow::array::AsArray;
use arrow::datatypes::Float64Type;
use rlhf_tests::{Outcome, assert_near};
use serde_json::{Value, json};

use crate::{METHODS, on, scratch, with_held_out};

fn lines(outcome: Outcome) -> Vec<Value> {
    outcome.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

#[test]
fn eval_of_a_saved_model_gives_the_runs_last_figures() {
    let scratch = with_held_out();
    for method in METHODS {
        scratch.train(&format!("{} --lr 1e-2 --steps 4 --out {method}", on(method))).ok();
        let line = format!("eval --config {method}/config.toml --model {method}/model --json");
        let (ours, theirs) =
            (lines(scratch.train(&line).ok()).remove(0), scratch.events(method, "eval").remove(1));
        assert!(ours.as_object().unwrap().len() >= 3);
        ours.as_object()
            .unwrap()
            .iter()
            .for_each(|(name, value)| assert_eq!(value, &theirs[name], "{method}: {name}"));
    }
    scratch.train("eval --data dpo.parquet --model gpt2").fails(0, &["its own reference"]);
    scratch.train("eval --data dpo.parquet --model gpt2 --lr 1").fails(2, &["--lr"]);
}

#[test]
fn a_prompt_gets_the_same_response_from_an_argument_a_text_file_or_a_prepared_file() {
    let scratch = scratch();
    let template =
        "{% for m in messages %}{{ m.content }}{{ eos_token if m.role == 'assistant' else '=' }}{% endfor %}";
    scratch.write("gpt2/chat_template.jinja", template);
    scratch.write("in.txt", "\u{feff}one\r\n\r\ntwo\r\n");
    scratch.write("in.csv", "prompt\none\ntwo\n");
    scratch.data("prompts --model gpt2 --input in.csv").ok();
    let generate = |flags: &str| scratch.train(&format!("generate --model gpt2 --new-tokens 8 {flags}"));
    let expected = lines(generate("--data out.parquet").ok());
    assert!(
        expected.len() == 2
            && expected[1]["prompt"] == "two"
            && expected[0]["completion"] != expected[1]["completion"]
    );
    assert_eq!(lines(generate("--prompts in.txt").ok()), expected);
    generate("one two --out typed.jsonl").ok();
    assert_eq!(scratch.json_lines("typed.jsonl"), expected);
    generate("one --out typed.jsonl").fails(1, &["already exists", "--force"]);
    assert_ne!(lines(generate("--prompts in.txt --seed 1").ok()), expected);
    assert_ne!(
        lines(generate("--prompts in.txt --no-chat-template --greedy").ok()),
        lines(generate("--prompts in.txt --greedy").ok())
    );
    assert_eq!(
        generate("one --greedy").ok().stdout,
        generate("one= --no-chat-template --top-k 1").ok().stdout
    );
    generate(&"1".repeat(200)).fails(1, &["has 201 tokens, which leave no room"]);
    for line in ["generate --model gpt2 --data out.parquet", "eval --model gpt2 --data dpo.parquet"] {
        let full = scratch.run("sh", "-c").arg(format!("\"$0\" {line} > /dev/full"));
        full.arg(rlhf_tests::program("rlhf-train")).fails(1, &["cannot write to standard output"]);
    }
    generate("").fails(2, &["give prompts"]);
    generate("--prompts typed.jsonl").fails(1, &["rlhf-data prompts"]);
}

#[test]
fn best_of_n_keeps_the_response_that_the_reward_scores_highest() {
    let scratch = scratch();
    let generate =
        || scratch.train("generate --model gpt2 --new-tokens 8 --best-of 3 one two --out best.jsonl");
    generate().fails(2, &["--best-of needs a --reward"]);
    generate()
        .flag("--reward", "command")
        .flag("--reward-command", r#"read -r line; printf '%s\n' "$line" > seen; echo '[1, 5, 2, 4, 0, 3]'"#)
        .ok();
    let (seen, best) = (scratch.json_lines("seen").remove(0), scratch.json_lines("best.jsonl"));
    let kept =
        Vec::from_iter(best.iter().map(|row| json!([row["prompt"], row["completion"], row["reward"]])));
    assert_eq!(kept, [json!(["one", seen[1]["response"], 5.0]), json!(["two", seen[3]["response"], 4.0])]);
    assert_ne!(seen[0]["response"], seen[1]["response"]);
}

#[test]
fn score_gives_each_step_the_chance_that_evaluation_does_as_json_or_parquet() {
    let scratch = with_held_out();
    scratch.train(&format!("{} --lr 1e-2 --out run", on("prm"))).ok();
    let scored = lines(scratch.train("score --data prm.parquet --model run/model").ok());
    let samples = scratch.json_lines("run/samples.jsonl").split_off(scored.len());
    scratch.train("score --data prm.parquet --model run/model --out scores.parquet").ok();
    let table = scratch.table("scores.parquet");
    let stored = table.batches[0]["step_rewards"].as_list::<i32>();
    assert_eq!(samples.len(), table.rows());
    for (row, (ours, sample)) in scored.iter().zip(samples).enumerate() {
        assert_eq!([&ours["row"], &ours["labels"]], [&json!(row + 1), &sample["labels"]]);
        assert_near("the first step", &ours["step_rewards"][0], &sample["step_rewards"][0]);
        assert_eq!(
            json!(stored.value(row).as_primitive::<Float64Type>().values().to_vec()),
            ours["step_rewards"]
        );
    }
    scratch.train("score --data prm.parquet --model gpt2").fails(2, &["not a process-reward model"]);
}

#[test]
fn score_gives_both_answers_of_a_pair_to_the_reward() {
    let scratch = scratch();
    scratch.write("in.jsonl", r#"{"prompt": "a", "chosen": "b", "rejected": "\u009bc"}"#);
    scratch.data("preference --model gpt2 --input in.jsonl").ok();
    scratch.train("score --data out.parquet").fails(2, &["name the --reward"]);
    let outcome = scratch
        .train("score --data out.parquet --reward command")
        .flag("--reward-command", "read -r _; echo '[2, 1]'")
        .ok();
    assert!(!outcome.stdout.contains('\u{9b}'));
    assert_eq!(
        lines(outcome),
        [
            json!({ "row": 1, "prompt": "a", "chosen": "b", "chosen_reward": 2.0, "rejected": "\u{9b}c", "rejected_reward": 1.0 })
        ]
    );
}
