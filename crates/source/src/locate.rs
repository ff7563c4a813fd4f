//! Finds the files that an `--input` names.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use glob::Pattern;
use rlhf_format::{PreparedFile, is_glob, matching};
use rlhf_hub::Dataset;

use crate::Input;
use crate::input::Content;
use crate::splits::{self, Wanted};

const HUB: &str = "hf://datasets/";

/// The `--input` that names a dataset on the hub.
pub fn hub_input(id: &str) -> String {
    format!("{HUB}{id}")
}

/// Whether `name` is a folder or a dataset, from whose files [`locate`] chooses.
pub fn is_collection(name: &str) -> bool {
    Path::new(name).is_dir() || name.starts_with(HUB) && !splits::is_data(name)
}

/// `name` is a file, a folder, a glob, `-`, or `hf://datasets/OWNER/NAME[@REVISION][/PATH]`. Of a folder or a
/// dataset, only `task` is read, and only `split` if its files name their splits.
pub fn locate(name: &str, task: Option<&str>, split: Wanted) -> Result<Input> {
    let path = Path::new(name);
    let content = if name == "-" {
        return Ok(Input { name: "standard input".into(), content: Content::StandardInput });
    } else if let Some(address) = name.strip_prefix(HUB) {
        on_hub(address, task, split)?
    } else if path.is_dir() {
        Content::Files(
            in_folder(name, task, split).with_context(|| format!("cannot read the folder {name}"))?,
        )
    } else if path.exists() {
        Content::Files(vec![path.into()])
    } else if is_glob(name) {
        let mut paths = matching(name)?;
        paths.retain(|path| is_input(path));
        ensure!(!paths.is_empty(), "no file matches {name}");
        Content::Files(paths)
    } else {
        bail!("the input {name} does not exist; a dataset on the hub is written {HUB}OWNER/NAME")
    };
    Ok(Input { name: name.into(), content })
}

/// Whether it is a file that `rlhf-data` did not write, which takes opening it.
fn is_input(path: &Path) -> bool {
    path.is_file() && !PreparedFile::open_one(path).is_ok_and(|file| file.is_untouched())
}

fn in_folder(folder: &str, task: Option<&str>, split: Wanted) -> Result<Vec<PathBuf>> {
    let root = Path::new(folder).canonicalize()?;
    let paths = matching(&format!("{}/**/*", Pattern::escape(&root.to_string_lossy())))?;
    let names = paths.iter().filter_map(|path| path.strip_prefix(&root).ok()?.to_str());
    let mut names: Vec<_> = names.filter(|name| splits::is_data(name)).map(String::from).collect();
    if let Some(task) = task.filter(|task| !root.ends_with(task)) {
        names = splits::of_task(names, task)?;
    }
    names.retain(|name| is_input(&root.join(name)));
    Ok(splits::choose(names, split)?.into_iter().map(|name| Path::new(folder).join(name)).collect())
}

fn on_hub(address: &str, task: Option<&str>, split: Wanted) -> Result<Content> {
    let parts: Vec<&str> = address.trim_end_matches('/').splitn(3, '/').collect();
    let id = parts[..parts.len().min(2)].join("/");
    let (id, revision) =
        id.split_once('@').map_or((id.as_str(), None), |(id, revision)| (id, Some(revision)));
    let dataset = Dataset::open(id, revision.map(|revision| revision.replace("%2F", "/")).as_deref())?;
    let mut files = dataset.files().to_vec();
    if let Some(path) = parts.get(2) {
        files.retain(|file| Path::new(file).starts_with(path));
        ensure!(!files.is_empty(), "the dataset {id} has nothing under {path}");
    } else if dataset.is_converted() && task.is_none() {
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
        files.retain(|file| splits::is_data(file));
        let of_task = if let Some(task) = task { splits::of_task(files, task) } else { Ok(files) };
        let chosen = of_task.and_then(|files| splits::choose(files, split));
        files = chosen.with_context(|| format!("cannot read the dataset {id}"))?;
    }
    Ok(Content::Hub(dataset, files))
}
