//! Finding the files of a folder or glob, and making sure that they are one whole.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use glob::{MatchOptions, Pattern};

use crate::part::Part;
use crate::{Manifest, Shard, Survey};

/// How many missing shards a message lists.
const MOST_NAMED: usize = 20;

pub fn is_glob(name: &str) -> bool {
    name.contains(['*', '?', '['])
}

/// In alphabetical order, without hidden files.
pub fn matching(pattern: &str) -> Result<Vec<PathBuf>> {
    let options = MatchOptions { require_literal_leading_dot: true, ..MatchOptions::new() };
    let paths =
        glob::glob_with(pattern, options).with_context(|| format!("{pattern} is not a valid glob"))?;
    Ok(paths.collect::<Result<_, _>>()?)
}

/// The files that `path` stands for, in the order of their rows. Held-out files count only if named alone.
pub(crate) fn parts(path: &Path) -> Result<Vec<Part>> {
    let name = path.display().to_string();
    let pattern = if path.is_dir() {
        format!("{}/*.parquet", Pattern::escape(&name))
    } else if !path.exists() && is_glob(&name) {
        // A folder that exists is meant as it is written, whatever characters its name has.
        let folder = path.ancestors().find(|folder| folder.is_dir()).unwrap_or(Path::new(""));
        let escaped = PathBuf::from(Pattern::escape(&folder.to_string_lossy()));
        escaped.join(path.strip_prefix(folder)?).display().to_string()
    } else {
        return checked(vec![Part::open(path)?]);
    };
    let mut paths = matching(&pattern)?;
    paths.retain(|path| !path.to_string_lossy().ends_with(".eval.parquet"));
    let mut parts: Vec<_> = paths.iter().map(|path| Part::open(path)).collect::<Result<_>>()?;
    parts.retain(|part| !part.is_marked_held_out());
    ensure!(!parts.is_empty(), "{name} has no Parquet file of training rows");
    if let Some(doubtful) = parts.iter().find(|part| seems_held_out(part)) {
        ensure!(
            parts.iter().all(seems_held_out),
            "{} seems to be held out, and would be trained on; name only the others with a glob, or end its name with .eval.parquet",
            doubtful.path.display()
        );
    }
    checked(parts)
}

/// Of another program's file, only the name can tell.
fn seems_held_out(part: &Part) -> bool {
    let name = part.path.file_stem().unwrap_or_default().to_string_lossy().to_lowercase();
    let is_split =
        |word| ["test", "validation", "valid", "val", "dev", "eval", "held", "heldout"].contains(&word);
    part.manifest.is_none() && name.split(|c: char| !c.is_alphabetic()).any(is_split)
}

fn shard(part: &Part) -> Option<&Shard> {
    part.manifest.as_ref()?.shard.as_ref()
}

fn checked(mut parts: Vec<Part>) -> Result<Vec<Part>> {
    parts.sort_by_key(|part| shard(part).map_or(usize::MAX, |shard| shard.index));
    let belongs_with = |first: &Part, second: &Part| match (shard(first), shard(second)) {
        (Some(first), Some(second)) => first.set == second.set,
        _ => first.manifest.is_none() && second.manifest.is_none() && first.kinds == second.kinds,
    };
    // The odd one out is the one to name.
    let kin = |part: &&Part| parts.iter().filter(|other| belongs_with(part, other)).count();
    let usual = parts.iter().rev().max_by_key(kin).context("there is always a file")?;
    if let Some(stray) = parts.iter().find(|part| part.path != usual.path && !belongs_with(usual, part)) {
        bail!(
            "{} does not belong with {}: they are not shards of one command on one input; keep only those that are, or name them with a glob",
            stray.path.display(),
            usual.path.display()
        );
    }
    let Some(count) = shard(usual).map(|shard| shard.count) else { return Ok(parts) };
    let indices: Vec<_> = parts.iter().filter_map(shard).map(|shard| shard.index).collect();
    if let Some(at) = indices.array_windows().position(|[first, second]| first == second) {
        let [first, second] = [at, at + 1].map(|at| parts[at].path.display());
        bail!("{first} and {second} are both shard {}/{count}; move one away", indices[at]);
    }
    let missing = (0..count).filter(|index| indices.binary_search(index).is_err()).take(MOST_NAMED);
    let missing = Vec::from_iter(missing.map(|index| format!("{index}/{count}")));
    ensure!(
        missing.is_empty(),
        "only {} of the {count} shards that {} belongs to are named, and missing are {}; \
         prepare those, and name the folder that has them all",
        parts.len(),
        usual.path.display(),
        missing.join(", ")
    );
    Ok(parts)
}

/// What one run without `--shard` would have said of all the parts' rows.
pub(crate) fn joint_manifest(parts: &[Part]) -> Option<Manifest> {
    let mut joint = parts[0].manifest.clone()?;
    let (mut survey, mut first_row) = (joint.survey(), parts[0].rows());
    for (part, manifest) in parts[1..].iter().filter_map(|part| Some((part, part.manifest.as_ref()?))) {
        survey.include(first_row, manifest.survey());
        first_row += part.rows();
        joint.counts.add(&manifest.counts);
        joint.sources.iter_mut().zip(&manifest.sources).for_each(|(all, own)| all.counts.add(&own.counts));
        // A stand-in template is recorded only where a row needed it.
        if joint.chat_template.is_none() {
            (joint.chat_template, joint.special_ids) = (manifest.chat_template.clone(), manifest.special_ids);
        }
    }
    let Survey { longest_row, longest_row_index, largest_id } = survey;
    let id = joint.shard.take().map_or(joint.id.clone(), |shard| shard.set);
    Some(Manifest { id, longest_row, longest_row_index, largest_id, ..joint })
}
