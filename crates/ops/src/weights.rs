//! A model's numbers and their gradients, in flat buffers on some device.

use std::borrow::Cow;
use std::sync::Arc;

use anyhow::{Context, Result};

use crate::array::cuda::copy;
use crate::cuda::View;
use crate::optimizer::norm;
use crate::storage::Storage;
use crate::{Device, Layout, Param, Precision};

pub struct Weights {
    /// At the device's precision, as are the frozen ones.
    pub(crate) trained: Storage,
    /// The trained ones in f32, where that precision is lower.
    pub(crate) master: Option<Storage>,
    frozen: Arc<Storage>,
    adapts: bool,
}

fn view(storage: &Storage, param: Param) -> View<'_> {
    storage.buffer().view(param.offset, param.rows, param.cols)
}

/// Sets a parameter in `storage`, and on a GPU in its `twin` too, to what `write` leaves in a slice of its size.
pub(crate) fn fill(
    storage: &mut Storage,
    twin: Option<&Storage>,
    param: Param,
    write: impl FnOnce(&mut [f32]) -> Result<()>,
) -> Result<()> {
    let Device::Gpu(gpu) = storage.device() else {
        return write(&mut storage.floats_mut()[param.range()]);
    };
    let mut floats = vec![0.0; param.range().len()];
    write(&mut floats)?;
    let uploaded = gpu.upload(&floats)?;
    [&*storage]
        .into_iter()
        .chain(twin)
        .try_for_each(|storage| copy(gpu, view(storage, param), uploaded.view(0, param.rows, param.cols)))
}

impl Weights {
    pub fn zeros(layout: &Layout, device: Device) -> Result<Self> {
        let precision = device.precision();
        let master = (precision != Precision::F32)
            .then(|| Storage::zeros(device, layout.trained_len(), Precision::F32));
        Ok(Self {
            trained: Storage::zeros(device, layout.trained_len(), precision)?,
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
        fill(storage, self.master.as_ref().filter(|_| param.trained), param, write)
    }

    /// Whether [`Self::read`] gives a parameter with all the digits that it was filled with.
    pub fn is_exact(&self, param: Param) -> bool {
        self.device().precision() == Precision::F32 || (param.trained && self.master.is_some())
    }

    pub fn read(&self, param: Param) -> Result<Cow<'_, [f32]>> {
        self.master.as_ref().filter(|_| param.trained).unwrap_or(self.holding(param)).read(param.range())
    }

    /// Whether training has left every weight a number whose square is finite.
    pub fn is_finite(&self) -> Result<bool> {
        Ok(norm(self.master.as_ref().unwrap_or(&self.trained))?.is_finite())
    }

    fn holding(&self, param: Param) -> &Storage {
        if param.trained { &self.trained } else { &self.frozen }
    }

    pub(crate) fn floats(&self, param: Param) -> &[f32] {
        &self.holding(param).floats()[param.range()]
    }

    pub(crate) fn view(&self, param: Param) -> View<'_> {
        view(self.holding(param), param)
    }
}

/// The gradient of every trained weight, in f32. Backward passes add into it and the optimizer zeroes it.
/// A frozen parameter has `None`.
pub struct Gradients {
    pub(crate) flat: Storage,
}

impl Gradients {
    pub fn zeros(layout: &Layout, device: Device) -> Result<Self> {
        Ok(Self { flat: Storage::zeros(device, layout.trained_len(), Precision::F32)? })
    }

    pub fn read(&self, param: Param) -> Result<Option<Cow<'_, [f32]>>> {
        param.trained.then(|| self.flat.read(param.range())).transpose()
    }

    /// The Euclidean norm over all weights.
    pub fn norm(&self) -> Result<f64> {
        norm(&self.flat)
    }

    pub fn clear(&mut self) -> Result<()> {
        self.flat.clear()
    }

    pub(crate) fn floats_mut(&mut self, param: Param) -> Option<&mut [f32]> {
        param.trained.then(|| &mut self.flat.floats_mut()[param.range()])
    }

    pub(crate) fn view(&self, param: Param) -> Option<View<'_>> {
        param.trained.then(|| view(&self.flat, param))
    }
}
