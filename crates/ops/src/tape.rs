//! Reverse-mode differentiation as a list of closures.

use candle_core::{Result, Tensor};

use crate::{Gradients, Param, Weights};

/// Which step of the tape made a value. `None` when no trained weight lies behind it.
pub(crate) type Slot = Option<usize>;

/// A `[rows, width]` activation.
#[derive(Clone)]
pub struct Value {
    pub(crate) tensor: Tensor,
    pub(crate) slot: Slot,
}

impl Value {
    /// A value that takes no gradient.
    pub fn constant(tensor: Tensor) -> Self {
        Self { tensor, slot: None }
    }

    pub fn tensor(&self) -> &Tensor {
        &self.tensor
    }

    pub fn into_tensor(self) -> Tensor {
        self.tensor
    }
}

/// Turns the gradient of one operation's output into those of its inputs and weights.
type Step<'a> = Box<dyn FnOnce(Tensor, &mut Backward) -> Result<()> + 'a>;

/// One forward pass over one set of weights.
pub struct Tape<'a> {
    weights: &'a Weights,
    steps: Option<Vec<Step<'a>>>,
}

impl<'a> Tape<'a> {
    /// A pass that can be run backwards.
    pub fn recording(weights: &'a Weights) -> Self {
        Self { weights, steps: Some(Vec::new()) }
    }

    /// A pass that keeps nothing.
    pub fn inference(weights: &'a Weights) -> Self {
        Self { weights, steps: None }
    }

    pub fn weights(&self) -> &'a Weights {
        self.weights
    }

    /// Whether an operation on these inputs and weights needs a backward step.
    pub(crate) fn tracks(&self, inputs: &[Slot], params: &[Param]) -> bool {
        self.steps.is_some() && (inputs.iter().any(Option::is_some) || params.iter().any(|p| p.trained))
    }

    /// Wraps an operation's output, keeping `step` only if a gradient can flow through it.
    pub(crate) fn record(
        &mut self,
        tensor: Tensor,
        inputs: &[Slot],
        params: &[Param],
        step: impl FnOnce(Tensor, &mut Backward) -> Result<()> + 'a,
    ) -> Value {
        let tracked = self.tracks(inputs, params);
        let slot = self.steps.as_mut().filter(|_| tracked).map(|steps| {
            steps.push(Box::new(step));
            steps.len() - 1
        });
        Value { tensor, slot }
    }

    /// Adds the weights' gradients into `gradients`, given the loss's gradient for each of some outputs.
    /// Each step's saved activations are freed as soon as it has run.
    pub fn backward<'v>(
        self,
        seeds: impl IntoIterator<Item = (&'v Value, Tensor)>,
        gradients: &mut Gradients,
    ) -> Result<()> {
        let steps = self.steps.unwrap_or_default();
        let mut backward = Backward { pending: vec![None; steps.len()], gradients };
        for (value, seed) in seeds {
            backward.send(value.slot, seed.detach().reshape(value.tensor.shape())?.contiguous()?)?;
        }
        for (slot, step) in steps.into_iter().enumerate().rev() {
            if let Some(gradient) = backward.take(Some(slot)) {
                step(gradient, &mut backward)?;
            }
        }
        Ok(())
    }
}

/// The state of a backward pass.
pub(crate) struct Backward<'g> {
    pending: Vec<Option<Tensor>>,
    pub gradients: &'g mut Gradients,
}

impl Backward<'_> {
    /// Adds to a value's gradient.
    pub fn send(&mut self, slot: Slot, gradient: Tensor) -> Result<()> {
        let Some(index) = slot else { return Ok(()) };
        self.pending[index] = Some(match self.take(slot) {
            Some(earlier) => (earlier + gradient)?,
            None => gradient,
        });
        Ok(())
    }

    /// Removes what a value has received so far, for a step that can add it in the same pass as its own.
    pub fn take(&mut self, slot: Slot) -> Option<Tensor> {
        self.pending[slot?].take()
    }
}
