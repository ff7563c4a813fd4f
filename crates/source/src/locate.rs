//! Finds the files that an `--input` names.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use glob::{MatchOptions, Pattern};
use rlhf_hub::Dataset;

use crate::Input;
use crate::input::Content;

const HUB: &str = "hf://datasets/";
const EXTENSIONS: [&str; 4] = [".parquet", ".jsonl", ".ndjson", ".json"];
/// JSON files that describe a dataset and hold none of its rows.
const DESCRIPTIONS: [&str; 4] =
    ["dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"];
/// Each split's name, and other words for it in the names of files and folders.
const SPLITS: [&[&str]; 4] = [
    &["train", "training"],
    &["validation", "valid", "val", "dev"],
    &["test", "testing", "eval", "evaluation"],
    &["unsupervised"],
];

/// The `--input` that names a dataset on the hub.
pub fn hub_input(id: &str) -> String {
    format!("{HUB}{id}")
}

/// `name` is a file, a folder, a glob, `-`, or `hf://datasets/OWNER/NAME[/PATH]`. Of a folder or a
/// dataset whose files name their splits, only `split` is read.
pub fn locate(name: &str, split: &str) -> Result<Input> {
    let path = Path::new(name);
    let content = if name == "-" {
        return Ok(Input { name: "standard input".into(), content: Content::StandardInput });
    } else if let Some(address) = name.strip_prefix(HUB) {
        on_hub(address, split)?
    } else if path.is_dir() {
        Content::Files(in_folder(name, split).with_context(|| format!("cannot read the folder {name}"))?)
    } else if path.exists() {
        Content::Files(vec![path.into()])
    } else if name.contains(['*', '?', '[']) {
        let paths = matching(name)?;
        ensure!(!paths.is_empty(), "no file matches {name}");
        Content::Files(paths)
    } else {
        bail!("the input {name} does not exist; a dataset on the hub is written {HUB}OWNER/NAME")
    };
    Ok(Input { name: name.into(), content })
}

/// In alphabetical order, without hidden files.
fn matching(pattern: &str) -> Result<Vec<PathBuf>> {
    let options = MatchOptions { require_literal_leading_dot: true, ..MatchOptions::new() };
    let paths =
        glob::glob_with(pattern, options).with_context(|| format!("{pattern} is not a valid glob"))?;
    Ok(paths.collect::<Result<Vec<_>, _>>()?.into_iter().filter(|path| path.is_file()).collect())
}

fn in_folder(folder: &str, split: &str) -> Result<Vec<PathBuf>> {
    let root = Path::new(folder).canonicalize()?;
    let paths = matching(&format!("{}/**/*", Pattern::escape(&root.to_string_lossy())))?;
    let names = paths.iter().filter_map(|path| Some(path.strip_prefix(&root).ok()?.to_str()?.to_owned()));
    Ok(of_split(names.collect(), split)?.into_iter().map(|name| Path::new(folder).join(name)).collect())
}

fn on_hub(address: &str, split: &str) -> Result<Content> {
    let parts: Vec<&str> = address.trim_end_matches('/').splitn(3, '/').collect();
    let id = parts[..parts.len().min(2)].join("/");
    let dataset = Dataset::open(&id)?;
    let mut files = dataset.files().to_vec();
    if let Some(path) = parts.get(2) {
        files.retain(|file| Path::new(file).starts_with(path));
        ensure!(!files.is_empty(), "the dataset {id} has nothing under {path}");
    } else if dataset.is_converted() {
        let configs: BTreeSet<&str> =
            dataset.files().iter().filter_map(|file| Some(file.split_once('/')?.0)).collect();
        if configs.contains("default") {
            files.retain(|file| file.starts_with("default/"));
        } else if configs.len() > 1 {
            bail!(
                "the dataset {id} has the configs {}; choose one as {HUB}{id}/CONFIG",
                Vec::from_iter(configs).join(", ")
            );
        }
    }
    if parts.get(2).is_none_or(|path| files != [*path]) {
        files = of_split(files, split).with_context(|| format!("cannot read the dataset {id}"))?;
    }
    Ok(Content::Hub(dataset, files))
}

/// The data files of `split`, or all of them if none names a split.
fn of_split(mut names: Vec<String>, split: &str) -> Result<Vec<String>> {
    names.retain(|name| {
        let name = name.rsplit('/').next().unwrap_or(name).to_lowercase();
        let is_data = |extension| name.trim_end_matches(".gz").ends_with(extension);
        EXTENSIONS.into_iter().any(is_data) && !DESCRIPTIONS.contains(&name.as_str())
    });
    ensure!(!names.is_empty(), "it has no Parquet or JSON Lines file");
    let own = [split];
    let wanted = SPLITS.into_iter().find(|words| words.contains(&split)).unwrap_or(&own);
    // A whole folder name outranks a word within a name: `train/` is not `train_sft/`.
    for is_named in [is_in_folder, has_word] {
        let chosen: Vec<_> =
            names.iter().filter(|name| wanted.iter().any(|word| is_named(name, word))).cloned().collect();
        if !chosen.is_empty() {
            return Ok(chosen);
        }
    }
    let is_present = |words: &&[&str]| names.iter().any(|name| words.iter().any(|word| has_word(name, word)));
    let present: Vec<&str> = SPLITS.into_iter().filter(is_present).map(|words| words[0]).collect();
    ensure!(
        present.is_empty(),
        "it has no split `{split}`, only {}; choose one with --split",
        present.join(", ")
    );
    Ok(names)
}

fn is_in_folder(name: &str, folder: &str) -> bool {
    name.rsplit('/').skip(1).any(|part| part == folder)
}

fn has_word(name: &str, word: &str) -> bool {
    let name = name.to_lowercase();
    let is_letter = |c: char| c.is_alphabetic();
    name.match_indices(&word.to_lowercase()).any(|(at, found)| {
        !name[..at].ends_with(is_letter) && !name[at + found.len()..].starts_with(is_letter)
    })
}
