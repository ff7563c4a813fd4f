//! A definition from the files that came before `tokenizer.json`, whose rules lie in a class of `transformers`.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use prost::Message;
use rlhf_hub::Repo;
use serde_json::value::to_raw_value;
use serde_json::{Map, Value, json};

use crate::definition::Definition;
use crate::settings::{ROLES, Settings, read_object, read_text};

/// With each token's id.
type Found = (Definition, Map<String, Value>);
type Reader = fn(&Repo, &Path, &Settings) -> Result<Found>;

/// Each file, and the classes whose reading of it is known. The first is assumed where none is named.
const FILES: [(&str, &[&str], Reader); 3] = [
    ("vocab.txt", &["BertTokenizer", "DistilBertTokenizer"], word_piece),
    ("vocab.json", &["GPT2Tokenizer", "RobertaTokenizer", "BartTokenizer", QWEN], byte_pairs),
    ("spiece.model", &["T5Tokenizer"], unigram),
];
const QWEN: &str = "Qwen2Tokenizer";
pub(crate) const QWEN_WORDS: &str = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";
const SENTINEL: &str = "<extra_id_";
const MOST_SENTINELS: u64 = 1 << 16;
const ADVICE: &str = "AutoTokenizer's `from_pretrained` and then `save_pretrained` write one";

pub(crate) fn definition(repo: &Repo, settings: &mut Settings) -> Result<Definition> {
    for (file, classes, read) in FILES {
        let Some(path) = repo.optional_file(file)? else { continue };
        settings.assume_class(classes[0]);
        let class = settings.class_name().unwrap_or_default();
        ensure!(classes.contains(&class), "a {class} needs a tokenizer.json, not {file} alone; {ADVICE}");
        let (mut definition, vocab) = read(repo, &path, settings)?;
        definition.outline["added_tokens"] = added_tokens(repo, settings, &vocab)?;
        return Ok(definition);
    }
    // Says so if there is no such model at all.
    repo.file("config.json")?;
    ensure!(
        repo.optional_file("tokenizer.model")?.is_none(),
        "it needs a tokenizer.json, not tokenizer.model alone; {ADVICE}"
    );
    bail!("it has no tokenizer.json, vocab.txt, vocab.json or spiece.model")
}

fn word_piece(_: &Repo, path: &Path, settings: &Settings) -> Result<Found> {
    let vocab: Map<_, _> =
        read_text(path)?.lines().zip(0u32..).map(|(token, id)| (token.into(), id.into())).collect();
    let outline = json!({
        "version": "1.0",
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": true,
            "handle_chinese_chars": settings.flag("tokenize_chinese_chars").unwrap_or(true),
            "strip_accents": settings.flag("strip_accents"),
            "lowercase": settings.flag("do_lower_case").unwrap_or(true),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": framing("BertProcessing", settings, &vocab),
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": true},
        "model": {
            "type": "WordPiece",
            "unk_token": settings.token("unk_token"),
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        },
    });
    Ok((Definition { outline, vocab: to_raw_value(&vocab)?, merges: None }, vocab))
}

fn byte_pairs(repo: &Repo, _: &Path, settings: &Settings) -> Result<Found> {
    let vocab = read_object(repo, "vocab.json")?;
    let merges = read_text(&repo.file("merges.txt")?)?;
    let merges: Vec<&str> =
        merges.lines().filter(|line| !line.is_empty() && !line.starts_with("#version")).collect();
    let is_qwen = settings.class_name() == Some(QWEN);
    let byte_level = json!({
        "type": "ByteLevel",
        "add_prefix_space": settings.flag("add_prefix_space").unwrap_or(false),
        "trim_offsets": true,
        "use_regex": !is_qwen,
    });
    let mut outline = json!({
        "version": "1.0",
        "pre_tokenizer": byte_level,
        "post_processor": framing("RobertaProcessing", settings, &vocab),
        "decoder": byte_level,
        "model": {"type": "BPE"},
    });
    if is_qwen {
        let words = json!({"type": "Split", "pattern": {"Regex": QWEN_WORDS}, "behavior": "Isolated", "invert": false});
        outline["normalizer"] = json!({"type": "NFC"});
        outline["pre_tokenizer"] = json!({"type": "Sequence", "pretokenizers": [words, byte_level]});
    }
    Ok((Definition { outline, vocab: to_raw_value(&vocab)?, merges: Some(to_raw_value(&merges)?) }, vocab))
}

