//! A flat run of numbers on some device.

use std::borrow::Cow;
use std::ops::Range;

use anyhow::Result;
use rayon::prelude::*;

use crate::cuda::Buffer;
use crate::{Device, Precision};

pub(crate) enum Storage {
    Host(Vec<f32>),
    Gpu(Buffer),
}

const WRONG_DEVICE: &str = "an operation's inputs are all on one device";

impl Storage {
    pub fn zeros(device: Device, len: usize, precision: Precision) -> Result<Self> {
        Ok(match device {
            // The first write to a page of memory is slow, so all threads share it.
            Device::Cpu => Self::Host(rayon::iter::repeat_n(0.0, len).collect()),
            Device::Gpu(gpu) => {
                let buffer = gpu.allocate(len, precision)?;
                buffer.clear()?;
                Self::Gpu(buffer)
            }
        })
    }

    pub fn device(&self) -> Device {
        match self {
            Self::Host(_) => Device::Cpu,
            Self::Gpu(buffer) => Device::Gpu(buffer.gpu()),
        }
    }

    pub fn floats(&self) -> &[f32] {
        let Self::Host(floats) = self else { panic!("{WRONG_DEVICE}") };
        floats
    }

    pub fn floats_mut(&mut self) -> &mut [f32] {
        let Self::Host(floats) = self else { panic!("{WRONG_DEVICE}") };
        floats
    }

    pub fn buffer(&self) -> &Buffer {
        let Self::Gpu(buffer) = self else { panic!("{WRONG_DEVICE}") };
        buffer
    }

    pub fn read(&self, range: Range<usize>) -> Result<Cow<'_, [f32]>> {
        Ok(match self {
            Self::Host(floats) => floats[range].into(),
            Self::Gpu(buffer) => buffer.read(range)?.into(),
        })
    }

    pub fn duplicate(&self) -> Result<Self> {
        Ok(match self {
            Self::Host(floats) => Self::Host(floats.par_iter().copied().collect()),
            Self::Gpu(buffer) => Self::Gpu(buffer.duplicate()?),
        })
    }

    pub fn clear(&mut self) -> Result<()> {
        match self {
            Self::Host(floats) => floats.fill(0.0),
            Self::Gpu(buffer) => buffer.clear()?,
        }
        Ok(())
    }
}
