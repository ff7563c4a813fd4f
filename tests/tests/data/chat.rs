//! Chat templates. Released ones are checked against `transformers` by `make test-real`.

use serde_json::{Value, json};

use crate::shown::{assert_has, on, prepared, scratch, shown, talk};

/// A template that writes `body` for each message `m`, between the tags of `tagged.jinja`.
fn template(body: &str) -> String {
    format!(
        "{{% for m in messages %}}<open>{{{{ m.role }}}}:{body}<shut>{{% endfor %}}{{{{ '<open>assistant:' if add_generation_prompt }}}}"
    )
}

fn with_call(arguments: Value, id: Option<&str>) -> Value {
    json!([{
        "tools": [{ "name": "f_" }],
        "messages": [
            { "role": "user", "content": "1" },
            { "role": "assistant", "content": null, "tool_calls": [{ "id": id, "function": { "name": "f_", "arguments": arguments } }] },
            { "role": "tool", "content": "2", "tool_call_id": id },
            { "role": "assistant", "content": "3" },
        ],
    }])
}

#[test]
fn a_call_is_learned_and_its_result_is_not() {
    assert_eq!(
        prepared(&scratch(), "sft chat", with_call(json!(r#"{"x":1e-7,"y":[1.0,"é"]}"#), None)),
        [concat!(
            "$<open>tools\n[{\"type\": \"function\", \"function\": {\"name\": \"f_\"}}]<shut>\n<open>user\n1<shut>\n",
            "<open>assistant\n«f_{\"x\": 1e-07, \"y\": [1.0, \"é\"]}<shut>»\n<open>tool\n2<shut>\n<open>assistant\n«3<shut>»\n"
        )]
    );
}

#[test]
fn ids_and_text_arguments_are_supplied_where_the_template_needs_them() {
    let scratch = scratch();
    let calls = "{% for c in m.tool_calls or [] %}{{ raise_exception('bad id') if c.id|length != 9 }}\
        {{ c.id + c.function.name + c.function.arguments }}{% endfor %}";
    scratch.write("own.jinja", template(&format!("{{{{ m.tool_call_id }}}}{{{{ m.content }}}}{calls}")));
    for (given, id) in
        [(None, "call00001"), (Some("call_of_openai"), "call00001"), (Some("abcdefghi"), "abcdefghi")]
    {
        let account = on(&scratch, "sft chat --chat-template own.jinja", with_call(json!({ "x": 1 }), given))
            .ok()
            .stdout;
        assert_has(&account, &["1 rows lose their list of tools"]);
        assert_eq!(
            shown(&scratch, "out.parquet"),
            [format!(
                "<open>user:1<shut><open>assistant:«{id}f_{{\"x\": 1}}<shut>»<open>tool:{id}2<shut><open>assistant:«3<shut>»"
            )]
        );
    }
}

#[test]
fn a_template_that_raises_or_drops_a_call_or_the_final_reasoning_is_an_error_that_names_the_row() {
    let scratch = scratch();
    let reasoned = |answer| json!([{ "messages": [{ "role": "user", "content": "1" }, answer] }]);
    for (body, row, fault) in [
        (
            "{{ raise_exception('no tools here') if m.role == 'tool' }}{{ m.content }}",
            with_call(json!({}), None),
            "no tools here",
        ),
        ("{{ m.content }}", with_call(json!({}), None), "drops a tool call of message 2"),
        (
            "{{ m.content.split('</think>')[-1] }}",
            reasoned(json!({ "role": "assistant", "content": "<think>2</think>3" })),
            "drops the reasoning",
        ),
        (
            "{{ m.content }}",
            reasoned(json!({ "role": "assistant", "content": "3", "reasoning_content": "2" })),
            "drops the reasoning",
        ),
    ] {
        scratch.write("own.jinja", template(body));
        let rows = json!([{ "messages": talk(&["1", "2"]) }, row[0]]);
        on(&scratch, "sft chat --chat-template own.jinja", rows.clone())
            .fails(1, &["in.jsonl, line 2", "--chat-template", fault]);
        let account = on(&scratch, "sft chat --chat-template own.jinja --skip-malformed", rows).ok().stdout;
        assert_has(&account, &["1 dropped: beyond the chat template", fault]);
    }
}

#[test]
fn reasoning_reaches_the_template_under_the_name_that_it_reads() {
    let rows = json!([{ "messages": [{ "role": "user", "content": "1" }, { "role": "assistant", "content": "3", "reasoning_content": "2" }] }]);
    assert_eq!(
        prepared(&scratch(), "sft chat", rows),
        ["$<open>user\n1<shut>\n<open>assistant\n«<think>2</think>3<shut>»\n"]
    );
}

#[test]
fn answers_are_found_also_where_the_template_measures_the_text_or_the_tokenizer_changes_it() {
    let scratch = scratch();
    let rows = json!([{ "messages": talk(&["A", "BB", "C", "D"]) }]);
    scratch.write("own.jinja", template("{{ m.content }}{{ '!' if m.content|length == 2 }}"));
    assert_eq!(
        prepared(&scratch, "sft chat --chat-template own.jinja", rows.clone()),
        ["<open>user:A<shut><open>assistant:«BB!<shut>»<open>user:C<shut><open>assistant:«D<shut>»"]
    );
    scratch.edit_json("chat/tokenizer.json", |definition| {
        definition["normalizer"] = json!({ "type": "Lowercase" })
    });
    assert_eq!(
        prepared(&scratch, "sft chat", rows),
        [
            "$<open>user\na<shut>\n<open>assistant\n«bb<shut>»\n<open>user\nc<shut>\n<open>assistant\n«d<shut>»\n"
        ]
    );
}

#[test]
fn the_flags_reach_the_template_and_data_is_never_run_as_one() {
    let scratch = scratch();
    scratch.write(
        "own.jinja",
        format!("{{{{ strftime_now('%d %b %Y') }}}}{{{{ mood }}}}{}", template("{{ m.content }}")),
    );
    let rows = json!([{ "prompt": "{{ 1 + 1 }}" }, { "prompt": "2", "system": "own" }]);
    assert_eq!(
        prepared(
            &scratch,
            r#"prompts chat --chat-template own.jinja --date 2024-02-29 --system be --chat-template-kwargs {"mood":"!"}"#,
            rows
        ),
        [
            "29 Feb 2024!<open>system:be<shut><open>user:{{ 1 + 1 }}<shut><open>assistant:",
            "29 Feb 2024!<open>system:own<shut><open>user:2<shut><open>assistant:"
        ]
    );
    assert_eq!(scratch.table("out.parquet").manifest["special_ids"]["end_of_turn"], 321);
    on(&scratch, "prompts chat --date 2023-02-29", json!([])).fails(2, &["--date"]);
}

#[test]
fn text_is_never_put_through_the_template_twice() {
    let (scratch, text) = (scratch(), "<open>user\n1<shut>\n<open>assistant\n");
    on(&scratch, "prompts chat", json!([{ "prompt": text }])).fails(1, &["line 1", "--no-chat-template"]);
    assert_eq!(prepared(&scratch, "prompts chat --no-chat-template", json!([{ "prompt": text }])), [text]);
}

#[test]
fn a_model_without_a_template_gets_plain_paragraphs_and_is_told() {
    let (scratch, rows) = (scratch(), json!([{ "messages": talk(&["1", "2", "3", "4"]) }]));
    assert_has(&on(&scratch, "sft gpt2", rows.clone()).ok().stdout, &["the model has no chat template"]);
    assert_eq!(shown(&scratch, "out.parquet"), ["User: 1\n\nAssistant:« 2$»\n\nUser: 3\n\nAssistant:« 4$»"]);
    on(&scratch, "sft gpt2 --no-chat-template", rows).fails(1, &["needs a chat template"]);
}

#[test]
fn an_answer_ends_at_its_own_marker_whatever_the_template_writes_after_the_last() {
    let scratch = scratch();
    let turns = "{% for m in messages %}<open>{{ m.role[0] }}:{{ m.content }}END{% endfor %}";
    let asked = "{{ '<open>a:' if add_generation_prompt }}";
    for (source, expected) in [
        (
            turns.replace("END", "<shut>") + "<open>a:",
            "<open>u:1<shut><open>a:«2<shut>»<open>u:3<shut><open>a:«4<shut>»<open>a:",
        ),
        (
            turns.replace("END", "{{ eos_token if loop.last and m.role == 'assistant' else '<shut>' }}")
                + asked,
            "<open>u:1<shut><open>a:«2<shut>»<open>u:3<shut><open>a:«4$»",
        ),
        (turns.replace("END", "") + asked, "<open>u:1<open>a:«2<open>»u:3<open>a:«4$»"),
    ] {
        scratch.write("own.jinja", source);
        assert_eq!(
            prepared(
                &scratch,
                "sft chat --chat-template own.jinja",
                json!([{ "messages": talk(&["1", "2", "3", "4"]) }])
            ),
            [expected]
        );
    }
}

#[test]
fn text_that_a_template_puts_after_a_calls_result_is_learned() {
    let scratch = scratch();
    let body = "{% if m.tool_calls %}{{ m.tool_calls[0].function.name }}{% else %}{{ m.content }}{% endif %}\
        {% if m.role == 'tool' %}<shut>{{ loop.previtem.content }}{% endif %}";
    scratch.write("own.jinja", template(body));
    let mut rows = with_call(json!({}), None);
    rows[0]["messages"][1]["content"] = "said".into();
    assert_eq!(
        prepared(&scratch, "sft chat --chat-template own.jinja", rows),
        [
            "<open>user:1<shut><open>assistant:«f_<shut>»<open>tool:2<shut>«said<shut>»<open>assistant:«3<shut>»"
        ]
    );
}

#[test]
fn tests_methods_and_floats_behave_as_in_python() {
    let scratch = scratch();
    let checks = "{{ tools is iterable }} {{ 'a' is sequence }} {{ 1e-7 }} {{ 1e16|string }} {{ 'a.b.c'.rsplit('.', 1)[0] }} \
        {{ 'a.b.c'.partition('.')[2] }} {{ 'ab'.removeprefix('a') }} {{ {'b': 'é', 'a': 1}|tojson(sort_keys=true, ensure_ascii=true, separators=(',', ':')) }}";
    scratch.write("own.jinja", format!("{checks}{}", template("{{ m.content }}")));
    assert_eq!(
        prepared(&scratch, "prompts chat --chat-template own.jinja", json!([{ "prompt": "1" }])),
        [r#"False True 1e-07 1e+16 a.b b.c b {"a":1,"b":"\u00e9"}<open>user:1<shut><open>assistant:"#]
    );
}
