//! Layer normalization: `(x - mean) / sqrt(variance + epsilon) × scale + shift`, row by row.

mod cpu;
pub mod reference;

use candle_core::Result;

use crate::cpu::math::add;
use crate::cpu::{host, tensor};
use crate::{Param, Tape, Value};

#[derive(Clone, Copy, Debug)]
pub struct LayerNorm {
    pub scale: Param,
    pub shift: Param,
    pub epsilon: f32,
}

impl LayerNorm {
    pub fn forward(self, tape: &mut Tape, input: &Value) -> Result<Value> {
        let (scale, shift) = (tape.weights().get(self.scale), tape.weights().get(self.shift));
        let width = scale.len();
        let output = cpu::forward(host(&input.tensor)?.matrix(), scale, shift, self.epsilon);
        let input = input.clone();
        Ok(tape.record(
            tensor(output, width)?,
            &[input.slot],
            &[self.scale, self.shift],
            move |d_out, backward| {
                // The residual stream's gradient is already waiting at the input.
                let earlier = backward.take(input.slot);
                let earlier = earlier.as_ref().map(host).transpose()?;
                let (d_input, d_params) = cpu::backward(
                    host(&input.tensor)?.matrix(),
                    host(&d_out)?.matrix(),
                    earlier.as_ref().map(|earlier| earlier.matrix()),
                    scale,
                    self.epsilon,
                );
                for (param, gradient) in [self.scale, self.shift].into_iter().zip(d_params.chunks(width)) {
                    if let Some(total) = backward.gradients.get_mut(param) {
                        add(total, gradient);
                    }
                }
                backward.send(input.slot, tensor(d_input, width)?)
            },
        ))
    }
}
