//! Which files of a folder or a dataset belong to the task and the splits that are wanted.

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Result, ensure};
use rlhf_format::note;

const EXTENSIONS: [&str; 8] = ["parquet", "jsonl", "ndjson", "json", "csv", "tsv", "arrow", "feather"];
/// JSON files that describe a dataset and hold none of its rows.
const DESCRIPTIONS: [&str; 4] =
    ["dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"];
const TRAIN: &[&str] = &["train", "training"];
const VALIDATION: &[&str] = &["validation", "valid", "val", "dev"];
const TEST: &[&str] = &["test", "testing", "eval", "evaluation"];
/// Each split's name, and other words for it in the names of files and folders.
const SPLITS: [&[&str]; 4] = [TRAIN, VALIDATION, TEST, &["unsupervised"]];
const MOST_TASKS_NAMED: usize = 40;

#[derive(Clone, Copy)]
pub enum Wanted<'a> {
    /// The one that `--split` names.
    Split(&'a str),
    /// A recipe's own: the first, then those of the others that exist.
    Usual(&'a [&'a str]),
    /// The test split, or without one the validation split.
    HeldOut,
}

pub fn is_data(path: &str) -> bool {
    let name = path.rsplit('/').next().unwrap_or(path).to_lowercase();
    // `datasets` keeps the results of `map` and `filter` beside the rows that they came from.
    let is_cache = name.starts_with("cache-") && name.ends_with(".arrow");
    EXTENSIONS.contains(&extension(&name).as_str()) && !DESCRIPTIONS.contains(&name.as_str()) && !is_cache
}

/// In lower case, and before that of any compression.
pub fn extension(name: &str) -> String {
    let name = name.to_lowercase();
    let name = [".gz", ".zst", ".zstd"].iter().find_map(|ending| name.strip_suffix(ending)).unwrap_or(&name);
    name.rsplit_once('.').map_or("", |(_, ending)| ending).into()
}

/// The data files that are named `task`, or lie in a folder that is.
pub fn of_task(mut paths: Vec<String>, task: &str) -> Result<Vec<String>> {
    let chosen: Vec<_> = paths.extract_if(.., |path| names(path).any(|name| name == task)).collect();
    ensure!(!chosen.is_empty() || paths.is_empty(), {
        let tasks: BTreeSet<_> = paths.iter().filter_map(|path| task_of(path)).collect();
        match Vec::from_iter(tasks.into_iter().take(MOST_TASKS_NAMED)).join(", ") {
            tasks if tasks.is_empty() => {
                format!("no file is named for the task `{task}`; name the file itself")
            }
            tasks => format!("it has no task `{task}`, only {tasks}; choose one with --task"),
        }
    });
    Ok(chosen)
}

/// The last name before any split's: `TASK/test/0000.parquet`, or `data/TASK.json`.
fn task_of(path: &str) -> Option<&str> {
    names(path).take_while(|name| named_in(name, &SPLITS).is_empty()).last()
}

/// The folders' names and the file's, without extensions.
fn names(path: &str) -> impl Iterator<Item = &str> {
    path.split('/').filter_map(|name| Path::new(name).file_prefix()?.to_str())
}

/// Those of the data files that are wanted. If no file names a split, all of them are.
pub fn choose(paths: Vec<String>, wanted: Wanted) -> Result<Vec<String>> {
    ensure!(!paths.is_empty(), "it has no Parquet, JSON, CSV or Arrow file");
    let (names, advice): (&[&str], _) = match &wanted {
        Wanted::Split(name) => (std::slice::from_ref(name), "choose one with --split"),
        Wanted::Usual(names) => (names, "choose one with --split"),
        Wanted::HeldOut => (&["test", "validation"], "name the held-out file itself"),
    };
    let words = |name| SPLITS.into_iter().find(|words| words.contains(name));
    let mut candidates: Vec<_> =
        names.iter().map(|name| words(name).unwrap_or(std::slice::from_ref(name))).collect();
    let known = [&SPLITS[..], &candidates].concat();
    let files: Vec<_> = paths.iter().map(|path| (path, splits_of(path, &known))).collect();
    let is_present = |words: &&[&str]| files.iter().any(|(_, splits)| splits.contains(words));
    if let Wanted::HeldOut = wanted {
        candidates = vec![candidates.iter().copied().find(is_present).unwrap_or(TEST)];
    }

    let split = candidates[0][0];
    if !is_present(&candidates[0]) {
        let present: Vec<&str> = SPLITS.into_iter().filter(is_present).map(|words| words[0]).collect();
        ensure!(present.is_empty(), "it has no split `{split}`, only {}; {advice}", present.join(", "));
        ensure!(
            candidates[0] == TRAIN || !matches!(wanted, Wanted::Split(_)),
            "none of its files names a split; leave out --split {split}"
        );
        return Ok(paths);
    }
    let mut doubtful: Vec<_> =
        files.iter().filter(|(_, splits)| splits.is_empty()).map(|file| file.0).collect();
    let mut all = Vec::new();
    for words in candidates {
        let mut chosen: Vec<_> =
            files.iter().filter(|(_, splits)| splits.contains(&words)).map(|file| file.0).collect();
        // Where splits are folders, `train/` is not `train_sft/`.
        let is_in_folder = |path: &&String| path.rsplit('/').skip(1).any(|folder| words.contains(&folder));
        if chosen.iter().any(is_in_folder) {
            doubtful.extend(chosen.extract_if(.., |path| !is_in_folder(path)));
        }
        // `train_test.jsonl` is of both splits.
        chosen.retain(|path| !all.contains(*path));
        all.extend(chosen.into_iter().cloned());
    }
    if let Some(first) = doubtful.first() {
        let count = doubtful.len();
        note(&format!(
            "left out {count} files that are not named for the split {split}, such as {first}; a glob reads all"
        ));
    }
    Ok(all)
}

/// The innermost name that has any split's word decides: `train/test.jsonl` is a test file.
fn splits_of<'a>(path: &str, splits: &[&'a [&'a str]]) -> Vec<&'a [&'a str]> {
    path.rsplit('/').map(|name| named_in(name, splits)).find(|named| !named.is_empty()).unwrap_or_default()
}

fn named_in<'a>(name: &str, splits: &[&'a [&'a str]]) -> Vec<&'a [&'a str]> {
    let name = name.to_lowercase();
    let has_word = |word: &&str| {
        name.match_indices(&word.to_lowercase()).any(|(at, found)| {
            !name[..at].ends_with(char::is_alphabetic)
                && !name[at + found.len()..].starts_with(char::is_alphabetic)
        })
    };
    splits.iter().copied().filter(|words| words.iter().any(has_word)).collect()
}
