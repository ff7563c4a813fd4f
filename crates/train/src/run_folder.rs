//! Everything that a run leaves on disk.

use std::fs::{self, File, OpenOptions};
use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use rlhf_ops::Weights;
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::job::Job;
use crate::method::Figures;
use crate::settings::Settings;

const DEFAULT_PARENT: &str = "runs";

pub struct RunFolder {
    path: PathBuf,
    started: Instant,
}

impl RunFolder {
    /// Fails if `--out` holds anything.
    pub fn check(settings: &Settings) -> Result<()> {
        let Some(out) = settings.run.out.as_deref().filter(|out| out.exists()) else { return Ok(()) };
        let is_empty = fs::read_dir(out).is_ok_and(|mut entries| entries.next().is_none());
        ensure!(
            is_empty,
            "{} already exists, and a run overwrites nothing; choose another --out",
            out.display()
        );
        Ok(())
    }

    /// Makes the folder with its config.toml. `elapsed_s` counts from `started`.
    pub fn create(settings: &Settings, started: Instant) -> Result<Self> {
        let parent = settings.run.out.as_deref().unwrap_or(Path::new(DEFAULT_PARENT));
        fs::create_dir_all(parent).with_context(|| format!("cannot make the folder {}", parent.display()))?;
        let path = match &settings.run.out {
            Some(out) => out.clone(),
            None => numbered(parent, &settings.method().to_string())?,
        };
        let (config, text) = (path.join("config.toml"), settings.to_toml()?);
        // Of two runs started together in one folder, only one can create this.
        let written = File::create_new(&config).and_then(|mut file| file.write_all(text.as_bytes()));
        written.with_context(|| cannot_write(&config))?;
        let folder = Self { path, started };
        for name in ["metrics.jsonl", "samples.jsonl"] {
            folder.append::<()>(name, [])?;
        }
        Ok(folder)
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn log(&self, event: &str, step: usize, figures: &Figures) -> Result<()> {
        let elapsed = (self.started.elapsed().as_secs_f64() * 1e4).round() / 1e4;
        let mut line = json!({ "event": event, "step": step, "elapsed_s": elapsed });
        for &(name, value) in figures {
            let is_count = value.fract() == 0.0 && ["round", "rows", "tokens", "flops"].contains(&name);
            line[name] = if is_count { (value as u64).into() } else { value.into() };
        }
        self.append("metrics.jsonl", [line])
    }

    /// Adds JSON Lines to a file in one write.
    pub fn append<T: Serialize>(&self, name: &str, lines: impl IntoIterator<Item = T>) -> Result<()> {
        let mut bytes = Vec::new();
        for line in lines {
            serde_json::to_writer(&mut bytes, &line)?;
            bytes.push(b'\n');
        }
        let path = self.path.join(name);
        let file = OpenOptions::new().create(true).append(true).open(&path);
        file.and_then(|mut file| file.write_all(&bytes)).with_context(|| cannot_write(&path))
    }

    /// Writes model/, which is whole at every moment that it exists.
    pub fn save_model(
        &self,
        job: &Job,
        weights: &Weights,
        extra_config: &Map<String, Value>,
    ) -> Result<PathBuf> {
        ensure!(weights.is_finite(), "the weights have overflowed, so they are not saved; lower --lr");
        let model = self.path.join("model");
        let save = || {
            let draft = tempfile::Builder::new().prefix(".model-").tempdir_in(&self.path)?;
            let files = draft.path().join("model");
            fs::create_dir(&files)?;
            job.model.save(weights, extra_config, &files)?;
            job.tokenizer.save(&files)?;
            if job.model.vocabulary(1.0).is_ok() {
                let generation =
                    json!({ "bos_token_id": job.tokenizer.special().bos, "eos_token_id": job.end_of_turn });
                fs::write(files.join("generation_config.json"), format!("{generation:#}\n"))?;
            }
            let is_first = !model.exists();
            for entry in fs::read_dir(&files)?.collect::<Result<Vec<_>, _>>()? {
                OpenOptions::new().write(true).open(entry.path())?.sync_all()?;
                // Only the weights differ from one save to the next, so files can be replaced one by one.
                if !is_first {
                    fs::rename(entry.path(), model.join(entry.file_name()))?;
                }
            }
            if is_first {
                fs::rename(&files, &model)?;
            }
            anyhow::Ok(())
        };
        save().with_context(|| cannot_write(&model))?;
        Ok(model)
    }
}

/// Makes the first of `NAME-001`, `NAME-002` and so on that is free.
fn numbered(parent: &Path, name: &str) -> Result<PathBuf> {
    let mut number = 0;
    loop {
        number += 1;
        let path = parent.join(format!("{name}-{number:03}"));
        match fs::create_dir(&path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
            made => return made.with_context(|| cannot_write(&path)).map(|()| path),
        }
    }
}

fn cannot_write(path: &Path) -> String {
    format!("cannot write {}", path.display())
}
