//! The corpus's files and released chat templates, against `transformers` and TRL.

use std::fs;

use rlhf_tests::{Scratch, corpus, program};

use crate::{printed, python};

const SMOL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

#[test]
#[ignore = "needs the hub, Python and the corpus"]
fn ids_equal_those_of_apply_chat_template_and_only_the_assistants_turns_are_learned() {
    let Some(folder) = corpus("") else { return };
    let pieces = format!("{folder}/tokenizers/mistral-7b");
    for (tokenizer, templates, count) in
        [(SMOL, &[][..], 14), (&pieces, &["mistralai-Mistral-Nemo-Instruct-2407", "qwen3"], 2)]
    {
        let scratch = Scratch::new();
        let oracle = python(&scratch, "tests/oracles/chats.py", "")
            .arg(program("rlhf-data"))
            .arg(&folder)
            .arg(tokenizer);
        let counts = printed(templates.iter().fold(oracle, |run, name| run.arg(name)));
        assert_eq!(counts.as_object().unwrap().len(), count);
        for (template, rows) in counts.as_object().unwrap() {
            let drops_calls = ["SmolLM3", "gemma", "phi3"].iter().any(|name| template.contains(name))
                || template == "llama3";
            assert_eq!(rows["sft tool-calls.json.gz"][0], if drops_calls { 147 } else { 300 }, "{template}");
        }
    }
}

#[test]
#[ignore = "needs the hub and the corpus"]
fn every_file_of_the_corpus_converts_as_it_is() {
    let Some(root) = corpus("") else { return };
    let commands = [
        ("bbh", "prompts"),
        ("chat", "sft"),
        ("gsm8k", "sft"),
        ("imdb", "sft"),
        ("preference", "preference"),
        ("sql-create-context", "sft"),
        ("stepwise", "stepwise"),
    ];
    for (folder, command) in commands {
        for path in fs::read_dir(format!("{root}/{folder}")).unwrap().map(|entry| entry.unwrap().path()) {
            if path.extension().is_none() {
                continue;
            }
            let scratch = Scratch::new();
            scratch.data(command).flag("--input", &path).real_hub().ok();
            let counts = &scratch.table("out.parquet").manifest["counts"];
            assert!(
                counts["written"].as_u64().unwrap() * 3 > counts["read"].as_u64().unwrap(),
                "{}",
                path.display()
            );
        }
    }
}

#[test]
#[ignore = "needs the hub, Python and the corpus"]
fn trl_trains_on_our_files() {
    let files = [
        ("sft", "sft", "chat/messages-labelled.json.gz"),
        ("preference", "dpo", "preference/hh-rlhf.jsonl.gz"),
    ];
    for (command, method, file) in files {
        let (scratch, Some(input)) = (Scratch::new(), corpus(file)) else { return };
        scratch
            .data(&format!("{command} --model {SMOL} --max-length 128 --eval-rows 0"))
            .flag("--input", input)
            .real_hub()
            .ok();
        let report =
            printed(python(&scratch, "tests/oracles/trl_trains.py", &format!("{method} out.parquet {SMOL}")));
        rlhf_tests::assert_near(method, &report["losses"][0], &report["expected_first_loss"]);
        assert!(report["losses"][1].as_f64().unwrap() < report["losses"][0].as_f64().unwrap(), "{report}");
    }
}
