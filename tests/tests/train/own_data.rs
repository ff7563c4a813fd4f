//! What `rlhf-data` puts in a file of a user's own rows reaches the reward, the evaluation and the saved model.

use serde_json::{Value, json};

use crate::{figures, scratch};

#[test]
fn kept_columns_and_messages_reach_the_reward_and_the_template_reaches_the_saved_model() {
    let scratch = scratch();
    let template =
        "{% for m in messages %}{{ m.content }}{{ eos_token if m.role == 'assistant' else '=' }}{% endfor %}";
    scratch.write("own.jinja", template);
    let columns = [
        json!({ "tests": [{ "in": 1 }], "id": "007", "level": 3 }),
        json!({ "tests": "[]", "id": null, "level": 4 }),
    ];
    let row = |columns: &Value| format!(r#"{{"prompt": "Hi", "answer": 1.50, {}"#, &columns.to_string()[1..]);
    scratch.write("in.jsonl", columns.each_ref().map(row).join("\n"));
    scratch
        .data("prompts --model gpt2 --input in.jsonl --chat-template own.jinja --keep tests,id --keep level")
        .ok();
    let flags = "--data out.parquet --no-shuffle --new-tokens 2 --rollouts 2 --batch-size 2 --rounds 1 --out run --reward command";
    scratch
        .train(flags)
        .flag("--reward-command", r#"read -r line; printf '%s\n' "$line" > seen; echo '[1, 2]'"#)
        .ok();
    let seen = scratch.json_lines("seen").remove(0);
    for (seen, columns) in [&seen[0], &seen[1]].into_iter().zip(&columns) {
        assert_eq!(
            [&seen["prompt"], &seen["target"], &seen["columns"]],
            [&json!("Hi"), &json!("1.50"), columns]
        );
        assert_eq!(seen["messages"], json!([{ "role": "user", "content": "Hi" }]));
    }
    let config: Value = serde_json::from_slice(&scratch.read("run/model/tokenizer_config.json")).unwrap();
    assert_eq!(config["chat_template"], template);
}

#[test]
fn each_source_of_a_mix_is_evaluated_as_it_is_by_itself() {
    let scratch = scratch();
    let row = |text: String| json!({ "prompt": text, "chosen": "1", "rejected": "2", "completions": ["3", "4"], "labels": [true, text.len() > 3] });
    for name in ["a", "bcd"] {
        scratch.write(name, String::from_iter((0..20).map(|n| format!("{}\n", row(format!("{name}{n}"))))));
    }
    scratch.write("mix.toml", "[[source]]\ninput = 'a'\n[[source]]\ninput = 'bcd'");
    for command in ["preference", "stepwise"] {
        scratch.data(&format!("{command} --model gpt2 --mix mix.toml --eval-rows 12")).ok();
        let train = |out: &str, flags: &str| {
            scratch
                .train(&format!("--data out.parquet --steps 3 --lr 1e-2 --warmup 0 --out {out} {flags}"))
                .ok()
        };
        let printed = train(command, "").stdout;
        assert!(printed.contains("\n  bcd: loss"), "{printed}");
        let [rows, losses] = ["rows", "loss"].map(|name| figures(&scratch, command, "eval_source", name));
        let whole = figures(&scratch, command, "eval", "loss")[1];
        assert!(
            (rows[2] * losses[2] + rows[3] * losses[3] - 12.0 * whole).abs() < 1e-9 && losses[2] != losses[3]
        );

        // Evaluating on just the first source's rows gives that source's figure.
        let (first, alone) = (rows[0], format!("{command}-alone"));
        scratch.data(&format!("{command} --model gpt2 --input a --input bcd --eval-rows 12")).ok();
        train(&alone, &format!("--eval-rows {first}"));
        assert!((figures(&scratch, &alone, "eval", "loss")[1] - losses[2]).abs() < 1e-5);
    }
}

#[test]
fn a_folder_of_another_programs_files_is_one_whole_unless_a_name_says_that_one_is_held_out() {
    let scratch = crate::scratch();
    let rows = scratch.table("dpo.parquet").rows();
    for name in ["train-0", "train-1", "train-1.eval"] {
        scratch.write(&format!("parts/{name}.parquet"), scratch.read("dpo.parquet"));
    }
    let train = |data: &str| scratch.train(&format!("--data {data} --model gpt2 --dry-run"));
    assert!(train("parts").ok().stdout.contains(&format!("on {} rows", 2 * rows)));
    scratch.write("parts/Test-00000.parquet", scratch.read("dpo.parquet"));
    train("parts").fails(1, &["Test-00000.parquet seems to be held out"]);
    train("parts/train-*").ok();
}
