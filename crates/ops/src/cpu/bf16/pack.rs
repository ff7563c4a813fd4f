//! Rounds an operand to bf16, with neighbours in depth paired in the bits of one f32.

use crate::cpu::{Matrix, vectorized};

/// Which neighbours make a pair. One that has none is paired with zero.
#[derive(Clone, Copy)]
pub enum Pairing {
    Rows,
    Columns,
}

/// To the nearest, and to even between two. Unlike a conversion by branches, this is vectorized.
#[inline(always)]
fn rounded(number: f32) -> u32 {
    let bits = number.to_bits();
    if number.is_nan() { 0x7fc0 } else { (bits + 0x7fff + (bits >> 16 & 1)) >> 16 }
}

#[inline(always)]
fn pair(first: f32, second: f32) -> f32 {
    f32::from_bits(rounded(first) | rounded(second) << 16)
}

/// Writes the pairs row by row, `stride` apart. A transposed `matrix` needs as much room again in `spare`.
pub fn pack(matrix: Matrix, pairing: Pairing, (out, stride): (&mut [f32], usize), spare: &mut [f32]) {
    match pairing {
        _ if matrix.col_stride != 1 => {
            let (other, rows, cols) = match pairing {
                Pairing::Rows => (Pairing::Columns, matrix.rows.div_ceil(2), matrix.cols),
                Pairing::Columns => (Pairing::Rows, matrix.rows, matrix.cols.div_ceil(2)),
            };
            pack(matrix.transposed(), other, (spare, rows), &mut []);
            Matrix::new(&spare[..rows * cols], rows).transpose_into(out, stride);
        }
        Pairing::Columns => vectorized!(for (row, out) in (0..matrix.rows).zip(out.chunks_mut(stride)) {
            let (whole, last) = matrix.row(row).as_chunks();
            for (out, &[first, second]) in out.iter_mut().zip(whole) {
                *out = pair(first, second);
            }
            if let &[last] = last {
                out[whole.len()] = pair(last, 0.0);
            }
        }),
        Pairing::Rows => {
            vectorized!(for (row, out) in (0..matrix.rows).step_by(2).zip(out.chunks_mut(stride)) {
                let has_second = row + 1 < matrix.rows;
                let both = matrix.row(row).iter().zip(matrix.row(row + usize::from(has_second)));
                for (out, (&first, &second)) in out.iter_mut().zip(both) {
                    *out = pair(first, if has_second { second } else { 0.0 });
                }
            })
        }
    }
}
