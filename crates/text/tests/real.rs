//! Released models' chat templates and older tokenizer files against live `transformers`. Run by `make test-real`.

use std::fs;

use rlhf_hub::Repo;
use rlhf_tests::{Scratch, corpus, fixture, in_project, peer_python};
use rlhf_text::{ChatTemplate, Tokenizer};
use serde_json::{Value, json};

#[test]
#[ignore = "needs the corpus and Python"]
fn released_chat_templates_render_as_in_transformers() {
    let Some(folder) = corpus("chat-templates") else { return };
    let paths: Vec<_> = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(!paths.is_empty());
    let model = fixture("models/gpt2");
    let tokenizer = Tokenizer::load(&Repo::model(&model).unwrap()).unwrap();
    let conversation = [
        json!({ "role": "user", "content": " Is 1 < 2 & {{ 3 }} \"é\"?\nSay so. " }),
        json!({ "role": "assistant", "content": "Yes." }),
        json!({ "role": "user", "content": "Sure?" }),
    ];
    for messages in [&conversation[..1], &conversation] {
        let scratch = Scratch::new();
        let oracle = scratch.run(peer_python(), "").arg(in_project("tests/oracles/chat_template.py"));
        let oracle =
            paths.iter().fold(oracle.arg(&model).arg(json!(messages).to_string()), |run, path| run.arg(path));
        let expected: Vec<String> = serde_json::from_str(&oracle.ok().stdout).unwrap();
        for (path, expected) in paths.iter().zip(expected.chunks(2)) {
            let template = ChatTemplate::new(&fs::read_to_string(path).unwrap(), &tokenizer).unwrap();
            let rendered = [false, true].map(|is_open| template.render(messages, is_open).unwrap());
            assert_eq!(rendered, expected, "{}", path.display());
        }
    }
}

#[test]
#[ignore = "needs the hub and Python"]
fn older_tokenizer_files_give_the_ids_of_transformers() {
    let texts = [
        "",
        "In 2023 it's  ONE\u{2026} ﬁne cafe\u{301}!\r\n\n 1 < 12345 你好 🙂",
        "a <extra_id_0>b</s> <extra_id_99>",
    ];
    for (model, files, class) in [
        ("google-t5/t5-small", &["spiece.model"][..], "T5Tokenizer"),
        ("openai-community/gpt2", &["vocab.json", "merges.txt"], "Qwen2Tokenizer"),
    ] {
        let (scratch, repo) = (Scratch::new(), Repo::model(model).unwrap());
        for file in files {
            scratch.write(file, fs::read(repo.file(file).unwrap()).unwrap());
        }
        scratch.write("tokenizer_config.json", json!({ "tokenizer_class": class }).to_string());
        let tokenizer = Tokenizer::load(&Repo::model(scratch.root().to_str().unwrap()).unwrap()).unwrap();
        let saved = Scratch::new();
        tokenizer.save(saved.root()).unwrap();
        let ids = texts.map(|text| tokenizer.encode_with_special_tokens(text).unwrap());
        let decoded = ids.each_ref().map(|ids| tokenizer.decode(ids).unwrap());
        let ours = json!({ "size": tokenizer.vocab_size(), "ids": ids, "decoded": decoded });
        let oracle = scratch.run(peer_python(), "").arg(in_project("tests/oracles/tokens.py"));
        let printed = oracle.arg(json!(texts).to_string()).arg(scratch.root()).arg(saved.root()).ok().stdout;
        assert_eq!(serde_json::from_str::<Value>(&printed).unwrap(), json!([ours, ours]), "{class}");
    }
}
