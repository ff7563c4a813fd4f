//! All that a run needs to go on exactly: a saved model or adapter, with two more files beside it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fs, thread};

use anyhow::{Context, Result, bail, ensure};
use rlhf_format::note;
use rlhf_models::{Stored, Unwritten, WEIGHTS_FILE, write_tensors};
use rlhf_ops::optimizer::{Moment, Optimizer};
use rlhf_ops::{Array, Entry, Weights};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use xxhash_rust::xxh3::xxh3_128;

pub use super::model::Snapshot;
use super::origin::Origin;
use super::{Lengths, RunFolder, cannot_write, digest, hex, sync};
use crate::job::Job;

/// The version that this build writes, and the newest that it reads.
const FORMAT_VERSION: u32 = 1;
pub(super) const FOLDER: &str = "checkpoints";
const STATE: &str = "state.json";
/// The optimizer's moments, the weights that are not in model.safetensors, and the method's own arrays.
const TENSORS: &str = "training.safetensors";
pub(super) const OWN_FILES: [&str; 2] = [STATE, TENSORS];
const MOMENTS: [(Moment, &str); 2] = [(Moment::Mean, "mean"), (Moment::Square, "square")];

/// How far the loop has come.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Position {
    /// The steps done.
    pub step: usize,
    pub is_evaluated: bool,
    /// How many of the last steps were skipped.
    pub skipped: usize,
    /// The step with the best held-out figure, and that figure, negated if lower is better.
    pub best: Option<(usize, f64)>,
}

#[derive(Serialize, Deserialize)]
pub struct State {
    pub position: Position,
    pub settings: toml::Table,
    pub origin: Origin,
    pub updates: u64,
    /// A piece's tokens and generation's bytes, which running out of memory may have lowered.
    pub budget: (usize, usize),
    pub logs: Lengths,
    pub elapsed_seconds: f64,
    pub method: Box<RawValue>,
}

#[derive(Serialize, Deserialize)]
struct Envelope {
    format_version: u32,
    /// Of `state` as it is written here, and of each other file.
    checksums: BTreeMap<String, String>,
    state: Box<RawValue>,
}

/// One that has been found whole.
pub struct Checkpoint {
    pub path: PathBuf,
    pub state: State,
}

impl RunFolder {
    /// Writes a checkpoint, and then removes those that are neither the best nor among the last `keep`.
    pub fn save_checkpoint(
        &self,
        snapshot: &Snapshot,
        optimizer: &Optimizer,
        arrays: &[(String, Array)],
        state: &State,
    ) -> Result<PathBuf> {
        let (folder, path) = (self.path.join(FOLDER), self.checkpoint_path(snapshot.step));
        // Their space may be needed.
        self.finish_removing();
        let save = || {
            let draft = self.draft()?;
            write(draft.path(), snapshot, tensors(snapshot, optimizer, arrays), state)?;
            // The same step may have been saved before its evaluation, or the earlier one may be damaged.
            if path.exists() {
                self.discard(&path)?;
            }
            fs::rename(draft.path(), &path)?;
            sync(&folder)
        };
        save().with_context(|| cannot_write(&path))?;
        self.prune(&state.position, snapshot.job.settings.run.keep_checkpoints)
            .with_context(|| cannot_write(&folder))?;
        Ok(path)
    }

    /// The newest that is whole. `None` if the run never saved one.
    pub fn newest_checkpoint(&self) -> Result<Option<Checkpoint>> {
        let steps = self.checkpoint_steps();
        for path in steps.iter().rev().map(|&step| self.checkpoint_path(step)) {
            match read(&path) {
                Ok(Some(state)) => return Ok(Some(Checkpoint { path, state })),
                Ok(None) => bail!(
                    "{} is of a newer format than {FORMAT_VERSION}, which this program reads; upgrade it",
                    path.display()
                ),
                Err(error) => note(&format!(
                    "warning: the checkpoint {} is damaged, so an earlier one is tried: {error:#}",
                    path.display()
                )),
            }
        }
        ensure!(
            steps.is_empty(),
            "no checkpoint in {} is whole; start a new run",
            self.path.join(FOLDER).display()
        );
        Ok(None)
    }

    pub fn has_checkpoint(&self) -> bool {
        !self.checkpoint_steps().is_empty()
    }

    fn checkpoint_path(&self, step: usize) -> PathBuf {
        self.path.join(FOLDER).join(format!("step-{step:06}"))
    }

    /// Ascending.
    fn checkpoint_steps(&self) -> Vec<usize> {
        let entries = fs::read_dir(self.path.join(FOLDER)).into_iter().flatten().flatten();
        let mut steps: Vec<_> = entries
            .filter_map(|entry| entry.file_name().to_str()?.strip_prefix("step-")?.parse().ok())
            .collect();
        steps.sort_unstable();
        steps
    }

    /// Also points `best` at the best. Any that is newer than `position` is damaged, and goes too.
    pub fn prune(&self, position: &Position, keep: usize) -> Result<()> {
        let (steps, best) = (self.checkpoint_steps(), position.best.map(|(step, _)| step));
        if let Some(best) = best.filter(|best| steps.contains(best)) {
            let (draft, target) = (self.draft()?, self.checkpoint_path(best));
            let link = draft.path().join("best");
            // Not every file system has symbolic links.
            if std::os::unix::fs::symlink(target.file_name().unwrap_or_default(), &link).is_ok() {
                let path = self.path.join(FOLDER).join("best");
                // Copying a run may have made the link a folder.
                if path.symlink_metadata().is_ok_and(|old| old.is_dir()) {
                    self.discard(&path)?;
                }
                fs::rename(link, path)?;
            }
        }
        let recent: Vec<_> = steps.iter().filter(|&&step| step <= position.step).rev().take(keep).collect();
        let mut others = steps.iter().filter(|step| !recent.contains(step) && best != Some(**step));
        others.try_for_each(|&step| self.discard(&self.checkpoint_path(step)))
    }

