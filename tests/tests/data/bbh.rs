use std::ops::Range;

use rlhf_tests::{MockHub, Scratch, fixture};
use serde_json::{Value, json};

use crate::{gzip, lines, scratch};

const PREPARE: &str = "prepare bbh --model gpt2";

fn examples(numbers: Range<usize>) -> Vec<Value> {
    numbers
        .map(|number| json!({ "input": format!("Count to {number}."), "target": number.to_string() }))
        .collect()
}

/// As the original repository has a task.
fn document(numbers: Range<usize>) -> Value {
    json!({ "canary": "made up", "examples": examples(numbers) })
}

fn targets(scratch: &Scratch, file: &str) -> Vec<usize> {
    scratch.table(file).texts("target").iter().map(|target| target.parse().unwrap()).collect()
}

fn options(scratch: &Scratch) -> Value {
    scratch.table("out.parquet").manifest["recipe"]["options"].clone()
}

#[test]
fn the_first_four_fifths_rounded_down_are_trained_on() {
    let scratch = scratch();
    for (rows, training) in [(146, 116), (10, 8), (2, 1), (1, 1)] {
        scratch.write("in.json", document(0..rows).to_string());
        scratch.data(&format!("{PREPARE} --input in.json")).ok();
        assert_eq!(targets(&scratch, "out.parquet"), Vec::from_iter(0..training));
        if rows > training {
            assert_eq!(targets(&scratch, "out.eval.parquet"), Vec::from_iter(training..rows));
        }
    }
}

#[test]
fn by_default_the_task_is_the_hubs_test_split_and_the_model_is_flan_t5() {
    for (revision, file) in
        [("refs/convert/parquet", "test/0000.jsonl"), ("main", "test-00000-of-00001.jsonl")]
    {
        let (hub, scratch) = (MockHub::start(), Scratch::new());
        hub.add_model("google/flan-t5-base", fixture("models/t5"));
        for (task, numbers) in [("date_understanding", 0..5), ("navigate", 5..10)] {
            hub.add_dataset_file(
                "lukaemon/bbh",
                revision,
                &format!("{task}/{file}"),
                lines(examples(numbers)),
            );
        }
        for (flags, task, first) in
            [("", "date_understanding", 0), ("--task navigate --chain-of-thought", "navigate", 5)]
        {
            scratch.data(&format!("prepare bbh {flags}")).hub(&hub.url()).ok();
            assert_eq!(targets(&scratch, "out.parquet"), Vec::from_iter(first..first + 4));
            let options = options(&scratch);
            assert_eq!((&options["task"], &options["chain_of_thought"]), (&json!(task), &json!(first > 0)));
        }
        let tasks = "no task `dates`, only date_understanding, navigate";
        scratch.data("prepare bbh --task dates").hub(&hub.url()).fails(1, &[tasks, "--task"]);
    }
}

#[test]
fn a_task_is_a_file_of_a_folder_and_a_file_names_its_task() {
    let scratch = scratch();
    scratch.write("repo/bbh/date_understanding.json", document(0..1).to_string());
    scratch.write("repo/bbh/navigate.json", document(1..2).to_string());
    scratch.write("repo/outputs/navigate_answers.json", "{}");
    scratch.write("copy/snarks/test.jsonl", lines(examples(2..3)));
    for (flags, task, rows) in [
        ("repo", json!("date_understanding"), &[0][..]),
        ("repo --task navigate", json!("navigate"), &[1]),
        ("repo/bbh/navigate.json", json!("navigate"), &[1]),
        ("copy/snarks --task snarks", json!("snarks"), &[2]),
        ("repo/bbh/*.json", Value::Null, &[0, 1]),
    ] {
        scratch.data(&format!("{PREPARE} --eval-rows 0 --input {flags}")).ok();
        assert_eq!((&targets(&scratch, "out.parquet")[..], &options(&scratch)["task"]), (rows, &task));
    }
    scratch.data(&format!("{PREPARE} --input copy")).fails(1, &["folder copy", "only snarks", "--task"]);
}

#[test]
fn a_task_gives_the_same_rows_however_it_was_saved() {
    let (scratch, pretty) = (scratch(), format!("{:#}", document(0..3)));
    let forms = [
        pretty.replace('\n', "\r\n").into_bytes(),
        format!("\u{feff}{pretty}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
        gzip(&pretty),
        lines([document(0..1), document(1..3)]).into(),
        format!("{:#}", json!(examples(0..3))).into(),
        lines(examples(0..3)).into(),
    ];
    for form in forms {
        let path = scratch.write("rows", form);
        scratch.data(&format!("{PREPARE} --eval-rows 0 --input -")).stdin(&path).ok();
        assert_eq!(targets(&scratch, "out.parquet"), [0, 1, 2]);
    }
}

#[test]
fn a_faulty_document_is_named_with_its_fault() {
    let (scratch, pretty) = (scratch(), format!("{:#}", document(0..3)));
    for (text, fault) in [
        (&pretty[..pretty.len() - 9], "cut off"),
        (&pretty.replace("examples", "items"), "no column `input` (it has `canary`, `items`)"),
        (&pretty.replace("\"2\"", "null"), "line 12 (row 3): `target` is null"),
        (&pretty.replace("\"2\"", "'2'"), "not JSON: expected value at line 14"),
        (r#"{"examples": 3}"#, "no column `input`"),
        (r#"{"examples": ["a"]}"#, "(row 1): it is not a JSON object"),
        (r#"{"examples": []}"#, "it is empty"),
        (r#"{"examples": [{"input": "a", "target": " "}]}"#, "1 dropped: empty question or target"),
    ] {
        scratch.write("in.json", text);
        scratch.data(&format!("{PREPARE} --input in.json")).fails(1, &["in.json", fault]);
    }
}

#[test]
fn cut_prompts_and_unknown_characters_are_counted() {
    let scratch = Scratch::new().with_model("t5");
    let run = |flags| {
        scratch.data(&format!("prepare bbh --model t5 {flags}")).flag("--input", fixture("data/bbh.json"))
    };
    let account = run("").ok().stdout;
    for line in ["1 shortened: cut by the recipe's 412 tokens", "1 prompts have a character"] {
        assert!(account.contains(line), "{account}");
    }
    assert!(run("--max-length 2").ok().stdout.contains("5 shortened: cut by --max-length"));
    run("--max-length 1").fails(2, &["no room"]);
}

#[test]
fn the_samples_targets_name_the_right_day() {
    const DAYS: [&str; 7] = ["Sunday", "Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday"];
    let scratch = scratch();
    scratch.data(&format!("{PREPARE} --sample")).ok();
    let table = scratch.table("out.parquet");
    assert_eq!(table.rows(), 112);
    for (prompt, target) in table.texts("prompt").iter().zip(table.texts("target")) {
        let question = prompt.lines().next().unwrap();
        let day = DAYS.iter().position(|day| question.contains(day)).unwrap() as i32;
        let gap: i32 = question.split(' ').find_map(|word| word.parse().ok()).unwrap();
        let answer = if question.contains("later") { day + gap } else { day - gap };
        assert!(prompt.contains(&format!("{target} {}", DAYS[answer.rem_euclid(7) as usize])), "{prompt}");
    }
    scratch
        .data(&format!("{PREPARE} --sample --task navigate"))
        .fails(2, &["only the task date_understanding"]);
}
