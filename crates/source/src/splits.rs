//! Which files of a folder or a dataset belong to the split that is wanted.

use anyhow::{Result, ensure};
use rlhf_format::note;

const EXTENSIONS: [&str; 4] = [".parquet", ".jsonl", ".ndjson", ".json"];
/// JSON files that describe a dataset and hold none of its rows.
const DESCRIPTIONS: [&str; 4] =
    ["dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"];
const TRAIN: &[&str] = &["train", "training"];
const VALIDATION: &[&str] = &["validation", "valid", "val", "dev"];
const TEST: &[&str] = &["test", "testing", "eval", "evaluation"];
/// Each split's name, and other words for it in the names of files and folders.
const SPLITS: [&[&str]; 4] = [TRAIN, VALIDATION, TEST, &["unsupervised"]];

#[derive(Clone, Copy)]
pub enum Wanted<'a> {
    Split(&'a str),
    /// The test split, or without one the validation split.
    HeldOut,
}

/// The data files of the wanted split. If no file names a split, all of them are taken to be it.
pub fn choose(mut paths: Vec<String>, wanted: Wanted) -> Result<Vec<String>> {
    paths.retain(|path| {
        let name = path.rsplit('/').next().unwrap_or(path).to_lowercase();
        let is_data = |extension| name.trim_end_matches(".gz").ends_with(extension);
        EXTENSIONS.into_iter().any(is_data) && !DESCRIPTIONS.contains(&name.as_str())
    });
    ensure!(!paths.is_empty(), "it has no Parquet or JSON Lines file");
    let (candidates, advice) = match &wanted {
        Wanted::Split(name) => {
            let known = SPLITS.into_iter().find(|words| words.contains(name));
            (vec![known.unwrap_or(std::slice::from_ref(name))], "choose one with --split")
        }
        Wanted::HeldOut => (vec![TEST, VALIDATION], "name the held-out file itself"),
    };
    for &words in &candidates {
        let (mut chosen, others): (Vec<_>, Vec<_>) = paths.iter().partition(|path| is_of(path, words));
        // Where splits are folders, `train/` is not `train_sft/`.
        let is_in_folder = |path: &&String| path.rsplit('/').skip(1).any(|folder| words.contains(&folder));
        let mut doubtful: Vec<_> =
            others.into_iter().filter(|path| !SPLITS.iter().any(|words| is_of(path, words))).collect();
        if chosen.iter().any(is_in_folder) {
            doubtful.extend(chosen.extract_if(.., |path| !is_in_folder(path)));
        }
        if !chosen.is_empty() {
            if let Some(first) = doubtful.first() {
                let (count, split) = (doubtful.len(), words[0]);
                note(&format!(
                    "left out {count} files that are not named for the split {split}, such as {first}; a glob reads all"
                ));
            }
            return Ok(chosen.into_iter().cloned().collect());
        }
    }
    let is_present = |words: &&[&str]| paths.iter().any(|path| is_of(path, words));
    let present: Vec<&str> = SPLITS.into_iter().filter(is_present).map(|words| words[0]).collect();
    let split = candidates[0][0];
    ensure!(present.is_empty(), "it has no split `{split}`, only {}; {advice}", present.join(", "));
    ensure!(
        candidates[0] == TRAIN || matches!(wanted, Wanted::HeldOut),
        "none of its files names a split; leave out --split {split}"
    );
    Ok(paths)
}

/// The innermost name that has any split's word decides: `train/test.jsonl` is a test file.
fn is_of(path: &str, words: &[&str]) -> bool {
    let has_any = |name: &str, words: &[&str]| words.iter().any(|word| has_word(name, word));
    let deciding =
        path.rsplit('/').find(|name| has_any(name, words) || SPLITS.iter().any(|other| has_any(name, other)));
    deciding.is_some_and(|name| has_any(name, words))
}

fn has_word(name: &str, word: &str) -> bool {
    let name = name.to_lowercase();
    name.match_indices(&word.to_lowercase()).any(|(at, found)| {
        !name[..at].ends_with(char::is_alphabetic)
            && !name[at + found.len()..].starts_with(char::is_alphabetic)
    })
}
