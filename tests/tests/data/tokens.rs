//! Faults in tokens and labels that other trainers have shipped. Those of steps are in `stepwise.rs`.

use serde_json::json;

use crate::shown::{assert_has, on, prepared, scratch, shown, talk};

#[test]
fn a_row_has_one_bos_and_one_eos_also_when_the_template_or_the_text_has_them() {
    let scratch = scratch();
    let rows = json!([{ "prompt": "a", "completion": "c" }, { "prompt": "<s>a", "completion": "c</s>" }]);
    assert_eq!(prepared(&scratch, "sft piece", rows.clone()), ["<s> a«c</s>»", "<s>a«c</s>»"]);
    assert_eq!(prepared(&scratch, "sft piece", json!([{ "text": "<s>a</s>" }])), ["<s>«a</s>»"]);
    scratch.write("own.jinja", "{{ bos_token }}{% for m in messages %}{{ m.content }}{{ eos_token if m.role == 'assistant' else '=' }}{% endfor %}");
    assert_eq!(prepared(&scratch, "sft piece --chat-template own.jinja", rows.clone()), ["<s>a=«c</s>»"; 2]);
    assert_eq!(prepared(&scratch, "prompts piece --chat-template own.jinja", rows), ["<s>a="; 2]);
    let marked = json!([{ "prompt": "a", "completion": "c<shut>" }]);
    assert_eq!(
        prepared(&scratch, "sft chat", marked),
        ["$<open>user\na<shut>\n<open>assistant\n«c<shut>»\n"]
    );
}

#[test]
fn a_finished_answer_ends_in_a_learned_eos_and_a_cut_one_does_not() {
    let (scratch, flags) = (scratch(), "gpt2 --max-length 4 --over-long cut");
    let rows = json!([{ "prompt": "0", "completion": "12" }, { "prompt": "0", "completion": "123" }]);
    assert_eq!(prepared(&scratch, &format!("sft {flags}"), rows), ["0«12$»", "0«123»"]);
    let pair = json!([{ "prompt": "0", "chosen": "1", "rejected": "2345" }]);
    assert_eq!(prepared(&scratch, &format!("preference {flags}"), pair), ["0«1$»«234»"]);
    // A template that ends no turn.
    scratch.write("own.jinja", "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}\n{% endfor %}{{ 'a:' if add_generation_prompt }}");
    let rows = json!([{ "messages": talk(&["0", "1", "2", "3"]) }]);
    assert_eq!(prepared(&scratch, "sft gpt2 --chat-template own.jinja", rows), ["u:0\na:«1»\nu:2\na:«3\n$»"]);
}

#[test]
fn a_pad_id_that_is_eos_or_a_real_token_masks_nothing() {
    let scratch = scratch();
    for pad in ["<|endoftext|>", "!"] {
        scratch.edit_json("gpt2/tokenizer_config.json", |config| config["pad_token"] = pad.into());
        assert_eq!(
            prepared(&scratch, "sft gpt2", json!([{ "prompt": "!", "completion": "!1!" }])),
            ["!«!1!$»"]
        );
    }
    assert_eq!(scratch.table("out.parquet").manifest["special_ids"]["pad"], 0);
}

#[test]
fn no_token_is_lost_or_doubled_where_prompt_and_answer_would_merge() {
    let scratch = scratch();
    // Together, " th" and "e" are one token; and alone, an answer gets a leading space from `piece`.
    let rows = json!([{ "prompt": "0 th", "completion": "e" }, { "prompt": "0", "completion": " b" }]);
    assert_eq!(prepared(&scratch, "sft gpt2", rows.clone()), ["0 th«e$»", "0« b$»"]);
    assert_eq!(prepared(&scratch, "sft piece", rows), ["<s> 0 th«e</s>»", "<s> 0« b</s>»"]);
    // Through a template the conversation is tokenized whole, and a merged token goes to the answer.
    scratch.write("own.jinja", "{% for m in messages %}{{ m.content }}{{ eos_token if m.role == 'assistant' else ': ' }}{% endfor %}");
    let pair = json!([{ "prompt": "0", "chosen": "b", "rejected": "c" }]);
    assert_eq!(
        prepared(&scratch, "preference piece --chat-template own.jinja", pair),
        [" 0:« b</s>»« c</s>»"]
    );
}