    /// Takes its name away in one step, so that no half-removed checkpoint is ever seen.
    fn discard(&self, path: &Path) -> Result<()> {
        let draft = self.draft()?;
        fs::rename(path, draft.path().join("old"))?;
        self.removals.borrow_mut().push(thread::spawn(|| drop(draft)));
        Ok(())
    }
}

impl Checkpoint {
    /// One that another process has found whole.
    pub fn open_checked(path: PathBuf) -> Result<Self> {
        let state = Envelope::read(&path).and_then(|read| read.context("it is of a newer format")?.state());
        Ok(Self { state: state.with_context(|| format!("cannot read {}", path.display()))?, path })
    }

    /// Fills in the trained weights and the optimizer, and gives the tensors that the method saved.
    pub fn restore(&self, job: &Job, weights: &mut Weights, optimizer: &mut Optimizer) -> Result<Stored> {
        let rest = Stored::open_file(&self.path.join(TENSORS))?;
        let model = (!job.model.has_adapters())
            .then(|| Stored::open_file(&self.path.join(WEIGHTS_FILE)))
            .transpose()?;
        for entry @ Entry { name, shape, param } in trained(job) {
            let read = |stored: &Stored, name: &str, floats: &mut [f32]| {
                ensure!(stored.shape(name) == Some(shape), "it has no {name} of the shape {shape:?}");
                stored.read(name, floats)
            };
            weights.fill(*param, |floats| {
                read(model.as_ref().filter(|_| is_in_model(job, entry)).unwrap_or(&rest), name, floats)
            })?;
            let mut floats = vec![0.0; shape.iter().product()];
            for (moment, kind) in MOMENTS {
                read(&rest, &format!("{kind}:{name}"), &mut floats)?;
                optimizer.write(moment, *param, &floats)?;
            }
        }
        optimizer.updates = self.state.updates;
        Ok(rest)
    }
}

fn trained(job: &Job) -> impl Iterator<Item = &Entry> {
    job.model.layout().entries().iter().filter(|entry| entry.param.trained)
}

fn is_in_model(job: &Job, entry: &Entry) -> bool {
    !job.model.has_adapters() && job.model.saves(entry)
}

fn tensors<'a>(
    snapshot: &'a Snapshot,
    optimizer: &'a Optimizer,
    arrays: &'a [(String, Array)],
) -> Vec<Unwritten<'a>> {
    let mut tensors = Vec::new();
    for entry @ Entry { name, shape, param } in trained(snapshot.job) {
        tensors.extend(
            (!is_in_model(snapshot.job, entry))
                .then(|| Unwritten::new(name, shape, || snapshot.weights.read(*param))),
        );
        tensors.extend(MOMENTS.map(|(moment, kind)| {
            Unwritten::new(&format!("{kind}:{name}"), shape, move || optimizer.read(moment, *param))
        }));
    }
    tensors.extend(arrays.iter().map(|(name, array)| {
        Unwritten::new(name, &[array.rows(), array.cols()], || Ok(array.to_vec()?.into()))
    }));
    tensors
}

/// Into an empty folder.
fn write(folder: &Path, snapshot: &Snapshot, tensors: Vec<Unwritten>, state: &State) -> Result<()> {
    let written = [snapshot.write(folder, false)?, write_tensors(&folder.join(TENSORS), tensors)?];
    let state = serde_json::value::to_raw_value(state)?;
    let mut checksums = BTreeMap::from([(STATE.into(), checksum(&state))]);
    for file in fs::read_dir(folder)? {
        let file = file?;
        let checksum = match written.iter().find(|written| written.path == file.path()) {
            Some(written) => hex(written.hash),
            None => sync(&file.path()).and_then(|()| digest(&file.path()))?,
        };
        checksums.insert(file.file_name().display().to_string(), checksum);
    }
    let envelope = Envelope { format_version: FORMAT_VERSION, checksums, state };
    fs::write(folder.join(STATE), serde_json::to_vec(&envelope)?)?;
    sync(&folder.join(STATE)).and_then(|()| sync(folder))
}

fn checksum(state: &RawValue) -> String {
    hex(xxh3_128(state.get().as_bytes()))
}

impl Envelope {
    /// `None` if it is of a newer format.
    fn read(folder: &Path) -> Result<Option<Self>> {
        #[derive(Deserialize)]
        struct Versioned {
            format_version: u32,
        }
        let text = fs::read_to_string(folder.join(STATE))?;
        let is_known = serde_json::from_str::<Versioned>(&text)?.format_version <= FORMAT_VERSION;
        Ok(is_known.then(|| serde_json::from_str(&text)).transpose()?)
    }

    fn state(&self) -> Result<State> {
        serde_json::from_str(self.state.get()).context(STATE)
    }
}

/// Fails unless every file is as it was written. `None` if it is of a newer format.
fn read(folder: &Path) -> Result<Option<State>> {
    let Some(envelope) = Envelope::read(folder).context(STATE)? else { return Ok(None) };
    let present: Vec<_> = fs::read_dir(folder)?.flatten().map(|entry| entry.file_name()).collect();
    for (name, written) in &envelope.checksums {
        let found = match name.as_str() {
            STATE => Some(checksum(&envelope.state)),
            // Only what is in the folder is opened, whatever else the list names.
            _ if !present.contains(&name.into()) => None,
            _ => Some(digest(&folder.join(name)).with_context(|| name.clone())?),
        };
        ensure!(found.as_ref() == Some(written), "{name} is not as it was written");
    }
    envelope.state().map(Some)
}
