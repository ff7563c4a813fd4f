//! Holds each operation, forward and backward, to its reference in double precision, on any device. The
//! tests run these checks, and so does `rlhf-train doctor`.

mod attention;
mod bf16;
mod case;
mod layers;
mod optimizer;
mod vocabulary;

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64;

pub use self::case::{Case, doubles, noise};
use crate::{Device, Precision};

pub struct Check {
    pub name: &'static str,
    run: fn(&mut Trial) -> Result<()>,
}

pub const CHECKS: &[Check] = &[
    Check { name: "embedding", run: layers::embedding },
    Check { name: "rearranging", run: layers::rearranging },
    Check { name: "linear", run: layers::linear },
    Check { name: "adapters", run: layers::adapters },
    Check { name: "shared values", run: layers::shared_values },
    Check { name: "norm", run: layers::norm },
    Check { name: "activation", run: layers::activation },
    Check { name: "rotary", run: layers::rotary },
    Check { name: "attention", run: attention::within },
    Check { name: "cross-attention", run: attention::across },
    Check { name: "cached decoding", run: attention::cached },
    Check { name: "log-probabilities", run: vocabulary::log_probs },
    Check { name: "sampling", run: vocabulary::sampling },
    Check { name: "optimizer", run: optimizer::updates },
    Check { name: "bf16 on the CPU", run: bf16::products },
];

/// The seeds below this, between them, take each check through all its variants.
pub const SEEDS: u64 = 8;

impl Check {
    /// Tries the ragged shape that `seed` draws. Returns the largest error, as a share of what is allowed.
    pub fn run(&self, device: Device, seed: u64) -> Result<f64> {
        let mut trial = Trial { device, seed, random: Pcg64::seed_from_u64(seed), worst: 0.0 };
        (self.run)(&mut trial).with_context(|| format!("{} with seed {seed}", self.name))?;
        Ok(trial.worst)
    }
}

/// One run of a check.
struct Trial {
    device: Device,
    seed: u64,
    random: Pcg64,
    worst: f64,
}

impl Trial {
    fn size(&mut self, range: Range<usize>) -> usize {
        self.random.random_range(range)
    }

    fn ids(&mut self, count: usize, below: usize) -> Vec<u32> {
        (0..count).map(|_| self.size(0..below) as u32).collect()
    }

    /// Consecutive seeds take each in turn.
    fn variant<T: Copy>(&self, variants: &[T]) -> T {
        variants[self.seed as usize % variants.len()]
    }

    /// For what is stored at the device's precision.
    fn compare(&mut self, what: &str, actual: &[f32], expected: &[f64]) -> Result<()> {
        self.compare_at(self.device.precision(), what, actual, expected)
    }

    /// The tolerance is a share of the largest expected number, or of 1. bf16 rounds by up to 0.4%, and an
    /// operation with its gradient rounds a few times.
    fn compare_at(
        &mut self,
        precision: Precision,
        what: &str,
        actual: &[f32],
        expected: &[f64],
    ) -> Result<()> {
        ensure!(
            actual.len() == expected.len(),
            "{what} has {} numbers, not {}",
            actual.len(),
            expected.len()
        );
        let share = if precision == Precision::F32 { 2e-5 } else { 1.5e-2 };
        let tolerance = share * expected.iter().fold(1f64, |largest, x| largest.max(x.abs()));
        for (index, (&actual, expected)) in actual.iter().zip(expected).enumerate() {
            let error = (f64::from(actual) - expected).abs();
            ensure!(error <= tolerance, "{what}[{index}] is {actual}, not {expected}");
            self.worst = self.worst.max(error / tolerance);
        }
        Ok(())
    }
}
