//! Holds the tiny tokenizers to what `transformers` does with them.

use std::path::Path;

use proptest::prelude::*;
use rlhf_hub::Repo;
use rlhf_tests::{Scratch, expected, fixture, seeded};
use rlhf_text::Tokenizer;
use serde_json::{Value, json};

const NAMES: [&str; 3] = ["gpt2", "distilbert", "t5"];

fn load(folder: impl AsRef<Path>) -> Tokenizer {
    Tokenizer::load(&Repo::model(folder.as_ref().to_str().unwrap()).unwrap()).unwrap()
}

fn tiny(name: &str) -> Tokenizer {
    load(fixture(&format!("models/{name}")))
}

#[track_caller]
fn assert_behaves_as(name: &str, tokenizer: &Tokenizer) {
    let expected = &expected("tokenizers")[name];
    let special = tokenizer.special();
    assert_eq!(json!([special.bos, special.eos, special.pad, special.unk]), expected["special"]);
    assert_eq!(tokenizer.vocab_size(), expected["size"]);
    for case in expected["cases"].as_array().unwrap() {
        let text = case["text"].as_str().unwrap();
        let framed = tokenizer.encode_with_special_tokens(text).unwrap();
        let (plain, decoded) = (tokenizer.encode(text).unwrap(), tokenizer.decode(&framed).unwrap());
        assert_eq!(&json!({ "text": text, "plain": plain, "framed": framed, "decoded": decoded }), case);
    }
}

#[test]
fn each_tokenizer_matches_also_after_saving() {
    for name in NAMES {
        let (tokenizer, scratch) = (tiny(name), Scratch::new());
        assert_behaves_as(name, &tokenizer);
        tokenizer.save(scratch.root()).unwrap();
        assert_behaves_as(name, &load(scratch.root()));
        assert_eq!(load(scratch.root()).fingerprint(), tokenizer.fingerprint());
    }
}

#[test]
fn truncation_and_padding_saved_in_the_file_are_not_applied() {
    let scratch = Scratch::new().with_model("gpt2");
    scratch.edit_json("gpt2/tokenizer.json", |file| {
        file["truncation"] = json!({ "direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0 });
        file["padding"] = json!({
            "strategy": { "Fixed": 99 }, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "!",
        });
    });
    assert_behaves_as("gpt2", &load(scratch.path("gpt2")));
}

fn with_vocabulary_and_merges() -> Scratch {
    let scratch = Scratch::new().with_model("gpt2");
    let file: Value = serde_json::from_slice(&scratch.read("gpt2/tokenizer.json")).unwrap();
    let merges: Vec<[String; 2]> = serde_json::from_value(file["model"]["merges"].clone()).unwrap();
    let lines: String = merges.iter().map(|pair| pair.join(" ") + "\n").collect();
    scratch.write("gpt2/merges.txt", format!("#version: 0.2\n{lines}"));
    scratch.write("gpt2/vocab.json", file["model"]["vocab"].to_string());
    std::fs::remove_file(scratch.path("gpt2/tokenizer.json")).unwrap();
    scratch
}

#[test]
fn older_files_whose_rules_are_unknown_are_refused_with_the_remedy() {
    let scratch = with_vocabulary_and_merges();
    let refusal = || {
        let repo = Repo::model(scratch.path("gpt2").to_str().unwrap()).unwrap();
        format!("{:#}", Tokenizer::load(&repo).err().unwrap())
    };
    scratch
        .edit_json("gpt2/tokenizer_config.json", |config| config["tokenizer_class"] = "CLIPTokenizer".into());
    assert!(refusal().contains("CLIPTokenizer needs a tokenizer.json"));
    std::fs::rename(scratch.path("gpt2/vocab.json"), scratch.path("gpt2/tokenizer.model")).unwrap();
    assert!(refusal().contains("not tokenizer.model alone; AutoTokenizer"));
    scratch.write("gpt2/spiece.model", "not a model");
    scratch
        .edit_json("gpt2/tokenizer_config.json", |config| config["tokenizer_class"] = "T5Tokenizer".into());
    assert!(refusal().contains("spiece.model"));
}

#[test]
fn a_vocabulary_with_merges_stands_in_for_tokenizer_json() {
    let scratch = with_vocabulary_and_merges();
    let tokenizer = load(scratch.path("gpt2"));
    assert_behaves_as("gpt2", &tokenizer);
    assert_eq!(tokenizer.fingerprint(), tiny("gpt2").fingerprint());
}

#[test]
fn a_text_too_long_loses_its_start_and_keeps_its_special_tokens() {
    let tokenizer = tiny("distilbert");
    let whole = tokenizer.encode_with_special_tokens("was very good").unwrap();
    assert_eq!(tokenizer.encode_end("the film was very good", 5).unwrap(), (whole.clone(), true));
    assert_eq!(tokenizer.encode_end("was very good", 5).unwrap(), (whole, false));
}

#[test]
fn tokenizing_only_a_texts_start_gives_the_same_first_ids() {
    let tokenizers = NAMES.map(tiny);
    let piece = r"( the| film|ing|'s|[a-zA-Z]{1,3}| | |\n|[0-9.,!<é你]|<\|endoftext\|>|</s>)";
    proptest!(seeded(400), |(pieces in prop::collection::vec(piece, 0..60), count in 1..9usize)| {
        let text = pieces.concat();
        for tokenizer in &tokenizers {
            let whole = tokenizer.encode_with_special_tokens(&text).unwrap();
            prop_assert_eq!(&tokenizer.first_tokens(&text, count).unwrap(), &whole[..count.min(whole.len())]);
        }
    });
}
