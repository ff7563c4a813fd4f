//! Holds chat templates to what `transformers` renders.

use std::fs;

use rlhf_hub::Repo;
use rlhf_tests::{Scratch, expected, fixture};
use rlhf_text::{ChatTemplate, Tokenizer};
use serde_json::json;

fn load(scratch: &Scratch) -> anyhow::Result<Option<ChatTemplate>> {
    let repo = Repo::model(scratch.path("gpt2").to_str().unwrap())?;
    ChatTemplate::load(&repo, &Tokenizer::load(&repo)?)
}

#[test]
fn a_template_renders_as_in_transformers_wherever_the_model_keeps_it() {
    let (scratch, expected) = (Scratch::new().with_model("gpt2"), expected("chat"));
    let source = fs::read_to_string(fixture("data/chat.jinja")).unwrap();
    let check = || {
        let (template, messages) =
            (load(&scratch).unwrap().unwrap(), expected["messages"].as_array().unwrap());
        assert_eq!(
            json!([false, true].map(|is_open| template.render(messages, is_open).unwrap())),
            expected["texts"]
        );
    };
    assert!(load(&scratch).unwrap().is_none());
    let named =
        json!([{ "name": "tool_use", "template": "other" }, { "name": "default", "template": source }]);
    for stored in [json!(source), named] {
        scratch.edit_json("gpt2/tokenizer_config.json", |config| config["chat_template"] = stored);
        check();
    }
    scratch.edit_json("gpt2/tokenizer_config.json", |config| config["chat_template"] = "outdated".into());
    for text in [source.clone(), source.replace('\n', "\r\n"), format!("\u{feff}{source}")] {
        scratch.write("gpt2/chat_template.jinja", text);
        check();
    }
    let saved = Scratch::new().with_model("gpt2");
    let repo = Repo::model(scratch.path("gpt2").to_str().unwrap()).unwrap();
    Tokenizer::load(&repo).unwrap().save(&saved.path("gpt2")).unwrap();
    let rendered = load(&saved).unwrap().unwrap().render(expected["messages"].as_array().unwrap(), true);
    assert_eq!(rendered.unwrap(), expected["texts"][1]);
}

#[test]
fn a_faulty_or_endless_template_and_a_refused_conversation_are_errors_that_say_why() {
    let scratch = Scratch::new().with_model("gpt2");
    let endless = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}";
    let refusing = fs::read_to_string(fixture("data/chat.jinja")).unwrap();
    for (source, words) in [("{% if %}", "syntax error"), (endless, "fuel"), (&refusing, "no role tool")] {
        scratch.write("gpt2/chat_template.jinja", source);
        let rendered =
            load(&scratch).and_then(|template| template.unwrap().render(&[json!({ "role": "tool" })], true));
        let message = format!("{:#}", rendered.unwrap_err());
        assert!(message.contains(words), "{message}");
    }
}
