//! Counts the floating-point operations that the work needs, to set against the machine's rate.
//!
//! Only matrix products count, and anything recomputed to save memory counts once.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use crate::cpu::Matrix;
use crate::cpu::product::{Mode, Threads, product};

static COUNT: AtomicU64 = AtomicU64::new(0);

pub(crate) fn count(multiply_adds: usize) {
    COUNT.fetch_add(2 * multiply_adds as u64, Ordering::Relaxed);
}

/// The operations counted in this process so far.
pub fn total() -> u64 {
    COUNT.load(Ordering::Relaxed)
}

/// Measures the operations a second that a large matrix product sustains on all threads, tiled by us or
/// by the library, whichever is faster. Takes two seconds.
pub fn matrix_rate() -> f64 {
    let (rows, depth, cols) = (1072, 768, 3072);
    let (left, right) = (vec![0.5; rows * depth], vec![0.25; depth * cols]);
    let mut out = vec![1.0; rows * cols];
    let rates = [Threads::Library, Threads::All].map(|threads| {
        let (started, mut count) = (Instant::now(), 0);
        while started.elapsed().as_secs() < 1 {
            product(&mut out, Matrix::new(&left, depth), Matrix::new(&right, cols), Mode::Replace, threads);
            count += 1;
        }
        (2 * rows * depth * cols * count) as f64 / started.elapsed().as_secs_f64()
    });
    rates[0].max(rates[1])
}
