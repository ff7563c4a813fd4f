//! Each layout gives the rows that it stands for.

use serde_json::{Value, json};

use crate::shown::{assert_has, on, prepared, scratch, shown, talk};

const ASKED: &str = "$<open>user\nQ<shut>\n<open>assistant\n";

#[test]
fn every_layout_of_a_pair_gives_the_same_row_and_is_named() {
    let scratch = scratch();
    let said = |from, value| json!({ "from": from, "value": value });
    let answer = |text| json!([{ "role": "assistant", "content": [{ "type": "text", "text": text }] }]);
    for (row, layout) in [
        (json!({ "prompt": "Q", "chosen": "A", "rejected": "B" }), "a plain prompt with chosen and rejected"),
        (
            json!({ "prompt": talk(&["Q"]), "chosen": answer("A"), "rejected": answer("B") }),
            "OpenAI messages with",
        ),
        (
            json!({ "input": { "messages": talk(&["Q"]) }, "preferred_output": answer("A"), "non_preferred_output": answer("B") }),
            "OpenAI messages with",
        ),
        (
            json!({ "prompt": "Q", "chosen": talk(&["Q", "A"]), "rejected": talk(&["Q", "B"]) }),
            "whole conversations",
        ),
        (
            json!({ "chosen": "\n\nHuman: Q\n\nAssistant: A", "rejected": "\n\nHuman: Q\n\nAssistant: B" }),
            "whole transcripts",
        ),
        (
            json!({ "prompt": "\n\nHuman: Q\n\nAssistant:", "chosen": " A", "rejected": " B" }),
            "a plain prompt",
        ),
        (
            json!({ "conversations": [said("human", "Q")], "chosen": said("gpt", "A"), "rejected": said("gpt", "B") }),
            "ShareGPT with",
        ),
        (json!({ "instruction": "Q", "input": "", "chosen": "A", "rejected": "B" }), "Alpaca with"),
        (json!({ "prompt": "Q", "response_a": "B", "response_b": "A", "winner": "model_b" }), "and a vote"),
        (
            json!({ "prompt": "Q", "response_0": "A", "response_1": "B", "better_response_id": 0 }),
            "and a vote",
        ),
        (
            json!({ "prompt": "Q", "response1": "B", "response2": "A", "annotator1": 1, "annotator2": 2, "annotator3": 2 }),
            "and a vote",
        ),
        (
            json!({ "prompt": "Q", "response1": "B", "response2": "A", "score1": 9, "score2": "10" }),
            "their scores",
        ),
    ] {
        assert_has(&on(&scratch, "preference chat", json!([row])).ok().stdout, &[layout]);
        assert_eq!(shown(&scratch, "out.parquet"), [format!("{ASKED}«A<shut>\n»«B<shut>\n»")], "{row}");
    }
}

#[test]
fn every_layout_of_a_demonstration_gives_the_same_row_and_the_same_prompt() {
    let scratch = scratch();
    let rows = json!([
        { "prompt": talk(&["Q"]).to_string(), "completion": "A" },
        { "Question": "Q", "Answer": "A", "id": 7 },
        { "instruction": "Q", "output": "A", "text": "the same, formatted" },
        { "prompt": "Q", "messages": talk(&["Q", "A"]) },
        { "messages": talk(&["Q", "A"]).to_string() },
        { "conversations": [{ "from": "human", "value": "Q" }, { "from": "gpt", "value": "A" }], "tools": "[]" },
        { "chosen": talk(&["Q", "A"]), "rejected": talk(&["Q", "B"]) },
    ]);
    assert_eq!(prepared(&scratch, "sft chat", rows.clone()), vec![format!("{ASKED}«A<shut>»\n"); 7]);
    assert_eq!(prepared(&scratch, "prompts chat", rows), [ASKED; 7]);
    let alpaca = json!([{ "instruction": "3", "input": "4", "output": "5", "history": [["1", "2"]] }]);
    assert_eq!(
        prepared(&scratch, "sft gpt2", alpaca),
        ["User: 1\n\nAssistant: 2$\n\nUser: 3\n\n4\n\nAssistant:« 5$»"]
    );
}

