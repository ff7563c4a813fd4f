//! Counts the floating-point operations that the work needs, to set against the machine's rate.
//!
//! Only matrix products count, and anything recomputed to save memory counts once.

use std::convert::Infallible;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use anyhow::Result;

use crate::cpu::Matrix;
use crate::cpu::product::{Mode, Threads, product};
use crate::cuda::{self, Gpu};
use crate::{Array, Device};

static COUNT: AtomicU64 = AtomicU64::new(0);

pub(crate) fn count(multiply_adds: usize) {
    COUNT.fetch_add(2 * multiply_adds as u64, Ordering::Relaxed);
}

/// The operations counted in this process so far.
pub fn total() -> u64 {
    COUNT.load(Ordering::Relaxed)
}

/// Measures the operations a second that a large matrix product sustains. Takes a second or two.
pub fn matrix_rate(device: Device) -> Result<f64> {
    device.gpu().map_or_else(|| Ok(cpu_rate()), gpu_rate)
}

/// `multiply` does `multiply_adds` and waits for them.
fn sustained<E>(multiply_adds: usize, mut multiply: impl FnMut() -> Result<(), E>) -> Result<f64, E> {
    let (started, mut count) = (Instant::now(), 0);
    while started.elapsed().as_secs() < 1 {
        multiply()?;
        count += 1;
    }
    Ok((2 * multiply_adds * count) as f64 / started.elapsed().as_secs_f64())
}

/// On all threads, tiled by us or by the library, whichever is faster.
fn cpu_rate() -> f64 {
    let (rows, depth, cols) = (1072, 768, 3072);
    let (left, right) = (vec![0.5; rows * depth], vec![0.25; depth * cols]);
    let mut out = vec![1.0; rows * cols];
    let [Ok(library), Ok(tiled)] = [Threads::Library, Threads::All].map(|threads| {
        sustained::<Infallible>(rows * depth * cols, || {
            product(&mut out, Matrix::new(&left, depth), Matrix::new(&right, cols), Mode::Replace, threads);
            Ok(())
        })
    });
    library.max(tiled)
}

/// On noise, because a GPU multiplies plainer numbers faster.
fn gpu_rate(gpu: &'static Gpu) -> Result<f64> {
    // A side of 8,192 on any card with a few gigabytes.
    let side = (gpu.capacity / 64).isqrt().min(8192);
    let noise = crate::array::cuda::from_floats(gpu, crate::check::noise(0, side * side), side)?;
    let out = Array::blank(gpu, side, side, gpu.precision)?;
    let multiply = |times| {
        (0..times).try_for_each(|_| {
            cuda::product(gpu, out.view(), (noise.view(), noise.view().transposed()), None, None)
        })?;
        out.slice(0..1).to_vec().map(drop)
    };
    multiply(1)?;
    sustained(20 * side.pow(3), || multiply(20))
}
