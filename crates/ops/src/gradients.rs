//! The gradient of every trained weight, and adding it up over all processes.

use std::borrow::Cow;

use anyhow::Result;

use crate::cluster::{Collective, Shards};
use crate::cuda::View;
use crate::optimizer::norm;
use crate::storage::Storage;
use crate::{Device, Layout, Param, Precision};

/// In f32. Backward passes add into it and the optimizer zeroes it. A frozen parameter has `None`.
pub struct Gradients {
    pub(crate) flat: Storage,
    shards: Shards,
    /// In a step's last backward pass, where the numbers end that have not yet been sent.
    unsent: Option<usize>,
}

impl Gradients {
    pub fn zeros(layout: &Layout, device: Device) -> Result<Self> {
        let shards = Shards::new(layout.trained_len());
        Ok(Self { flat: Storage::zeros(device, shards.len, Precision::F32)?, shards, unsent: None })
    }

    pub fn read(&self, param: Param) -> Result<Option<Cow<'_, [f32]>>> {
        param.trained.then(|| self.flat.read(param.range())).transpose()
    }

    /// The Euclidean norm of all that this process holds.
    pub fn norm(&self) -> Result<f64> {
        norm(&self.flat)
    }

    pub fn clear(&mut self) -> Result<()> {
        self.flat.clear(0..self.shards.len)
    }

    /// Lets the next backward pass send each gradient to its owner while it works on the layers below.
    /// [`Self::add_up`] must follow that pass.
    pub fn expect_last_pass(&mut self) {
        self.unsent = (self.shards.owners > 1).then(|| self.unsent.unwrap_or(self.shards.len));
    }

    /// Leaves each process with the sum of everyone's gradients where it owns the weights, and zeros elsewhere.
    pub fn add_up(&mut self) -> Result<()> {
        self.expect_last_pass();
        self.send_from(0)?;
        if self.unsent.take().is_some() {
            self.flat.await_exchanges()?;
            let mut others =
                self.shards.parts(0..self.shards.len).filter(|part| part.owner != self.shards.rank);
            others.try_for_each(|part| self.flat.clear(part.flat))?;
        }
        Ok(())
    }

    /// Nothing more will be added from `start` on. Every process sends the buckets in one order, last first.
    #[expect(unsafe_code)]
    pub(crate) fn send_from(&mut self, start: usize) -> Result<()> {
        let Some(unsent) = &mut self.unsent else { return Ok(()) };
        for bucket in self.shards.buckets(0..*unsent).rev().take_while(|bucket| bucket.start >= start) {
            *unsent = bucket.start;
            // SAFETY: `is_open` keeps backward passes out of it, and `add_up` and dropping wait for it.
            unsafe { self.flat.start_exchange(Collective::ReduceScatter, bucket) }?;
        }
        Ok(())
    }

    fn is_open(&self, param: Param) -> bool {
        let is_sent = param.trained && self.unsent.is_some_and(|unsent| param.range().end > unsent);
        assert!(!is_sent, "a gradient was sent before it was whole");
        param.trained
    }

    pub(crate) fn floats_mut(&mut self, param: Param) -> Option<&mut [f32]> {
        self.is_open(param).then(|| self.flat.part_mut(param.range()))
    }

    pub(crate) fn view(&self, param: Param) -> Option<View<'_>> {
        self.is_open(param).then(|| self.flat.view(param))
    }
}

impl Drop for Gradients {
    fn drop(&mut self) {
        if self.unsent.is_some() {
            let _ = self.flat.await_exchanges();
        }
    }
}
