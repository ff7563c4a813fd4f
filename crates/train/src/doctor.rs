//! `rlhf-train doctor`: whether this machine computes the right numbers, and how fast.

use anyhow::{Result, ensure};
use clap::Parser;
use rlhf_format::say;
use rlhf_ops::Bf16Instruction;
use rlhf_ops::check::{CHECKS, SEEDS};
use rlhf_ops::flops::matrix_rate;

use crate::device::DeviceSettings;

/// Names the device, compares every operation with its reference there, and measures its matrix rate
#[derive(Parser)]
#[command(name = "doctor")]
pub struct Doctor {
    #[command(flatten)]
    device: DeviceSettings,
}

impl Doctor {
    pub fn run(mut self) -> Result<()> {
        rlhf_ops::start_threads(0)?;
        let device = self.device.open()?;
        say(&format!("device: {device}"));
        // A CPU's bf16 kernel has a check of its own, and all else there is f32.
        let (mut failures, instruction) = (0, Bf16Instruction::chosen());
        Bf16Instruction::choose(None);
        for check in CHECKS {
            let worst = (0..SEEDS)
                .try_fold(0f64, |worst, seed| check.run(device, seed).map(|error| worst.max(error)));
            failures += usize::from(worst.is_err());
            let verdict = match worst {
                Ok(worst) => format!("ok, within {:.0}% of the tolerance", (100.0 * worst).ceil()),
                Err(error) => format!("FAILED: {error:#}"),
            };
            say(&format!("  {:<20}{verdict}", check.name));
        }
        ensure!(
            failures == 0,
            "{failures} of {} checks failed, so training here cannot be trusted",
            CHECKS.len()
        );
        Bf16Instruction::choose(instruction);
        say(&format!("matrix rate: {:.3} TFLOP/s", matrix_rate(device)? / 1e12));
        Ok(())
    }
}
