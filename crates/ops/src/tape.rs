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
    /// Each with the `reach` of those before it.
    steps: Option<Vec<(Step<'a>, usize)>>,
    recomputes: bool,
    /// Where the trained weights end that have been read so far.
    reach: usize,
}

impl<'a> Tape<'a> {
    /// A pass that can be run backwards.
    pub fn recording(weights: &'a Weights) -> Self {
        Self { weights, steps: Some(Vec::new()), recomputes: false, reach: 0 }
    }

    /// A pass that keeps only the inputs of each [`Self::scope`], and computes it again on the way back.
    pub fn recomputing(weights: &'a Weights) -> Self {
        Self { recomputes: true, ..Self::recording(weights) }
    }

    /// A pass that keeps nothing.
    pub fn inference(weights: &'a Weights) -> Self {
        Self { weights, steps: None, recomputes: false, reach: 0 }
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
        let ends = params.iter().filter(|param| param.trained).map(|param| param.padded().range().end);
        self.record_reaching(array, inputs, ends.max().unwrap_or(0), Box::new(step))
    }

    fn record_reaching(&mut self, array: Array, inputs: &[Slot], reach: usize, step: Step<'a>) -> Value {
        let tracked = reach > 0 || self.tracks(inputs, &[]);
        let slot = self.steps.as_mut().filter(|_| tracked).map(|steps| {
            steps.push((step, self.reach));
            steps.len() - 1
        });
        self.reach = self.reach.max(reach);
        Value { array, slot }
    }

    pub fn recomputes(&self) -> bool {
        self.recomputes
    }

    /// Runs `work` now with nothing kept, and again when its gradient is wanted.
    pub fn scope(
        &mut self,
        inputs: Vec<Value>,
        work: impl Fn(&mut Tape, &[Value]) -> Result<Value> + 'a,
    ) -> Result<Value> {
        let (weights, slots) = (self.weights, Vec::from_iter(inputs.iter().map(|input| input.slot)));
        let constants: Vec<_> = inputs.iter().map(|input| Value::constant(input.array.clone())).collect();
        let mut first_pass = Tape::inference(weights);
        let output = work(&mut first_pass, &constants)?.array;
        let step = move |gradient, outer: &mut Backward| {
            // It cannot tell which gradients are whole. The inputs have its first slots, whose steps never run.
            let mut tape = Tape { reach: usize::MAX, ..Tape::recording(weights) };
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
        };
        Ok(self.record_reaching(output, &slots, first_pass.reach, Box::new(step)))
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
        for (slot, (step, reach_before)) in steps.into_iter().enumerate().skip(first).rev() {
            if let Some(gradient) = backward.take(Some(slot)) {
                step(gradient, &mut backward)?;
            }
            backward.gradients.send_from(reach_before)?;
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
