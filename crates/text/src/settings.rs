//! What a model's configuration files say about its tokenizer.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use rlhf_hub::Repo;
use serde_json::{Map, Value};

/// The keys that name special tokens.
pub(crate) const ROLES: [&str; 7] =
    ["bos_token", "eos_token", "pad_token", "unk_token", "cls_token", "sep_token", "mask_token"];

/// A tokenizer class of `transformers`, whose defaults older checkpoints rely on without stating them.
struct Class {
    name: &'static str,
    model_types: &'static [&'static str],
    /// By [`ROLES`]; empty for none.
    tokens: [&'static str; 7],
}

const END: &str = "<|endoftext|>";
const BERT: [&str; 7] = ["", "", "[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"];
const ROBERTA: [&str; 7] = ["<s>", "</s>", "<pad>", "<unk>", "<s>", "</s>", "<mask>"];
const CLASSES: [Class; 8] = [
    Class {
        name: "Qwen2Tokenizer",
        model_types: &["qwen2", "qwen3"],
        tokens: ["", END, END, END, "", "", ""],
    },
    Class { name: "GPT2Tokenizer", model_types: &["gpt2"], tokens: [END, END, "", END, "", "", ""] },
    Class { name: "T5Tokenizer", model_types: &["t5"], tokens: ["", "</s>", "<pad>", "<unk>", "", "", ""] },
    Class { name: "BertTokenizer", model_types: &["bert"], tokens: BERT },
    Class { name: "DistilBertTokenizer", model_types: &["distilbert"], tokens: BERT },
    Class { name: "RobertaTokenizer", model_types: &["roberta"], tokens: ROBERTA },
    Class { name: "BartTokenizer", model_types: &["bart"], tokens: ROBERTA },
    Class {
        name: "LlamaTokenizer",
        model_types: &["llama", "mistral"],
        tokens: ["<s>", "</s>", "", "<unk>", "", "", ""],
    },
];

pub(crate) struct Settings {
    /// `tokenizer_config.json`, with the class, special tokens and chat template that it leaves unsaid.
    pub(crate) tokenizer: Map<String, Value>,
    /// `config.json`; empty for a folder that holds only a tokenizer.
    pub(crate) model: Map<String, Value>,
}

impl Settings {
    pub(crate) fn load(repo: &Repo) -> Result<Self> {
        let model = read_object(repo, "config.json")?;
        let mut tokenizer = read_object(repo, "tokenizer_config.json")?;
        // The older file counts only where the newer one does not list the added tokens itself.
        if !tokenizer.contains_key("added_tokens_decoder") {
            tokenizer.extend(read_object(repo, "special_tokens_map.json")?);
        }
        if let Some(path) = repo.optional_file("chat_template.jinja")? {
            tokenizer.insert("chat_template".into(), read_text(&path)?.into());
        }
        let mut settings = Self { tokenizer, model };
        if let Some(class) = settings.class() {
            settings.default_to(class);
        }
        Ok(settings)
    }

    pub(crate) fn class_name(&self) -> Option<&str> {
        Some(self.tokenizer.get("tokenizer_class")?.as_str()?.trim_end_matches("Fast"))
    }

    fn class(&self) -> Option<&'static Class> {
        match self.class_name() {
            Some(name) => CLASSES.iter().find(|class| class.name == name),
            None => {
                let model_type = self.model.get("model_type")?.as_str()?;
                CLASSES.iter().find(|class| class.model_types.contains(&model_type))
            }
        }
    }

    /// Takes the defaults of the class `name` if the files name no class and no known model.
    pub(crate) fn assume_class(&mut self, name: &str) {
        if self.class_name().is_none() {
            CLASSES.iter().filter(|class| class.name == name).for_each(|class| self.default_to(class));
        }
    }

    fn default_to(&mut self, class: &Class) {
        if self.class_name().is_none() {
            self.tokenizer.insert("tokenizer_class".into(), class.name.into());
        }
        for (role, token) in ROLES.into_iter().zip(class.tokens).filter(|(_, token)| !token.is_empty()) {
            self.tokenizer.entry(role).or_insert(token.into());
        }
    }

    /// The token of one of [`ROLES`], which files give as a string or as an object.
    pub(crate) fn token(&self, role: &str) -> Option<&str> {
        let value = self.tokenizer.get(role)?;
        value.as_str().or_else(|| value["content"].as_str())
    }

    pub(crate) fn flag(&self, name: &str) -> Option<bool> {
        self.tokenizer.get(name)?.as_bool()
    }
}

pub(crate) fn read_text(path: &Path) -> Result<String> {
    fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))
}

/// A JSON object, empty if the model has no such file.
pub(crate) fn read_object(repo: &Repo, file: &str) -> Result<Map<String, Value>> {
    let Some(path) = repo.optional_file(file)? else { return Ok(Map::new()) };
    serde_json::from_str(&read_text(&path)?)
        .with_context(|| format!("{} is not a JSON object", path.display()))
}
