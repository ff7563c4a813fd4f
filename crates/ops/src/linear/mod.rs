//! `input × weight + bias + residual`, with any adapters.

mod cpu;
mod cuda;
pub(crate) mod reference;

use anyhow::{Result, ensure};

use crate::adapter::Adapter;
use crate::device::on_device;
use crate::{Array, Param, Tape, Value, flops};

/// The order of a weight's two dimensions in its checkpoint.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stored {
    /// `[in, out]`, as GPT-2's `Conv1D`.
    InOut,
    /// `[out, in]`, as PyTorch's `Linear`.
    OutIn,
}

#[derive(Clone, Copy, Debug)]
pub struct Linear {
    pub weight: Param,
    pub bias: Option<Param>,
    pub stored: Stored,
    /// At most one for each of the layers that it stands for.
    pub adapters: [Option<Adapter>; 3],
}

/// What the product becomes.
#[derive(Clone, Copy)]
enum Output<'a> {
    Activation,
    Scores,
    /// At the residual's precision.
    Onto(&'a Array),
}

impl Linear {
    pub fn new(weight: Param, bias: Option<Param>, stored: Stored) -> Self {
        Self { weight, bias, stored, adapters: [None; 3] }
    }

    pub fn params(self) -> impl Iterator<Item = Param> {
        let adapters = self.adapters.into_iter().flatten().flat_map(|adapter| [adapter.down, adapter.up]);
        [self.weight].into_iter().chain(self.bias).chain(adapters)
    }

    pub fn forward(self, tape: &mut Tape, input: &Value) -> Result<Value> {
        self.run(tape, input, Output::Activation, None)
    }

    /// In f32 on any device, for a head's last layer.
    pub fn scores(self, tape: &mut Tape, input: &Value) -> Result<Value> {
        self.run(tape, input, Output::Scores, None)
    }

    pub fn forward_onto(self, tape: &mut Tape, input: &Value, residual: &Value) -> Result<Value> {
        self.run(tape, input, Output::Onto(&residual.array), residual.slot)
    }

    /// The widths of the input and the output.
    fn widths(self) -> (usize, usize) {
        match self.stored {
            Stored::InOut => (self.weight.rows, self.weight.cols),
            Stored::OutIn => (self.weight.cols, self.weight.rows),
        }
    }

    /// The operands whose product, with the first transposed, is the weight's gradient.
    fn gradient_operands<T>(self, input: T, d_output: T) -> (T, T) {
        match self.stored {
            Stored::InOut => (input, d_output),
            Stored::OutIn => (d_output, input),
        }
    }

    fn run(
        self,
        tape: &mut Tape,
        input: &Value,
        output: Output,
        residual_slot: Option<usize>,
    ) -> Result<Value> {
        let (weights, device, (inputs, outputs)) = (tape.weights(), tape.device(), self.widths());
        let width = input.array.cols();
        ensure!(width == inputs, "a linear layer for width {inputs} was given width {width}");
        let multiply_adds = input.array.rows() * inputs * outputs;
        flops::count(multiply_adds);
        let (input_slot, input) = (input.slot, input.array.narrowed()?);
        let mut output = on_device!(device, forward(self, weights, &input, output));
        let mut adapters = Vec::new();
        for adapter in self.adapters.into_iter().flatten().filter(|_| weights.adapts()) {
            adapters.push((adapter, input.clone(), adapter.forward(weights, &input, &mut output)?));
        }

        let (saved_input, params) = (self.weight.trained.then_some(input), Vec::from_iter(self.params()));
        Ok(tape.record(output, &[input_slot, residual_slot], &params, move |d_output, backward| {
            backward.send(residual_slot, d_output.clone())?;
            flops::count(multiply_adds * usize::from(self.weight.trained));
            on_device!(device, add_gradients(self, saved_input.as_ref(), &d_output, backward.gradients));
            let mut d_input = None;
            if input_slot.is_some() {
                flops::count(multiply_adds);
                d_input = Some(on_device!(device, input_gradient(self, weights, &d_output)));
            }
            for (adapter, input, reduced) in adapters {
                adapter.backward(
                    weights,
                    [&input, &reduced, &d_output],
                    d_input.as_mut(),
                    backward.gradients,
                )?;
            }
            d_input.map_or(Ok(()), |d_input| backward.send(input_slot, d_input))
        }))
    }
}
