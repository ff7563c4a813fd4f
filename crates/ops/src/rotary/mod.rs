//! Rotary positions: each number in the first half of a head and its partner in the second half turn as a
//! point, by their frequency times the token's position.

mod cpu;
mod cuda;
pub(crate) mod reference;

use std::sync::Arc;

use anyhow::Result;

use crate::device::on_device;
use crate::{Forest, Tape, Value};

#[derive(Clone, Debug)]
pub struct Rotary {
    /// Radians per position, for half a head's width.
    pub frequencies: Arc<[f32]>,
    /// The queries' and the keys', which come first in a row. The values that follow pass through.
    pub turned_heads: usize,
}

impl Rotary {
    pub fn forward(&self, tape: &mut Tape, input: &Value, forest: &Forest) -> Result<Value> {
        let (device, slot) = (tape.device(), input.slot);
        let output = on_device!(device, turn(self, &input.array, forest, 1.0));
        let (rotary, forest) = (self.clone(), forest.clone());
        Ok(tape.record(output, &[slot], &[], move |d_output, backward| {
            backward.send(slot, on_device!(device, turn(&rotary, &d_output, &forest, -1.0)))
        }))
    }
}