#[test]
fn the_shared_prompt_ends_at_a_turn_and_one_answer_may_begin_the_other() {
    let scratch = scratch();
    let start = "\n\nHuman: 1\n\nAssistant: 2\n\nHuman: 3\n\nAssistant:";
    let pair = |chosen, rejected| json!({ "chosen": format!("{start}{chosen}"), "rejected": format!("{start}{rejected}") });
    let rows = json!([pair(" So yes", " So yet"), pair(" No", " No more")]);
    let expected = [format!("{start}« So yes$»« So yet$»"), format!("{start}« No$»« No more$»")];
    assert_eq!(prepared(&scratch, "preference gpt2", rows.clone()), expected);
    assert_eq!(
        prepared(&scratch, "preference chat", rows)[1],
        "$<open>user\n1<shut>\n<open>assistant\n2<shut>\n<open>user\n3<shut>\n<open>assistant\n«No<shut>\n»«No more<shut>\n»"
    );
    let unmarked = json!([{ "chosen": "It is blue", "rejected": "It is black" }]);
    assert_eq!(prepared(&scratch, "preference gpt2", unmarked), ["It is« blue$»« black$»"]);
}

#[test]
fn prompt_and_answer_are_the_whole_conversation_also_when_the_generation_prompt_opens_reasoning() {
    let (scratch, flags) = (scratch(), r#"chat --chat-template-kwargs {"opens_reasoning":true}"#);
    let rows = json!([{ "prompt": "1", "chosen": "<think>2</think>3", "rejected": "4" }]);
    let start = "$<open>user\n1<shut>\n<open>assistant\n";
    assert_eq!(
        prepared(&scratch, &format!("preference {flags}"), rows.clone()),
        [format!("{start}«<think>2</think>3<shut>\n»«4<shut>\n»")]
    );
    assert_eq!(
        prepared(&scratch, &format!("sft {flags}"), rows.clone()),
        [format!("{start}<think>«2</think>3<shut>»\n")]
    );
    assert_eq!(prepared(&scratch, &format!("prompts {flags}"), rows), [format!("{start}<think>")]);
}

#[test]
fn a_row_that_a_cut_leaves_with_nothing_to_learn_or_equal_answers_is_dropped_and_counted() {
    let (scratch, flags) = (scratch(), "gpt2 --max-length 3 --over-long cut");
    let pair = |prompt, chosen, rejected| json!({ "prompt": prompt, "chosen": chosen, "rejected": rejected });
    let rows =
        json!([pair("0", "1", "1"), pair("0", "112", "113"), pair("010", "1", "2"), pair("0", "12", "13")]);
    let account = on(&scratch, &format!("preference {flags}"), rows.clone()).ok().stdout;
    assert_has(
        &account,
        &[
            "1 dropped: equal answers\n",
            "1 dropped: equal answers within",
            "1 dropped: no room",
            "1 shortened",
        ],
    );
    assert_eq!(shown(&scratch, "out.parquet"), ["0«12»«13»"]);
    assert_has(
        &on(&scratch, &format!("sft {flags}"), rows).ok().stdout,
        &["1 dropped: nothing to learn within", "3 written"],
    );
}

#[test]
fn only_the_assistant_is_learned_without_generation_tags_and_an_empty_mask_is_an_error() {
    let scratch = scratch();
    let rows = json!([{ "messages": talk(&["assistant", "user", "<open>assistant\n1", " 2 "]) }]);
    assert_eq!(
        prepared(&scratch, "sft chat", rows.clone()),
        [
            "$<open>user\nassistant<shut>\n<open>assistant\n«user<shut>»\n<open>user\n<open>assistant\n1<shut>\n<open>assistant\n«2<shut>»\n"
        ]
    );
    scratch.write("own.jinja", "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}");
    on(&scratch, "sft gpt2 --chat-template own.jinja", rows)
        .fails(1, &["leaves out some", "--chat-template"]);
    on(&scratch, "sft chat", json!([{ "messages": talk(&["1"]) }])).fails(1, &["1 dropped: no answer"]);
}

#[test]
fn a_template_that_rewrites_earlier_turns_gets_the_right_mask() {
    let scratch = scratch();
    let rows = json!([{ "messages": talk(&["1", "<think>2</think> 3", "4", "<think>5</think> 6"]) }]);
    assert_has(&on(&scratch, "sft chat", rows).ok().stdout, &["1 rows lose an earlier answer's reasoning"]);
    assert_eq!(
        shown(&scratch, "out.parquet"),
        [
            "$<open>user\n1<shut>\n<open>assistant\n«3<shut>»\n<open>user\n4<shut>\n<open>assistant\n«<think>5</think> 6<shut>»\n"
        ]
    );
}

#[test]
fn truncation_and_padding_saved_in_the_tokenizer_are_not_applied() {
    let scratch = scratch();
    scratch.edit_json("gpt2/tokenizer.json", |definition| {
        definition["truncation"] = json!({ "direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0 });
        definition["padding"] =
            json!({ "strategy": { "Fixed": 2 }, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "!" });
    });
    assert_eq!(
        prepared(&scratch, "sft gpt2", json!([{ "prompt": "0", "completion": "12345" }])),
        ["0«12345$»"]
    );
}
