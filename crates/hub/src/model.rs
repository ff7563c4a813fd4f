//! A model's files, from a folder or the hub.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use hf_hub::RepoTypeModel;

use crate::cache::Cache;
use crate::remote::{self, Unreachable};

const MAIN: &str = "main";
pub const ADAPTER_CONFIG: &str = "adapter_config.json";
/// What a saved adapter has in place of config.json, which would make `transformers` look for whole weights.
pub const MERGED_CONFIG: &str = "merged_config.json";

/// Where a model's files are.
#[derive(Clone, Debug)]
pub struct Repo {
    name: String,
    place: Place,
}

#[derive(Clone, Debug)]
enum Place {
    Folder(PathBuf),
    Hub(Cache),
}

impl Repo {
    /// A local folder if there is one of this name, else a hub id. Nothing is downloaded yet.
    pub fn model(name: &str) -> Result<Self> {
        let path = Path::new(name);
        if path.is_dir() {
            let folder = path.canonicalize().with_context(|| format!("cannot open the folder {name}"))?;
            ensure!(
                !folder.join(ADAPTER_CONFIG).exists() || folder.join(MERGED_CONFIG).exists(),
                "{name} is an adapter that another program saved; merge it into its model with PEFT's merge_and_unload"
            );
            return Ok(Self { name: folder.to_string_lossy().into_owned(), place: Place::Folder(folder) });
        }
        ensure!(!path.exists(), "the model {name} is a file; name the folder that holds it");
        ensure!(
            remote::is_id(name),
            "the model folder {name} does not exist, and that is not a hub id (OWNER/NAME)"
        );
        Ok(Self { name: name.to_owned(), place: Place::Hub(Cache::new("models", name)) })
    }

    /// The hub id, or the folder's absolute path.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Whether it is an adapter that a run saved.
    pub fn is_adapter(&self) -> bool {
        matches!(&self.place, Place::Folder(folder) if folder.join(MERGED_CONFIG).is_file())
    }

    /// The path of a file that must be there, downloaded if need be.
    pub fn file(&self, file: &str) -> Result<PathBuf> {
        let cache = match &self.place {
            Place::Hub(cache) => cache,
            Place::Folder(_) => {
                return self
                    .optional_file(file)?
                    .with_context(|| format!("the folder {} has no {file}", self.name));
            }
        };
        match self.cached_or_downloaded(cache, file)? {
            Some(path) => Ok(path),
            None if cache.commit(MAIN).is_some() => bail!("the model {} has no {file}", self.name),
            None => bail!("{} is not a folder, and the hub has no such model with a {file}", self.name),
        }
    }

    /// The path of a file that the model may lack. Without the hub, a cached model is taken to
    /// have only its cached files.
    pub fn optional_file(&self, file: &str) -> Result<Option<PathBuf>> {
        let cache = match &self.place {
            Place::Hub(cache) => cache,
            Place::Folder(folder) => {
                let names = [file].into_iter().chain((file == "config.json").then_some(MERGED_CONFIG));
                return Ok(names.map(|name| folder.join(name)).find(|path| path.is_file()));
            }
        };
        if cache.is_known_missing(MAIN, file) {
            return Ok(cache.file(MAIN, file));
        }
        match self.cached_or_downloaded(cache, file) {
            Ok(None) => {
                cache.remember_missing(MAIN, file);
                Ok(None)
            }
            Err(error) if error.is::<Unreachable>() && cache.commit(MAIN).is_some() => {
                if !remote::is_offline() {
                    eprintln!("warning: {error:#}; going on with the cached files");
                }
                Ok(None)
            }
            other => other,
        }
    }

    fn cached_or_downloaded(&self, cache: &Cache, file: &str) -> Result<Option<PathBuf>> {
        if let Some(path) = cache.file(MAIN, file) {
            return Ok(Some(path));
        }
        // Staying on the cached commit keeps a config and its weights from two different versions apart.
        let revision = cache.commit(MAIN).unwrap_or_else(|| MAIN.into());
        remote::download::<RepoTypeModel>(&self.name, &revision, file)
            .with_context(|| format!("cannot get {file} of the model {}", self.name))
    }
}