#[test]
fn ties_are_counted_and_votes_that_can_be_read_two_ways_ask_for_the_flag() {
    let scratch = scratch();
    let rows = |votes: Value| {
        Value::from_iter(
            votes
                .as_array()
                .unwrap()
                .iter()
                .map(|vote| json!({ "prompt": "0", "response1": "1", "response2": "2", "vote": vote })),
        )
    };
    let account =
        on(&scratch, "preference gpt2", rows(json!([1, 0, 2, "tie", [1, 2], [1, 0, 0]]))).ok().stdout;
    assert_has(&account, &["4 dropped: a tie"]);
    assert_eq!(shown(&scratch, "out.parquet"), ["0«1$»«2$»", "0«2$»«1$»"]);
    on(&scratch, "preference gpt2", rows(json!([1, 0]))).fails(1, &["in.jsonl", "--votes 0,1"]);
    assert_eq!(
        prepared(&scratch, "preference gpt2 --votes 0,1", rows(json!([1, 0]))),
        ["0«2$»«1$»", "0«1$»«2$»"]
    );
    on(&scratch, "preference gpt2", rows(json!(["left"]))).fails(1, &["line 1", "--votes"]);
}

#[test]
fn where_two_readings_fit_the_flag_is_named_and_settles_it() {
    let scratch = scratch();
    for (row, flag, expected) in [
        (json!({ "question": "1", "query": "2", "completion": "3" }), "prompt=query", "2«3$»"),
        (json!({ "prompt": "1", "answer": "2", "solution": "3" }), "completion=solution", "1«3$»"),
        (json!({ "prompt": "1", "instruction": "2", "completion": "3" }), "prompt=prompt", "1«3$»"),
        (json!({ "prompt": "1", "completion": "2", "label": "sports" }), "label=", "1«2$»"),
    ] {
        on(&scratch, "sft gpt2", json!([row]))
            .fails(1, &["line 1", &format!("--column {}=", flag.split('=').next().unwrap())]);
        assert_eq!(prepared(&scratch, &format!("sft gpt2 --column {flag}"), json!([row])), [expected]);
    }
    on(&scratch, "preference gpt2", json!([{ "ask": "0", "chosen": "1", "rejected": "2" }]))
        .fails(1, &["it has `ask`", "--column prompt=NAME"]);
}

#[test]
fn rows_labelled_false_are_dropped_and_answers_of_no_weight_are_not_learned() {
    let scratch = scratch();
    let labels = [
        json!(true),
        json!(1),
        json!("+"),
        json!("TRUE"),
        json!(false),
        json!(0),
        json!("-"),
        json!("False"),
    ];
    let rows =
        labels.iter().map(|label| json!({ "prompt": "0", "completion": "1", "label": label })).collect();
    assert_has(&on(&scratch, "sft gpt2", rows).ok().stdout, &["4 written", "4 dropped: labelled false"]);

    let weighted = |key: &str, weights: [f64; 2]| {
        let mut messages = talk(&["1", "2", "3", "4"]);
        (messages[1][key], messages[3][key]) = (weights[0].into(), weights[1].into());
        json!({ "messages": messages })
    };
    let rows = json!([
        weighted("weight", [0.0, 1.0]),
        weighted("loss_weight", [1.0, 0.0]),
        weighted("weight", [0.0, 0.0])
    ]);
    assert_has(&on(&scratch, "sft gpt2", rows).ok().stdout, &["1 dropped: every answer has a weight of 0"]);
    assert_eq!(
        shown(&scratch, "out.parquet"),
        [
            "User: 1\n\nAssistant: 2$\n\nUser: 3\n\nAssistant:« 4$»",
            "User: 1\n\nAssistant:« 2$»\n\nUser: 3\n\nAssistant: 4$"
        ]
    );
    on(&scratch, "sft gpt2", json!([weighted("weight", [0.5, 1.0])])).fails(1, &["message 2", "0 or 1"]);
}

#[test]
fn a_null_is_never_text_and_a_picture_is_never_dropped_silently() {
    let scratch = scratch();
    for (row, fault) in [
        (json!({ "prompt": "1", "completion": null }), "`completion` is null"),
        (json!({ "prompt": null, "completion": "1" }), "`prompt` is null"),
        (
            json!({ "messages": [{ "role": "user", "content": null }] }),
            "message 1 of `messages`: its content is null",
        ),
        (
            json!({ "messages": [{ "role": "user", "content": [{ "type": "image_url" }] }] }),
            "type `image_url`",
        ),
        (json!({ "messages": [{ "role": "narrator", "content": "1" }] }), "`narrator`"),
    ] {
        on(&scratch, "sft gpt2", json!([row])).fails(1, &["in.jsonl, line 1", fault]);
    }
    on(&scratch, "prompts gpt2 --prompt-template {a}", json!([{ "a": null }])).fails(1, &["`a` is null"]);
}

