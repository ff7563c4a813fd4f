//! `input × weight + bias + residual`.

mod cpu;
pub mod reference;

use candle_core::{Result, bail};

use crate::cpu::{host, tensor};
use crate::{Param, Tape, Value, flops};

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
}

impl Linear {
    pub fn forward(self, tape: &mut Tape, input: &Value) -> Result<Value> {
        self.run(tape, input, None)
    }

    pub fn forward_onto(self, tape: &mut Tape, input: &Value, residual: &Value) -> Result<Value> {
        self.run(tape, input, Some(residual))
    }

    fn run(self, tape: &mut Tape, input: &Value, residual: Option<&Value>) -> Result<Value> {
        let weights = tape.weights();
        let weight = cpu::oriented(weights.get(self.weight), self);
        let (rows, width) = input.tensor.dims2()?;
        if width != weight.rows {
            bail!("a linear layer for width {} was given width {width}", weight.rows);
        }
        let multiply_adds = rows * weight.rows * weight.cols;
        flops::count(multiply_adds);
        let output = {
            let residual = residual.map(|residual| host(&residual.tensor)).transpose()?;
            let bias = self.bias.map(|bias| weights.get(bias));
            cpu::forward(host(&input.tensor)?.matrix(), weight, bias, residual.as_ref().map(|r| r.matrix()))
        };

        let (input_slot, residual_slot) = (input.slot, residual.and_then(|residual| residual.slot));
        let saved_input = self.weight.trained.then(|| input.tensor.clone());
        let params = [self.weight, self.bias.unwrap_or(self.weight)];
        let output = tensor(output, weight.cols)?;
        Ok(tape.record(output, &[input_slot, residual_slot], &params, move |d_output, backward| {
            backward.send(residual_slot, d_output.clone())?;
            let d_output = host(&d_output)?;
            if let Some(d_bias) = self.bias.and_then(|bias| backward.gradients.get_mut(bias)) {
                cpu::add_bias_gradient(d_bias, d_output.matrix());
            }
            if let Some((d_weight, input)) = backward.gradients.get_mut(self.weight).zip(saved_input) {
                flops::count(multiply_adds);
                cpu::add_weight_gradient(d_weight, self.stored, host(&input)?.matrix(), d_output.matrix());
            }
            if input_slot.is_some() {
                flops::count(multiply_adds);
                backward.send(input_slot, tensor(cpu::input_gradient(d_output.matrix(), weight), width)?)?;
            }
            Ok(())
        }))
    }
}
