//! `--reward http`, and a judge at an OpenAI-compatible endpoint.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use arrow::array::StringArray;
use rlhf_tests::{MockHub, MockServer, Outcome, Run, Scratch, assert_near};
use serde_json::{Value, json};

use crate::{UNREWARDED, figures, scratch, write_prompts};

const SCORES: &str = "[0, 1, 2, 3]";

fn asking(scratch: &Scratch, server: &MockServer, flags: &str) -> Run {
    scratch.train(&format!("{UNREWARDED} --reward-url http://{}/v1/ {flags}", server.address()))
}

#[test]
fn a_server_gets_the_records_that_a_command_gets() {
    let (scratch, server) = (scratch(), MockServer::start(|_, _| (200, SCORES.into())));
    write_prompts(&scratch, &[("q", "a"); 4], &[("topic", Arc::new(StringArray::from(vec!["é"; 4])))]);
    asking(&scratch, &server, "--reward http").ok();
    let command = format!("tee seen | while read -r _; do echo '{SCORES}'; done");
    scratch
        .train(&format!("{UNREWARDED} --reward command --out other"))
        .flag("--reward-command", command)
        .ok();
    let received = server.received();
    assert_eq!(
        Vec::from_iter(received.iter().map(|request| request.body.clone())),
        scratch.json_lines("seen")
    );
    assert!(received.len() == 4 && received[0].authorization.is_none());
    assert_eq!(figures(&scratch, "run", "round", "reward"), [1.5; 2]);
}

#[test]
fn a_busy_or_failing_server_is_asked_again_after_longer_and_longer_pauses() {
    let server = MockServer::start(|number, _| ([429, 503, 500, 200][number.min(3)], SCORES.into()));
    asking(&scratch(), &server, "--reward http --rounds 1").ok();
    let received = server.received();
    assert_eq!(received.len(), 4);
    // The first pause is the server's own Retry-After.
    for ([before, after], least) in received.array_windows().zip([2.0, 1.0, 2.0]) {
        assert!(before.body == after.body && (after.at - before.at).as_secs_f64() >= least);
    }
}

#[test]
fn a_failing_server_stops_the_run_with_its_message_and_a_saved_model() {
    let faults = [
        (500, "out of memory", 2, "500 Internal Server Error: out of memory"),
        (400, "no such field", 1, "400 Bad Request: no such field"),
        (307, "", 1, "307"),
        (200, "[1, 2]", 1, "2 scores for 4 responses"),
        (200, "[1, null, 2, 3]", 1, "holds null"),
        (200, "<html>", 1, "not a JSON list of numbers: <html>"),
        (200, "slow", 1, "timed out"),
    ];
    for (status, body, requests, words) in faults {
        let server = MockServer::start(move |_, _| {
            thread::sleep(Duration::from_secs(if body == "slow" { 9 } else { 0 }));
            (status, body.into())
        });
        let scratch = scratch();
        asking(&scratch, &server, "--reward http --reward-retries 1 --reward-timeout 3").fails(1, &[words]);
        assert!(scratch.path("run/model/model.safetensors").exists());
        assert_eq!(server.received().len(), requests, "{words}");
    }
    let closed =
        format!("{UNREWARDED} --reward http --reward-retries 1 --reward-url {}", MockHub::closed_url());
    scratch().train(&closed).fails(1, &["giving up after try 2", "connect"]);
}

#[test]
fn credentials_reach_the_server_and_are_neither_printed_nor_written_down() {
    let scratch = scratch();
    let server = MockServer::start(|number, _| match number % 2 {
        0 => (200, SCORES.into()),
        _ => (401, "wrong: secret-key secret-query".into()),
    });
    let assert_hidden = |outcome: Outcome, run: &str| {
        let files = ["config.toml", "metrics.jsonl"].map(|name| scratch.text(&format!("{run}/{name}")));
        let all = [files.concat(), outcome.stdout, outcome.stderr].concat();
        assert!(!all.contains("secret"), "{all}");
    };
    let (address, http) = (server.address(), format!("{UNREWARDED} --reward http"));
    let keyed = format!("{http} --reward-url http://{address}/score?key=secret-query");
    assert_hidden(
        scratch.train(&keyed).env("RLHF_REWARD_KEY", "secret-key").fails(1, &["wrong: *** ***"]),
        "run",
    );
    let named = scratch
        .train(&format!("{keyed} --reward-key-env MINE --rounds 1 --out named"))
        .env("MINE", "secret-2\n");
    assert_hidden(named.ok(), "named");
    let received = server.received();
    assert_eq!(received[0].path, "/score?key=secret-query");
    assert_eq!(received[0].authorization.as_deref(), Some("Bearer secret-key"));
    assert_eq!(received[2].authorization.as_deref(), Some("Bearer secret-2"));

    let server = MockServer::start(|_, _| (200, SCORES.into()));
    let url = format!("http://me:secret@{}", server.address());
    scratch.write("sum.toml", format!("[[rewards]]\nreward = 'http'\nreward-url = '{url}'"));
    assert_hidden(scratch.train(&format!("{UNREWARDED} --config sum.toml --out basic")).ok(), "basic");
    assert_eq!(server.received()[0].authorization.as_deref(), Some("Basic bWU6c2VjcmV0"));

    scratch.write("broken.toml", format!("reward-url = '{url}"));
    let closed = MockHub::closed_url().replace("//", "//me:secret@");
    for (flags, code, words) in [
        ("--config run/config.toml".into(), 2, "give --reward-url in full again"),
        ("--config broken.toml".into(), 2, "line 1"),
        (format!("{http} --reward-url {url}:port"), 2, "not a URL"),
        (format!("{http} --reward-url {url} --reward-key-env secret"), 2, "--reward-key-env"),
        (format!("{http} --reward-url {closed}/?k=secret --reward-retries 0"), 1, "connect"),
    ] {
        assert_hidden(scratch.train(&format!("{flags} --out refused")).fails(code, &[words]), "run");
    }
}

