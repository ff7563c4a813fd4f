//! Elementwise nonlinearities.

mod cpu;
pub mod reference;

use candle_core::Result;

use crate::cpu::{host, tensor};
use crate::{Tape, Value};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    /// `x` times the normal distribution's cumulative function.
    Gelu,
    /// GELU's approximation by `tanh`, as GPT-2 was trained with.
    GeluTanh,
    Relu,
}

impl Activation {
    pub fn forward(self, tape: &mut Tape, input: &Value) -> Result<Value> {
        let (_, width) = input.tensor.dims2()?;
        let output = cpu::forward(self, host(&input.tensor)?.matrix());
        let input = input.clone();
        Ok(tape.record(tensor(output, width)?, &[input.slot], &[], move |d_output, backward| {
            let d_input = cpu::backward(self, host(&input.tensor)?.matrix(), host(&d_output)?.matrix());
            backward.send(input.slot, tensor(d_input, width)?)
        }))
    }
}
