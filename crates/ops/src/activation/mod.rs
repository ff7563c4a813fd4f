//! Elementwise nonlinearities.

mod cpu;
mod cuda;
pub(crate) mod reference;

use anyhow::Result;

use crate::device::on_device;
use crate::{Tape, Value};

/// In the order of `curve` in kernels.cu.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    /// `x` times the normal distribution's cumulative function.
    Gelu,
    /// GELU's approximation by `tanh`, as GPT-2 was trained with.
    GeluTanh,
    Relu,
    /// `x` times its logistic function.
    Silu,
    Tanh,
}

impl Activation {
    pub fn forward(self, tape: &mut Tape, input: &Value) -> Result<Value> {
        self.run(tape, input, input.array.cols())
    }

    /// The activation of each row's first half, times its second half.
    pub fn gated(self, tape: &mut Tape, input: &Value) -> Result<Value> {
        self.run(tape, input, input.array.cols() / 2)
    }

    fn run(self, tape: &mut Tape, input: &Value, width: usize) -> Result<Value> {
        let (device, input) = (tape.device(), input.clone());
        let output = on_device!(device, forward(self, &input.array, width));
        Ok(tape.record(output, &[input.slot], &[], move |d_output, backward| {
            backward.send(input.slot, on_device!(device, backward(self, &input.array, &d_output)))
        }))
    }
}
