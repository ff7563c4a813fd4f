//! Fills a model's weights from a checkpoint.

use std::collections::HashSet;

use anyhow::{Context, Result, bail, ensure};
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64;
use rlhf_hub::Repo;
use rlhf_ops::{Device, Entry, Weights};

use super::adapter::{BASE_HASH, Overlay};
use super::stored::Stored;
use crate::Model;
use crate::head::LANGUAGE_HEAD;
use crate::plan::Fresh;

/// Tensors in the layers of published checkpoints that no model reads: GPT-2's mask, and a leftover of T5's.
const UNUSED: [&str; 2] = [".attn.bias", ".EncDecAttention.relative_attention_bias.weight"];

/// A checkpoint, and any saved adapter that builds on it.
pub struct Source {
    stored: Stored,
    overlay: Option<Overlay>,
}

impl Source {
    fn open(repo: &Repo) -> Result<Self> {
        let (overlay, base) = repo.is_adapter().then(|| Overlay::open(repo)).transpose()?.unzip();
        Ok(Self { stored: Stored::open(base.as_ref().unwrap_or(repo))?, overlay })
    }
}

enum Origin<'a> {
    Stored(&'a Stored, String),
    Fresh(Fresh),
}

impl Model {
    /// Reads the weights. `seed` draws those of a new head.
    pub fn load(&self, repo: &Repo, device: Device, seed: u64) -> Result<Weights> {
        self.read(repo, device, seed).with_context(|| format!("cannot load {}", repo.name()))
    }

    /// Whether loading leaves no head to start afresh.
    pub fn has_every_weight(&self, repo: &Repo) -> Result<bool> {
        let source = Source::open(repo).with_context(|| format!("cannot load {}", repo.name()))?;
        Ok(self.layout().entries().iter().all(|entry| self.find(entry, &source).is_some()))
    }

    fn read(&self, repo: &Repo, device: Device, seed: u64) -> Result<Weights> {
        let source = Source::open(repo)?;
        let entries = self.layout().entries();
        // Every shape is checked before a config with wrong sizes can allocate.
        entries.iter().try_for_each(|entry| self.origin(entry, &source).map(drop))?;
        self.check_unread(&source.stored)?;
        self.check_layers(&source.stored)?;
        source.overlay.iter().try_for_each(|overlay| overlay.check_unread(entries))?;
        let mut weights = Weights::zeros(self.layout(), device)?;
        let (mut random, mut hash) = (Pcg64::seed_from_u64(seed), 0u128);
        for entry in entries {
            weights.fill(entry.param, |floats| {
                match self.origin(entry, &source)? {
                    Origin::Stored(..) => hash = hash.wrapping_add(self.read_stored(entry, &source, floats)?),
                    Origin::Fresh(Fresh::Zero) => floats.fill(0.0),
                    Origin::Fresh(Fresh::Uniform(bound)) => {
                        floats.fill_with(|| random.random_range(-bound..bound))
                    }
                }
                Ok(())
            })?;
        }
        if source.overlay.is_some() {
            let config: serde_json::Value =
                serde_json::from_slice(&std::fs::read(repo.file("config.json")?)?)?;
            ensure!(
                config[BASE_HASH] == hash.to_string(),
                "the model that it was trained on has changed since; use the merged one, RUN/model"
            );
        }
        self.base_hash.get_or_init(|| hash);
        if entries.iter().any(|entry| !weights.is_exact(entry.param)) {
            self.origin.get_or_init(|| source);
        }
        Ok(weights)
    }

    /// The names that a checkpoint has a parameter under, its own first.
    fn stored_names<'a>(&'a self, name: &'a String, stored: &Stored) -> Vec<&'a str> {
        let aliases = self.plan.aliases.iter().filter(|(own, _)| own == name).map(|(_, other)| other);
        let names = [name].into_iter().chain(aliases);
        let names = names.flat_map(|name| [Some(&**name), name.strip_prefix(&self.parts.prefix)]).flatten();
        let mut names: Vec<_> = names.filter(|name| stored.shape(name).is_some()).collect();
        names.dedup();
        names
    }