/// The fields of SentencePiece's `ModelProto` that T5's tokenizer uses.
#[derive(Message)]
struct PieceModel {
    #[prost(message, repeated, tag = 1)]
    pieces: Vec<Piece>,
    #[prost(message, required, tag = 3)]
    normalizer: PieceNormalizer,
}

#[derive(Message)]
struct Piece {
    #[prost(string, tag = 1)]
    text: String,
    #[prost(float, tag = 2)]
    score: f32,
}

#[derive(Message)]
struct PieceNormalizer {
    #[prost(bytes, tag = 2)]
    table: Vec<u8>,
}

fn unigram(_: &Repo, path: &Path, settings: &Settings) -> Result<Found> {
    let read = || anyhow::Ok(PieceModel::decode(&*fs::read(path)?)?);
    let PieceModel { pieces, normalizer } =
        read().with_context(|| format!("cannot read {}", path.display()))?;
    let sentinels = settings.tokenizer.get("extra_ids").and_then(Value::as_u64).unwrap_or(100);
    ensure!(sentinels <= MOST_SENTINELS, "extra_ids is {sentinels}; the limit is {MOST_SENTINELS}");
    let scores: Vec<_> = (pieces.into_iter().map(|piece| (piece.text, f64::from(piece.score))))
        .chain((0..sentinels).rev().map(|number| (format!("{SENTINEL}{number}>"), 0.0)))
        .collect();
    let vocab: Map<_, _> =
        scores.iter().zip(0u32..).map(|((text, _), id)| (text.clone(), id.into())).collect();
    let id = |token| vocab.get(token).with_context(|| format!("{} has no {token}", path.display()));
    let spaces = json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": true});
    let text = |name| json!({"Sequence": {"id": name, "type_id": 0}});
    let end = json!({"SpecialToken": {"id": "</s>", "type_id": 0}});
    let table = Some(BASE64_STANDARD.encode(normalizer.table)).filter(|table| !table.is_empty());
    let outline = json!({
        "version": "1.0",
        "normalizer": table.map(|table| json!({"type": "Precompiled", "precompiled_charsmap": table})),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [{"type": "WhitespaceSplit"}, spaces]},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [text("A"), end],
            "pair": [text("A"), end, text("B"), end],
            "special_tokens": {"</s>": {"id": "</s>", "ids": [id("</s>")?], "tokens": ["</s>"]}},
        },
        "decoder": spaces,
        "model": {"type": "Unigram", "unk_id": id("<unk>")?, "byte_fallback": false},
    });
    Ok((Definition { outline, vocab: to_raw_value(&scores)?, merges: None }, vocab))
}

/// The post-processor that puts CLS before a text and SEP after it, or null without those tokens.
fn framing(kind: &str, settings: &Settings, vocab: &Map<String, Value>) -> Value {
    let entry = |role| settings.token(role).and_then(|token| Some(json!([token, vocab.get(token)?])));
    match (entry("cls_token"), entry("sep_token")) {
        (Some(cls), Some(sep)) => json!({"type": kind, "cls": cls, "sep": sep}),
        _ => Value::Null,
    }
}

/// The tokens that are matched whole, which a vocabulary file leaves to the files beside it.
fn added_tokens(repo: &Repo, settings: &Settings, vocab: &Map<String, Value>) -> Result<Value> {
    let mut by_id = BTreeMap::new();
    let mut add = |id: Option<u64>, content: &str, special: bool, stated: Option<&Map<String, Value>>| {
        let Some(id) = id else { return };
        let mut token = json!({
            "id": id, "content": content, "special": special, "normalized": !special,
            "single_word": false, "lstrip": false, "rstrip": false,
        });
        stated.into_iter().flatten().for_each(|(key, value)| token[key] = value.clone());
        by_id.insert(id, token);
    };
    let listed = settings.tokenizer.get("added_tokens_decoder").and_then(Value::as_object);
    let extra = if listed.is_none() { read_object(repo, "added_tokens.json")? } else { Map::new() };
    for (content, id) in &extra {
        add(id.as_u64(), content, false, None);
    }
    let sentinels = vocab.keys().map(String::as_str).filter(|token| token.starts_with(SENTINEL));
    for content in ROLES.iter().filter_map(|role| settings.token(role)).chain(sentinels) {
        add(vocab.get(content).or(extra.get(content)).and_then(Value::as_u64), content, true, None);
    }
    for (id, token) in listed.into_iter().flatten() {
        add(id.parse().ok(), "", false, token.as_object());
    }
    Ok(by_id.into_values().collect())
}
