//! The learning rate at each step.

use std::f64::consts::PI;

use crate::settings::{Curve, OptimizerSettings};

pub fn default_warmup(steps: usize) -> usize {
    (steps / 10).min(100)
}

/// `step` counts from 1, so that the first step of a warm-up already moves the weights.
pub fn rate(settings: &OptimizerSettings, step: usize, steps: usize) -> f64 {
    let warmup = settings.warmup.unwrap_or(0);
    if step <= warmup {
        return settings.lr * step as f64 / warmup as f64;
    }
    let falling = settings.schedule_steps.unwrap_or(steps).saturating_sub(warmup).max(1);
    let progress = ((step - warmup - 1) as f64 / falling as f64).min(1.0);
    let left = match settings.schedule {
        Curve::Constant => return settings.lr,
        Curve::Linear => 1.0 - progress,
        Curve::Cosine => 0.5 * (1.0 + (PI * progress).cos()),
    };
    let lowest = settings.final_lr.min(settings.lr);
    lowest + (settings.lr - lowest) * left
}
