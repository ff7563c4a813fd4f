//! A flat run of numbers on some device.

use std::borrow::Cow;
use std::ops::Range;

use anyhow::Result;
use rayon::prelude::*;

use crate::array::cuda::copy;
use crate::cluster::{self, Collective, Exchange};
use crate::cuda::{Buffer, View};
use crate::{Device, Param, Precision};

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
                buffer.clear(0..len)?;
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

    /// Borrows none of the other floats, which an exchange may be using.
    #[expect(unsafe_code)]
    pub fn part_mut(&mut self, range: Range<usize>) -> &mut [f32] {
        let Self::Host(floats) = self else { panic!("{WRONG_DEVICE}") };
        assert!(range.start <= range.end && range.end <= floats.len());
        // SAFETY: the range lies within the vector, which is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(floats.as_mut_ptr().add(range.start), range.len()) }
    }

    pub fn view(&self, param: Param) -> View<'_> {
        self.buffer().view(param.offset, param.rows, param.cols)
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

    pub fn write(&mut self, start: usize, floats: &[f32]) -> Result<()> {
        match self {
            Self::Host(own) => own[start..][..floats.len()].copy_from_slice(floats),
            Self::Gpu(buffer) => {
                let (gpu, len) = (buffer.gpu(), floats.len());
                copy(gpu, buffer.view(start, 1, len), gpu.upload(floats)?.view(0, 1, len))?;
            }
        }
        Ok(())
    }

    pub fn clear(&mut self, range: Range<usize>) -> Result<()> {
        match self {
            Self::Host(floats) => floats[range].fill(0.0),
            Self::Gpu(buffer) => buffer.clear(range)?,
        }
        Ok(())
    }

    /// # Safety
    /// `bucket` must not be used or freed before [`Self::await_exchanges`].
    #[expect(unsafe_code)]
    pub unsafe fn start_exchange(&mut self, collective: Collective, bucket: Range<usize>) -> Result<()> {
        let part_len = bucket.len() / cluster::place().size;
        let exchange = |(address, precision)| Exchange { collective, address, part_len, precision };
        match self {
            Self::Host(_) => {
                let address = self.part_mut(bucket).as_mut_ptr().expose_provenance() as u64;
                // SAFETY: it is the host's memory, and the caller vouches for the rest.
                unsafe { cluster::start_exchange(exchange((address, Precision::F32))) };
                Ok(())
            }
            Self::Gpu(buffer) => buffer.gpu().start_exchange(exchange(buffer.place_of(bucket))),
        }
    }

    /// Work that is given afterwards sees their results.
    pub fn await_exchanges(&self) -> Result<()> {
        match self {
            Self::Host(_) => cluster::await_exchanges(),
            Self::Gpu(buffer) => buffer.gpu().await_exchanges()?,
        }
        Ok(())
    }
}
