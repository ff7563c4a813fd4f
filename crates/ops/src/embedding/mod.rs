//! The sum of rows looked up in several tables, such as a token's and its position's.

mod cpu;
mod cuda;
pub(crate) mod reference;

use anyhow::{Result, bail};

use crate::device::on_device;
use crate::{Param, Tape, Value};

/// Row `i` of the result is the sum of `table[ids[i]]` over the lookups, in f32.
pub fn embed<const N: usize>(tape: &mut Tape, lookups: [(Param, &[u32]); N]) -> Result<Value> {
    for (table, ids) in lookups {
        if let Some(id) = ids.iter().find(|&&id| id as usize >= table.rows) {
            bail!("index {id} is outside an embedding table of {} rows", table.rows);
        }
    }
    let device = tape.device();
    let sums = on_device!(device, forward(tape.weights(), &lookups));
    let (tables, lookups) =
        (lookups.map(|(table, _)| table), lookups.map(|(table, ids)| (table, ids.to_vec())));
    Ok(tape.record(sums, &[], &tables, move |d_out, backward| {
        for (table, ids) in lookups {
            on_device!(device, backward(table, &ids, &d_out, backward.gradients));
        }
        Ok(())
    }))
}
