//! How much is worked on at once, and doing with less when a GPU runs out of memory.

use std::cell::Cell;

use anyhow::Result;
use rlhf_format::note;
use rlhf_ops::cuda::OutOfMemory;

use crate::cluster::{self, Message};
use crate::device::Hardware;
use crate::settings::OptimizerSettings;

pub struct Budget {
    tokens: Cell<usize>,
    cache_bytes: Cell<usize>,
}

impl Budget {
    /// As the settings say, or else as large as is of use.
    pub fn new(hardware: &Hardware, settings: &OptimizerSettings) -> Self {
        let (tokens, cache_bytes) =
            hardware.gpu_bytes.map_or((1280, 1 << 30), |bytes| (16384, bytes.next_power_of_two() / 8));
        let cache_mb = settings.generation_mb.unwrap_or((cache_bytes >> 20).max(1));
        Self {
            tokens: Cell::new(settings.piece_tokens.unwrap_or(tokens)),
            cache_bytes: Cell::new(cache_mb << 20),
        }
    }

    pub fn get(&self) -> (usize, usize) {
        (self.tokens(), self.cache_bytes())
    }

    pub fn set(&self, (tokens, cache_bytes): (usize, usize)) {
        self.tokens.set(tokens);
        self.cache_bytes.set(cache_bytes);
    }

    /// In one piece of a batch.
    pub fn tokens(&self) -> usize {
        self.tokens.get()
    }

    /// For one wave of generation.
    pub fn cache_bytes(&self) -> usize {
        self.cache_bytes.get()
    }

    /// Does `work` again with half the budget for as long as it runs out of memory. It is told whether an
    /// earlier try was broken off.
    pub fn fit<T>(&self, mut work: impl FnMut(bool) -> Result<T>) -> Result<T> {
        let before = self.tokens();
        let result = loop {
            match work(self.tokens() < before) {
                Err(error) if error.is::<OutOfMemory>() && self.tokens() > 1 => {
                    self.tokens.update(|tokens| tokens / 2);
                    self.cache_bytes.update(|bytes| bytes / 2);
                }
                result => break result?,
            }
        };
        if self.tokens() < before {
            note(&format!(
                "the GPU ran out of memory, so batches now go in pieces of {} tokens",
                self.tokens()
            ));
        }
        Ok(result)
    }

    /// Likewise for work that all processes must do again if one must. Gives each one's result.
    pub fn fit_together<T: Message>(&self, mut work: impl FnMut(bool) -> Result<T>) -> Result<Vec<T>> {
        self.fit(|is_again| {
            let own = match work(is_again) {
                Ok(result) => Ok(result),
                Err(error) => {
                    Err(error.downcast::<OutOfMemory>().map(|lack| (lack.wanted_bytes, lack.capacity))?)
                }
            };
            let (results, budgets): (Vec<_>, Vec<_>) =
                cluster::gather((own, self.get()))?.into_iter().unzip();
            results.into_iter().collect::<Result<_, _>>().map_err(|(wanted_bytes, capacity)| {
                // With one budget, they also give up together.
                self.set(budgets.into_iter().min().unwrap_or_default());
                OutOfMemory { wanted_bytes, capacity }.into()
            })
        })
    }
}