    fn find<'a>(&self, entry: &Entry, source: &'a Source) -> Option<(&'a Stored, String)> {
        let in_base =
            || Some((&source.stored, (*self.stored_names(&entry.name, &source.stored).first()?).into()));
        source.overlay.as_ref().and_then(|overlay| overlay.whole(&entry.name)).or_else(in_base)
    }

    fn origin<'a>(&self, entry: &Entry, source: &'a Source) -> Result<Origin<'a>> {
        let Entry { name, shape, param } = entry;
        if let Some((stored, key)) = self.find(entry, source) {
            let found = stored.shape(&key).unwrap_or_default();
            ensure!(found == shape, "{name} has the shape {found:?}, where {shape:?} is needed");
            return Ok(Origin::Stored(stored, key));
        }
        let fresh = self.plan.fresh.iter().find(|(fresh, _)| fresh == param);
        Ok(Origin::Fresh(fresh.with_context(|| format!("it has no weight named {name}"))?.1))
    }

    /// A parameter as the checkpoint has it. Gives a hash of it without its adapter, or 0 if it has none.
    pub(super) fn read_stored(&self, entry: &Entry, source: &Source, floats: &mut [f32]) -> Result<u128> {
        let Origin::Stored(stored, name) = self.origin(entry, source)? else {
            bail!("{} is new", entry.name)
        };
        stored.read(&name, floats)?;
        let is_adapted = self.plan.adapted(entry).is_some()
            || source.overlay.as_ref().is_some_and(|own| own.adapts(entry));
        let hash = if is_adapted { xxhash_rust::xxh3::xxh3_128(bytemuck::cast_slice(floats)) } else { 0 };
        source.overlay.iter().try_for_each(|overlay| overlay.merge(entry, floats))?;
        Ok(hash)
    }

    /// Fails if a tensor that is not read would have changed the model.
    fn check_unread(&self, stored: &Stored) -> Result<()> {
        for name in self.plan.zeros.iter().filter(|name| stored.shape(name).is_some()) {
            let is_zero = stored.whole(name)?.iter().all(|&x| x == 0.0);
            ensure!(is_zero, "a {name} that is not zero is not implemented");
        }
        for entry in self.layout().entries() {
            let names = self.stored_names(&entry.name, stored);
            let [read, twins @ ..] = &*names else { continue };
            for twin in twins {
                let bits = |name| anyhow::Ok(stored.whole(name)?.into_iter().map(f32::to_bits));
                let advice =
                    if twin.starts_with(LANGUAGE_HEAD) { "; set tie_word_embeddings to false" } else { "" };
                ensure!(
                    stored.shape(twin) == stored.shape(read) && bits(twin)?.eq(bits(read)?),
                    "the model ties {twin} to {read}, but they differ{advice}"
                );
            }
        }
        Ok(())
    }

    /// Fails if a stack that is read has a layer, or a weight in one, that the config leaves out.
    fn check_layers(&self, stored: &Stored) -> Result<()> {
        let entries = self.layout().entries().iter();
        let read: HashSet<_> = entries.flat_map(|entry| self.stored_names(&entry.name, stored)).collect();
        let stacks: HashSet<_> = read.iter().filter_map(|name| stack_of(name)).collect();
        let left_out = stored.names().filter(|name| {
            let is_weight = name.ends_with(".weight") || name.ends_with(".bias");
            let is_in_stack = stack_of(name).is_some_and(|stack| stacks.contains(stack));
            is_weight && is_in_stack && !read.contains(name) && !UNUSED.iter().any(|end| name.ends_with(end))
        });
        left_out
            .min()
            .map_or(Ok(()), |name| bail!("it has a weight {name}, for which its config.json has no place"))
    }
}

/// A name up to its layer's number.
fn stack_of(name: &str) -> Option<&str> {
    let dot = name.as_bytes().array_windows().position(|&[a, b]| a == b'.' && b.is_ascii_digit())?;
    Some(&name[..dot])
}
