//! Weight updates with PyTorch's formulas: one pass scales the gradient, updates and zeroes it.

mod cpu;

pub(crate) use cpu::norm;

use crate::{Gradients, Layout, Weights};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    /// Adam with the decay applied to the weights directly.
    AdamW,
    /// Adam with the decay added to the gradient.
    Adam,
}

#[derive(Clone, Copy, Debug)]
pub struct Hyperparameters {
    pub rule: Rule,
    pub beta1: f64,
    pub beta2: f64,
    pub epsilon: f64,
    pub weight_decay: f64,
}

pub struct Optimizer {
    hyperparameters: Hyperparameters,
    steps: u64,
    means: Vec<f32>,
    squares: Vec<f32>,
}

/// One step's coefficients.
#[derive(Clone, Copy)]
struct Update {
    gradient_scale: f32,
    coupled_decay: f32,
    /// What decoupled decay leaves of a weight.
    retained: f32,
    mean_rate: f32,
    square_rate: f32,
    /// The learning rate over the mean's bias correction.
    step_size: f32,
    /// One over the root of the square's bias correction.
    root_correction: f32,
    epsilon: f32,
}

impl Optimizer {
    pub fn new(layout: &Layout, hyperparameters: Hyperparameters) -> Self {
        let zeros = || crate::weights::zeros(layout.trained_len());
        Self { hyperparameters, steps: 0, means: zeros(), squares: zeros() }
    }

    /// Moves the weights by `gradients × gradient_scale` and leaves the gradients at zero.
    pub fn step(&mut self, weights: &mut Weights, gradients: &mut Gradients, rate: f64, gradient_scale: f64) {
        let Hyperparameters { rule, beta1, beta2, epsilon, weight_decay } = self.hyperparameters;
        self.steps += 1;
        let correction = |beta: f64| 1.0 - beta.powf(self.steps as f64);
        let (coupled_decay, decoupled_decay) = match rule {
            Rule::AdamW => (0.0, weight_decay),
            Rule::Adam => (weight_decay, 0.0),
        };
        let update = Update {
            gradient_scale: gradient_scale as f32,
            coupled_decay: coupled_decay as f32,
            retained: (1.0 - rate * decoupled_decay) as f32,
            mean_rate: (1.0 - beta1) as f32,
            square_rate: (1.0 - beta2) as f32,
            step_size: (rate / correction(beta1)) as f32,
            root_correction: correction(beta2).sqrt().recip() as f32,
            epsilon: epsilon as f32,
        };
        cpu::update(update, &mut weights.trained, &mut gradients.flat, &mut self.means, &mut self.squares);
    }
}
