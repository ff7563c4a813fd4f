//! Counts the floating-point operations that the work needs, to set against the machine's rate.
//!
//! Only matrix products count, and anything recomputed to save memory counts once.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use crate::cpu::product::{Matrix, Mode, Threads, product};

static COUNT: AtomicU64 = AtomicU64::new(0);

pub(crate) fn count(multiply_adds: usize) {
    COUNT.fetch_add(2 * multiply_adds as u64, Ordering::Relaxed);
}

/// The operations counted in this process so far.
pub fn total() -> u64 {
    COUNT.load(Ordering::Relaxed)
}

/// Measures the best rate of a large matrix product on all threads, in operations a second.
pub fn matrix_rate() -> f64 {
    let (rows, depth, cols) = (1072, 768, 3072);
    let (left, right) = (vec![0.5; rows * depth], vec![0.25; depth * cols]);
    let mut out = vec![0.0; rows * cols];
    let mut time = || {
        let started = Instant::now();
        product(&mut out, Matrix::new(&left, depth), Matrix::new(&right, cols), Mode::Replace, Threads::All);
        started.elapsed().as_secs_f64()
    };
    let fastest = (0..50).map(|_| time()).fold(f64::INFINITY, f64::min);
    (2 * rows * depth * cols) as f64 / fastest
}
