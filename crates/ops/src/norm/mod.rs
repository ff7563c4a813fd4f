//! Normalization, row by row.

mod cpu;
mod cuda;
pub(crate) mod reference;

use anyhow::Result;

use crate::device::on_device;
use crate::{Param, Tape, Value};

/// With a shift, layer normalization: `(x - mean) / sqrt(variance + epsilon) × scale + shift`.
/// Without, RMS normalization: `x / sqrt(mean square + epsilon) × scale`.
#[derive(Clone, Copy, Debug)]
pub struct Norm {
    pub scale: Param,
    pub shift: Option<Param>,
    pub epsilon: f32,
}

impl Norm {
    fn is_centred(self) -> bool {
        self.shift.is_some()
    }

    fn params(self) -> impl Iterator<Item = Param> {
        [self.scale].into_iter().chain(self.shift)
    }

    pub fn forward(self, tape: &mut Tape, input: &Value) -> Result<Value> {
        let (weights, device, input) = (tape.weights(), tape.device(), input.clone());
        let output = on_device!(device, forward(self, weights, &input.array));
        let params = [self.scale, self.shift.unwrap_or(self.scale)];
        Ok(tape.record(output, &[input.slot], &params, move |d_output, backward| {
            // The residual stream's gradient is already waiting at the input.
            let earlier = backward.take(input.slot);
            let arrays = [&input.array, &d_output];
            let d_input =
                on_device!(device, backward(self, weights, arrays, earlier.as_ref(), backward.gradients));
            backward.send(input.slot, d_input)
        }))
    }
}
