//! Weight updates with PyTorch's formulas: one pass scales the gradient, updates and zeroes it. Each process
//! keeps the state of, and updates, only its own share of the weights.

mod cpu;
mod cuda;

use std::borrow::Cow;

use anyhow::Result;

use crate::cluster::{self, Collective, Sharded, Shards};
use crate::device::on_device;
use crate::storage::Storage;
use crate::{Gradients, Layout, Param, Weights};

/// What the master weights are called beside the two [`Moment`]s.
pub(crate) const MASTER: u8 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    /// Adam with the decay applied to the weights directly.
    AdamW,
    /// Adam with the decay added to the gradient.
    Adam,
    /// Adam with no mean and no correction, where `beta2` is PyTorch's `alpha`.
    RmsProp,
}

#[derive(Clone, Copy, Debug)]
pub struct Hyperparameters {
    pub rule: Rule,
    pub beta1: f64,
    pub beta2: f64,
    pub epsilon: f64,
    pub weight_decay: f64,
}

/// Of the gradient, and of its square.
#[derive(Clone, Copy)]
pub enum Moment {
    Mean,
    Square,
}

pub struct Optimizer {
    hyperparameters: Hyperparameters,
    /// How many it has made.
    pub updates: u64,
    shards: Shards,
    moments: [Sharded; 2],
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

/// The Euclidean norm.
pub(crate) fn norm(numbers: &Storage) -> Result<f64> {
    let partial_squares = on_device!(numbers.device(), partial_squares(numbers));
    Ok(partial_squares.into_iter().map(f64::from).sum::<f64>().sqrt())
}

impl Optimizer {
    /// All processes call it together, with the same weights.
    pub fn new(layout: &Layout, weights: &mut Weights, hyperparameters: Hyperparameters) -> Result<Self> {
        let shards = Shards::new(layout.trained_len());
        weights.master.iter_mut().try_for_each(|master| master.narrow_to(shards))?;
        // GPUs connect at their first exchange, and must do so while there is memory for that.
        spread(weights, shards)?;
        let zeros = |moment: Moment| Sharded::zeros(moment as u8, weights.device(), shards);
        Ok(Self {
            hyperparameters,
            updates: 0,
            shards,
            moments: [zeros(Moment::Mean)?, zeros(Moment::Square)?],
        })
    }

    /// Among several processes only the leader reads this, or `Weights`, while the others [`Self::serve`].
    pub fn read(&self, moment: Moment, param: Param) -> Result<Cow<'_, [f32]>> {
        self.moments[moment as usize].read(param.range())
    }

    /// Sends the leader what it reads of this process's share, until it calls [`cluster::end_reading`].
    pub fn serve(&self, weights: &Weights) -> Result<()> {
        cluster::serve(&Vec::from_iter(self.moments.iter().chain(&weights.master)))
    }

    /// Sets a parameter's moment.
    pub fn write(&mut self, moment: Moment, param: Param, floats: &[f32]) -> Result<()> {
        self.moments[moment as usize].write(param.offset, floats)
    }

    /// Moves the weights by `gradients × gradient_scale` and leaves the gradients at zero. They must have been
    /// [added up](Gradients::add_up).
    pub fn step(
        &mut self,
        weights: &mut Weights,
        gradients: &mut Gradients,
        rate: f64,
        gradient_scale: f64,
    ) -> Result<()> {
        let Hyperparameters { rule, beta1, beta2, epsilon, weight_decay } = self.hyperparameters;
        self.updates += 1;
        let (beta1, steps) =
            if rule == Rule::RmsProp { (0.0, f64::INFINITY) } else { (beta1, self.updates as f64) };
        let correction = |beta: f64| 1.0 - beta.powf(steps);
        let (coupled_decay, decoupled_decay) = match rule {
            Rule::AdamW => (0.0, weight_decay),
            Rule::Adam | Rule::RmsProp => (weight_decay, 0.0),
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
        for part in self.shards.own_parts(0..self.shards.len) {
            let moments = self.moments.each_mut().map(|moment| &mut moment.packed);
            on_device!(weights.device(), update(update, part, weights, &mut gradients.flat, moments));
        }
        spread(weights, self.shards)
    }
}

/// Gives every process the weights that the others own.
#[expect(unsafe_code)]
fn spread(weights: &mut Weights, shards: Shards) -> Result<()> {
    if shards.owners == 1 {
        return Ok(());
    }
    // SAFETY: the weights are borrowed until the exchanges have been waited for.
    let start = |bucket| unsafe { weights.trained.start_exchange(Collective::AllGather, bucket) };
    let started = shards.buckets(0..shards.len).try_for_each(start);
    weights.trained.await_exchanges().and(started)
}
