//! A model's numbers, in flat buffers on some device.

use std::borrow::Cow;
use std::sync::Arc;

use anyhow::{Context, Result};

use crate::cluster::{Sharded, Shards};
use crate::cuda::View;
use crate::optimizer::{MASTER, norm};
use crate::storage::Storage;
use crate::{Device, Layout, Param, Precision};

pub struct Weights {
    /// At the device's precision, as are the frozen ones.
    pub(crate) trained: Storage,
    /// The trained ones in f32, where that precision is lower. An optimizer shares them out among the processes.
    pub(crate) master: Option<Sharded>,
    frozen: Arc<Storage>,
    adapts: bool,
}

impl Weights {
    pub fn zeros(layout: &Layout, device: Device) -> Result<Self> {
        let (precision, len) = (device.precision(), Shards::new(layout.trained_len()).len);
        let master =
            (precision != Precision::F32).then(|| Sharded::zeros(MASTER, device, Shards::whole(len)));
        Ok(Self {
            trained: Storage::zeros(device, len, precision)?,
            master: master.transpose()?,
            frozen: Arc::new(Storage::zeros(device, layout.frozen_len(), precision)?),
            adapts: true,
        })
    }

    /// A reference model that cannot drift: it copies the trained numbers as operations read them, and
    /// shares the frozen ones. Adapters are off in it.
    pub fn snapshot(&self) -> Result<Self> {
        Ok(Self {
            trained: self.trained.duplicate()?,
            master: None,
            frozen: self.frozen.clone(),
            adapts: false,
        })
    }

    pub(crate) fn adapts(&self) -> bool {
        self.adapts
    }

    pub fn device(&self) -> Device {
        self.trained.device()
    }

    /// Sets a parameter to what `write` leaves in a slice of its size.
    pub fn fill(&mut self, param: Param, write: impl FnOnce(&mut [f32]) -> Result<()>) -> Result<()> {
        let storage = match param.trained {
            true => &mut self.trained,
            false => {
                Arc::get_mut(&mut self.frozen).context("frozen weights that are shared cannot change")?
            }
        };
        if storage.device().gpu().is_none() {
            return write(storage.part_mut(param.range()));
        }
        let mut floats = vec![0.0; param.range().len()];
        write(&mut floats)?;
        storage.write(param.offset, &floats)?;
        self.master
            .iter_mut()
            .filter(|_| param.trained)
            .try_for_each(|master| master.write(param.offset, &floats))
    }

    /// Whether [`Self::read`] gives a parameter with all the digits that it was filled with.
    pub fn is_exact(&self, param: Param) -> bool {
        self.device().precision() == Precision::F32 || (param.trained && self.master.is_some())
    }

    pub fn read(&self, param: Param) -> Result<Cow<'_, [f32]>> {
        match self.master.as_ref().filter(|_| param.trained) {
            Some(master) => master.read(param.range()),
            None => self.holding(param).read(param.range()),
        }
    }

    /// Whether training has left every weight a number whose square is finite.
    pub fn is_finite(&self) -> Result<bool> {
        Ok(norm(&self.trained)?.is_finite())
    }

    fn holding(&self, param: Param) -> &Storage {
        if param.trained { &self.trained } else { &self.frozen }
    }

    pub(crate) fn floats(&self, param: Param) -> &[f32] {
        &self.holding(param).floats()[param.range()]
    }

    pub(crate) fn view(&self, param: Param) -> View<'_> {
        self.holding(param).view(param)
    }
}
