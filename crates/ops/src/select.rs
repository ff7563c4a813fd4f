//! Picks rows of an activation: a lookup whose table is not a weight.

use candle_core::Result;

use crate::cpu::{host, rows, tensor};
use crate::embedding::{gather, scatter_add};
use crate::{Tape, Value};

/// Row `i` of the result is `input[picked[i]]`. Rows may repeat.
pub fn select_rows<'a>(tape: &mut Tape<'a>, input: &Value, picked: &'a [u32]) -> Result<Value> {
    let (count, width) = input.tensor.dims2()?;
    let selected = gather([(host(&input.tensor)?.matrix().floats(), picked)], width);
    let slot = input.slot;
    Ok(tape.record(tensor(selected, width)?, &[slot], &[], move |d_out, backward| {
        let mut d_input = rows::build(count, width, |_, _| {});
        scatter_add(&mut d_input, picked, host(&d_out)?.matrix());
        backward.send(slot, tensor(d_input, width)?)
    }))
}
