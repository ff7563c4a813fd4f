//! Reverse-mode differentiation as a list of closures.

use anyhow::Result;
use candle_core::Tensor;

use crate::{Array, Device, Gradients, Param, Weights};

/// Which step of the tape made a value. `None` when no trained weight lies behind it.
pub(crate) type Slot = Option<usize>;

/// A `[rows, width]` activation.
#[derive(Clone)]
pub struct Value {
    pub(crate) array: Array,
    pub(crate) slot: Slot,
}

impl Value {
    /// A value that takes no gradient.
    pub fn constant(array: Array) -> Self {
        Self { array, slot: None }
    }

    pub fn array(&self) -> &Array {
        &self.array
    }

    pub fn into_array(self) -> Array {
        self.array
    }
}

/// Turns the gradient of one operation's output into those of its inputs and weights.
type Step<'a> = Box<dyn FnOnce(Array, &mut Backward) -> Result<()> + 'a>;

/// One forward pass over one set of weights.
pub struct Tape<'a> {
    weights: &'a Weights,
    steps: Option<Vec<Step<'a>>>,
    recomputes: bool,
}

impl<'a> Tape<'a> {
    /// A pass that can be run backwards.
    pub fn recording(weights: &'a Weights) -> Self {
        Self { weights, steps: Some(Vec::new()), recomputes: false }
    }

    /// A pass that keeps only the inputs of each [`Self::scope`], and computes it again on the way back.
    pub fn recomputing(weights: &'a Weights) -> Self {
        Self { recomputes: true, ..Self::recording(weights) }
    }

    /// A pass that keeps nothing.
    pub fn inference(weights: &'a Weights) -> Self {
        Self { weights, steps: None, recomputes: false }
    }

    pub fn weights(&self) -> &'a Weights {
        self.weights
    }

    pub(crate) fn device(&self) -> Device {
        self.weights.device()
    }

    /// Whether an operation on these inputs and weights needs a backward step.
    pub(crate) fn tracks(&self, inputs: &[Slot], params: &[Param]) -> bool {
        self.steps.is_some() && (inputs.iter().any(Option::is_some) || params.iter().any(|p| p.trained))
    }

    /// Wraps an operation's output, keeping `step` only if a gradient can flow through it.
    pub(crate) fn record(
        &mut self,
        array: Array,
        inputs: &[Slot],
        params: &[Param],
        step: impl FnOnce(Array, &mut Backward) -> Result<()> + 'a,
    ) -> Value {
        let tracked = self.tracks(inputs, params);
        let slot = self.steps.as_mut().filter(|_| tracked).map(|steps| {
            steps.push(Box::new(step));
            steps.len() - 1
        });
        Value { array, slot }
    }

    pub fn recomputes(&self) -> bool {
        self.recomputes
    }

    /// Runs `work` now with nothing kept, and again when its gradient is wanted. `params` hold a
    /// trained weight if it reads any.
    pub fn scope(
        &mut self,
        inputs: Vec<Value>,
        params: &[Param],
        work: impl Fn(&mut Tape, &[Value]) -> Result<Value> + 'a,
    ) -> Result<Value> {
        let (weights, slots) = (self.weights, Vec::from_iter(inputs.iter().map(|input| input.slot)));
        let constants: Vec<_> = inputs.iter().map(|input| Value::constant(input.array.clone())).collect();
        let output = work(&mut Tape::inference(weights), &constants)?.array;
        Ok(self.record(output, &slots, params, move |gradient, outer| {
            // The inputs have the first slots, whose steps never run.
            let mut tape = Tape::recording(weights);
            let mut leaf =
                |input: &Value| tape.record(input.array.clone(), &[input.slot], &[], |_, _| Ok(()));
            let leaves: Vec<_> = inputs.iter().map(&mut leaf).collect();
            let first = leaves.iter().filter(|leaf| leaf.slot.is_some()).count();
            let output = work(&mut tape, &leaves)?;
            let mut inner = tape.unwind([(output.slot, gradient)], first, outer.gradients)?;
            let arrived: Vec<_> = leaves.iter().map(|leaf| inner.take(leaf.slot)).collect();
            inputs.iter().zip(arrived).try_for_each(|(input, gradient)| {
                gradient.map_or(Ok(()), |gradient| outer.send(input.slot, gradient))
            })
        }))
    }

    /// Adds the weights' gradients into `gradients`, given the loss's gradient for each of some outputs.
    /// Each step's saved activations are freed as soon as it has run.
    pub fn backward<'v>(
        self,
        seeds: impl IntoIterator<Item = (&'v Value, Tensor)>,
        gradients: &mut Gradients,
    ) -> Result<()> {
        let seed = |(value, seed): (&Value, Tensor)| {
            let seed = seed.detach().reshape((value.array.rows(), value.array.cols()))?;
            Ok((value.slot, Array::from_tensor(value.array.device(), &seed)?))
        };
        self.unwind(seeds.into_iter().map(seed).collect::<Result<Vec<_>>>()?, 0, gradients).map(drop)
    }

    /// Runs the steps backwards, down to the slot `first`.
    fn unwind(
        self,
        seeds: impl IntoIterator<Item = (Slot, Array)>,
        first: usize,
        gradients: &mut Gradients,
    ) -> Result<Backward<'_>> {
        let steps = self.steps.unwrap_or_default();
        let mut backward = Backward { pending: vec![None; steps.len()], gradients };
        seeds.into_iter().try_for_each(|(slot, seed)| backward.send(slot, seed))?;
        for (slot, step) in steps.into_iter().enumerate().skip(first).rev() {
            if let Some(gradient) = backward.take(Some(slot)) {
                step(gradient, &mut backward)?;
            }
        }
        Ok(backward)
    }
}

/// The state of a backward pass.
pub(crate) struct Backward<'g> {
    pending: Vec<Option<Array>>,
    pub gradients: &'g mut Gradients,
}

impl Backward<'_> {
    /// Adds to a value's gradient.
    pub fn send(&mut self, slot: Slot, gradient: Array) -> Result<()> {
        let Some(index) = slot else { return Ok(()) };
        self.pending[index] = Some(match self.take(slot) {
            Some(earlier) => earlier.add(&gradient)?,
            None => gradient,
        });
        Ok(())
    }

    /// Removes what a value has received so far, for a step that can add it in the same pass as its own.
    pub fn take(&mut self, slot: Slot) -> Option<Array> {
        self.pending[slot?].take()
    }
}
