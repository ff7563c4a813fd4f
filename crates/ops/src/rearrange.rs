//! Operations that only move an activation's numbers.

use anyhow::Result;

use crate::{Array, Tape, Value};

/// Row `i` of the result is `input[picked[i]]`. Rows may repeat.
pub fn select_rows(tape: &mut Tape, input: &Value, picked: &[u32]) -> Result<Value> {
    let (count, slot, selected) = (input.array.rows(), input.slot, input.array.pick(picked)?);
    let picked = picked.to_vec();
    Ok(tape.record(selected, &[slot], &[], move |d_out, backward| {
        backward.send(slot, d_out.scatter(&picked, count)?)
    }))
}

/// The same numbers in rows of another width, such as a row for each head.
pub fn with_width(tape: &mut Tape, input: &Value, width: usize) -> Value {
    let (cols, slot) = (input.array.cols(), input.slot);
    tape.record(input.array.with_width(width), &[slot], &[], move |d_out, backward| {
        backward.send(slot, d_out.with_width(cols))
    })
}

/// The columns of each part in turn.
pub fn side_by_side<const N: usize>(tape: &mut Tape, parts: [&Value; N]) -> Result<Value> {
    let joined = Array::side_by_side(&parts.map(Value::array))?;
    let (slots, widths) = (parts.map(|part| part.slot), parts.map(|part| part.array.cols()));
    Ok(tape.record(joined, &slots, &[], move |d_out, backward| {
        let mut start = 0;
        for (slot, width) in slots.into_iter().zip(widths) {
            backward.send(slot, d_out.columns(start..start + width)?)?;
            start += width;
        }
        Ok(())
    }))
}
