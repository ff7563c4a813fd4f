//! Prepared rows as text, decoded from the vocabulary with none of the project's code.

use std::collections::HashMap;

use rlhf_tests::{Run, Scratch, fixture};
use serde_json::{Value, json};

use crate::lines;

/// A folder with the tiny gpt2, whose end-of-text token is `$`; `chat`, which is that with the template
/// `tagged.jinja` and its tags; and `piece`, which adds `<s>` and a leading space as Llama 2 does.
pub fn scratch() -> Scratch {
    let scratch = crate::scratch().with_fixtures("models/gpt2", "chat");
    let added = |id, content| json!({ "id": id, "content": content, "single_word": false, "lstrip": false, "rstrip": false, "normalized": false, "special": true });
    scratch.edit_json("chat/tokenizer.json", |definition| {
        definition["added_tokens"]
            .as_array_mut()
            .unwrap()
            .extend([added(320, "<open>"), added(321, "<shut>")]);
    });
    scratch.write("chat/chat_template.jinja", std::fs::read(fixture("data/tagged.jinja")).unwrap());

    let specials = ["<unk>", "<s>", "</s>"];
    let characters = ('!'..='~').chain(['▁', '\n']).map(String::from);
    let tokens = specials.map(String::from).into_iter().chain(characters).chain(["▁b".into()]);
    let one = json!([{ "SpecialToken": { "id": "<s>", "type_id": 0 } }, { "Sequence": { "id": "A", "type_id": 0 } }]);
    let spaces =
        json!({ "type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": false });
    let definition = json!({
        "version": "1.0",
        "added_tokens": Vec::from_iter((0..).zip(specials).map(|(id, content)| added(id, content))),
        "normalizer": null,
        "pre_tokenizer": spaces,
        "decoder": spaces,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": one,
            "pair": [one[0], one[1], { "Sequence": { "id": "B", "type_id": 0 } }],
            "special_tokens": { "<s>": { "id": "<s>", "ids": [1], "tokens": ["<s>"] } },
        },
        "model": { "type": "BPE", "unk_token": "<unk>", "vocab": Value::from_iter(tokens.zip(0..)), "merges": [["▁", "b"]] },
    });
    scratch.write("piece/tokenizer.json", definition.to_string());
    scratch.write(
        "piece/tokenizer_config.json",
        r#"{"tokenizer_class": "LlamaTokenizer", "pad_token": "</s>"}"#,
    );
    scratch
}

/// `line` is a command and its model, and then any flags.
pub fn on(scratch: &Scratch, line: &str, rows: Value) -> Run {
    scratch.write("in.jsonl", lines(rows.as_array().unwrap().clone()));
    let (command, rest) = line.split_once(' ').unwrap();
    scratch.data(&format!("{command} --input in.jsonl --eval-rows 0 --model {rest}"))
}

/// The rows that a successful run wrote.
#[track_caller]
pub fn prepared(scratch: &Scratch, line: &str, rows: Value) -> Vec<String> {
    on(scratch, line, rows).ok();
    shown(scratch, "out.parquet")
}

/// Learned tokens stand in «», a pair is `prompt«chosen»«rejected»`, and a step's label follows it as ✓ or ✗.
pub fn shown(scratch: &Scratch, file: &str) -> Vec<String> {
    let table = scratch.table(file);
    let definition =
        std::fs::read(format!("{}/tokenizer.json", table.manifest["model"].as_str().unwrap())).unwrap();
    let definition: Value = serde_json::from_slice(&definition).unwrap();
    let ordinary =
        definition["model"]["vocab"].as_object().unwrap().iter().map(|(token, id)| (id, token.as_str()));
    let added = definition["added_tokens"]
        .as_array()
        .unwrap()
        .iter()
        .map(|token| (&token["id"], token["content"].as_str().unwrap()));
    let tokens: HashMap<i64, &str> =
        ordinary.chain(added).map(|(id, token)| (id.as_i64().unwrap(), token)).collect();
    let text = |ids: &[i32]| {
        let spelled = String::from_iter(ids.iter().map(|&id| tokens[&id.into()]));
        spelled.replace(['Ġ', '▁'], " ").replace('Ċ', "\n").replace("<|endoftext|>", "$")
    };
    let kind = table.manifest["kind"].as_str().unwrap();
    match kind {
        "prompts" => table.lists("prompt_ids").iter().map(|ids| text(ids)).collect(),
        "preference" => {
            let [prompts, chosen, rejected] =
                ["prompt_ids", "chosen_ids", "rejected_ids"].map(|name| table.lists(name));
            (0..table.rows())
                .map(|row| {
                    format!("{}«{}»«{}»", text(&prompts[row]), text(&chosen[row]), text(&rejected[row]))
                })
                .collect()
        }
        _ => {
            let token = |(&id, &label): (&i32, &i32)| match (label, kind) {
                (-100, _) => text(&[id]),
                (_, "stepwise") => ["✗", "✓"][label as usize].into(),
                _ => format!(
                    "«{}»",
                    text(&[Some(id).filter(|id| *id == label).expect("a label is its token's id")])
                ),
            };
            let rows = table.lists("input_ids").into_iter().zip(table.lists("labels"));
            rows.map(|(ids, labels)| {
                String::from_iter(ids.iter().zip(&labels).map(token)).replace("»«", "").replace("Ã©", "é")
            })
            .collect()
        }
    }
}

/// Messages from a user and an assistant in turn.
pub fn talk(texts: &[&str]) -> Value {
    texts
        .iter()
        .zip(["user", "assistant"].iter().cycle())
        .map(|(text, role)| json!({ "role": role, "content": text }))
        .collect()
}

#[track_caller]
pub fn assert_has(text: &str, lines: &[&str]) {
    lines.iter().for_each(|line| assert!(text.contains(line), "no {line:?} in:\n{text}"));
}