fn question(request: &Value) -> &str {
    request["messages"][0]["content"].as_str().unwrap()
}

#[test]
fn an_endpoint_is_asked_the_template_with_row_text_left_as_text() {
    let server = MockServer::start(|_, request| {
        let content = match question(request).as_bytes()[0] {
            b'1' => json!("I would say YES."),
            b'2' => json!("No"),
            _ => Value::Null,
        };
        (200, json!({ "choices": [{ "message": { "content": content } }] }).to_string())
    });
    let (scratch, rows) =
        (scratch(), [("1{response}", "{prompt}"), ("2{{text}}\\n", "$0"), ("3", "c"), ("1", "d")]);
    write_prompts(&scratch, &rows, &[]);
    let judge = asking(&scratch, &server, "--reward judge --reward-model big");
    judge.flag("--reward-template", r#"{prompt}\n{"a": {target}} {{boxed}} {response}"#).ok();
    let (received, samples) = (server.received(), scratch.json_lines("run/samples.jsonl"));
    assert!(received.len() == 16 && received.iter().all(|request| request.path == "/v1/chat/completions"));
    for (((prompt, target), sample), reward) in rows.iter().zip(&samples).zip([1.0, 0.0, 0.0, 1.0]) {
        let content =
            format!("{prompt}\n{{\"a\": {target}}} {{boxed}} {}", sample["completion"].as_str().unwrap());
        let messages = json!([{ "role": "user", "content": content }]);
        let expected = json!({ "model": "big", "messages": messages, "temperature": 0, "max_tokens": 16 });
        assert!(received.iter().any(|request| request.body == expected), "{expected}");
        assert_eq!(sample["reward"], reward);
    }
}

#[test]
fn an_endpoints_probability_is_of_yes_against_no_among_its_likeliest_tokens() {
    let server = MockServer::start(|_, request| {
        let entry = |(token, chance): (&str, f64)| json!({ "token": token, "logprob": chance.ln() });
        let likeliest = [("The", 0.5), ("Yes", 0.2), (" yes", 0.1), ("No", 0.1)].map(entry);
        let logprobs = (request["logprobs"] == true && request["model"] == "open")
            .then(|| json!({ "content": [{ "top_logprobs": likeliest }] }));
        (200, json!({ "choices": [{ "message": { "content": "The" }, "logprobs": logprobs }] }).to_string())
    });
    let (scratch, judge) = (scratch(), "--reward judge --reward-output probability --reward-model");
    asking(&scratch, &server, &format!("{judge} open")).ok();
    assert_near("P(Yes)", &scratch.events("run", "round")[0]["reward"], &json!(0.75));
    asking(&scratch, &server, &format!("{judge} closed --out other")).fails(1, &["--reward-output verdict"]);
}

#[test]
fn an_endpoints_reasoning_is_not_its_answer() {
    let (scratch, judge) = (scratch(), "--reward judge --reward-model big");
    let replying = |content: Value, reason: &str| {
        let answer = json!({ "choices": [{ "message": { "content": content }, "finish_reason": reason }] });
        MockServer::start(move |_, _| (200, answer.to_string()))
    };
    asking(&scratch, &replying("<think>Yes?</think>No".into(), "stop"), judge).ok();
    assert_eq!(figures(&scratch, "run", "round", "reward"), [0.0; 2]);
    for (run, content) in [Value::Null, "<think>Yes, the user".into()].into_iter().enumerate() {
        asking(&scratch, &replying(content, "length"), &format!("{judge} --out {run}"))
            .fails(1, &["cut off before it answered", "--reward-new-tokens"]);
    }
}
