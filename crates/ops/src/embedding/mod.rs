//! The sum of rows looked up in several tables, such as a token's and its position's.

mod cpu;
pub mod reference;

use candle_core::{Result, bail};

use crate::cpu::{host, tensor};
use crate::{Param, Tape, Value};

/// Row `i` of the result is the sum of `table[ids[i]]` over the lookups.
pub fn embed<'a, const N: usize>(tape: &mut Tape<'a>, lookups: [(Param, &'a [u32]); N]) -> Result<Value> {
    for (table, ids) in lookups {
        if let Some(id) = ids.iter().find(|&&id| id as usize >= table.rows) {
            bail!("index {id} is outside an embedding table of {} rows", table.rows);
        }
    }
    let width = lookups[0].0.cols;
    let sums = cpu::forward(lookups.map(|(table, ids)| (tape.weights().get(table), ids)), width);
    let tables = lookups.map(|(table, _)| table);
    Ok(tape.record(tensor(sums, width)?, &[], &tables, move |d_out, backward| {
        let d_out = host(&d_out)?;
        for (table, ids) in lookups {
            if let Some(d_table) = backward.gradients.get_mut(table) {
                cpu::scatter_add(d_table, ids, d_out.matrix());
            }
        }
        Ok(())
    }))
}

pub(crate) use cpu::{forward as gather, scatter_add};