#[test]
fn a_prompt_template_fills_in_columns_once() {
    let (scratch, rows) = (scratch(), json!([{ "a": "{b}", "b": 2, "completion": "3", "unread": 4 }]));
    assert_has(
        &on(&scratch, r"sft gpt2 --prompt-template {{{a}}}\n{b}=", rows.clone()).ok().stdout,
        &["columns not used: unread\n"],
    );
    assert_eq!(shown(&scratch, "out.parquet"), ["{{b}}\n2=«3$»"]);
    on(&scratch, "sft gpt2 --prompt-template {c}", rows.clone()).fails(1, &["no column `c`"]);
    on(&scratch, "sft gpt2 --prompt-template {a", rows).fails(2, &["--prompt-template"]);
}

#[test]
fn a_long_prompt_is_dropped_or_loses_its_start() {
    let (scratch, rows) = (scratch(), json!([{ "prompt": "1" }, { "prompt": "12345" }]));
    assert_eq!(prepared(&scratch, "prompts piece --max-length 3", rows.clone()), ["<s> 1"]);
    assert_eq!(prepared(&scratch, "prompts piece --max-length 3 --over-long cut", rows), ["<s> 1", "<s>45"]);
}

#[test]
fn every_layout_of_steps_gives_the_same_row() {
    let scratch = scratch();
    let rated = |text, rating| json!({ "text": text, "rating": rating });
    let published = json!([
        { "completions": [rated("x", -1)], "human_completion": { "text": " Step 1: a" }, "chosen_completion": null },
        { "completions": [rated("x", -1), rated("b", 0)], "human_completion": null, "chosen_completion": 1 },
        { "completions": [rated("y", 1), rated("c", -1)], "human_completion": null, "chosen_completion": null },
    ]);
    let steps = json!([" Step 1: a", "b", "c", "d"]);
    let rows = json!([
        { "prompt": "Q", "completions": steps.as_array().unwrap()[..3], "labels": ["+", "TRUE", "-"] },
        { "problem": "Q", "steps": steps, "label": 2 },
        { "input": "Q", "steps": steps, "mistake_index": 2 },
        { "question": { "problem": "Q" }, "label": { "steps": published } },
        { "input": "Q Step 1: a ки\nb ки\nc ки", "label": "Q Step 1: a +\nb +\nc -" },
    ]);
    assert_eq!(prepared(&scratch, "stepwise gpt2", rows), ["$Q Step 1: a✓b✓c✗"; 5]);
    let row = |key: &str, index: Value| json!([{ "prompt": "Q", "steps": ["a", "b"], key: index }]);
    assert_eq!(prepared(&scratch, "stepwise gpt2", row("label", json!(-1))), ["$Qa✓b✓"]);
    assert_eq!(prepared(&scratch, "stepwise gpt2", row("mistake_index", Value::Null)), ["$Qa✓b✓"]);
    on(&scratch, "stepwise gpt2", row("label", json!(2))).fails(1, &["line 1", "one of 2 steps"]);
    on(&scratch, "stepwise gpt2", row("label", json!(1))).fails(1, &["--column first_error="]);
    assert_eq!(
        prepared(&scratch, "stepwise gpt2 --column first_error=label", row("label", json!(1))),
        ["$Qa✓b✗"]
    );
}

#[test]
fn a_stated_prompt_is_never_lost_and_none_is_made_up() {
    let scratch = scratch();
    let dialogue = "Human: 1\n\nAssistant: 2";
    assert_eq!(
        prepared(&scratch, "sft gpt2", json!([{ "prompt": "Q", "completion": dialogue }])),
        [format!("Q«{dialogue}$»")]
    );
    let system = json!([{ "role": "system", "content": "S" }]);
    let rows = json!([{ "prompt": system, "chosen": talk(&["1", "2"]), "rejected": talk(&["1", "3"]) }]);
    assert_eq!(prepared(&scratch, "preference gpt2", rows), ["System: S\n\nUser: 1\n\nAssistant:« 2$»« 3$»"]);
    for (line, row, fault) in [
        ("sft gpt2", json!({ "question": "Q", "text": "A" }), "--column completion="),
        ("sft gpt2", json!({ "instruction": null, "input": "Q", "output": "A" }), "`instruction` is null"),
        ("sft gpt2", json!({ "prompt": "Q", "completion": { "name": "A" } }), "must be text or messages"),
        (
            "preference gpt2",
            json!({ "ask": "Q", "chosen": "It is 4", "rejected": "It is 5" }),
            "--column prompt=",
        ),
        ("preference chat", json!({ "chosen": "It is 4", "rejected": "It is 5" }), "--no-chat-template"),
        ("sft gpt2", json!({ "messages": talk(&["", "A"]) }), "1 dropped: empty prompt"),
    ] {
        on(&scratch, line, json!([row])).fails(1, &[fault]);
    }
}
