//! A product as cuBLAS's manual defines it, from nothing but the call's own sizes, strides and transposes.

use anyhow::{Result, ensure};
use half::bf16;

use super::memory::Memory;
use crate::Precision;
use crate::cpu::Matrix;
use crate::cpu::product::new_product;
use crate::cuda::driver::{Address, Product};

/// A column-major matrix.
struct Columns {
    address: Address,
    rows: usize,
    cols: usize,
    ld: usize,
    precision: Precision,
}

impl Columns {
    fn column<'m>(&self, memory: &'m mut Memory, index: usize) -> Result<&'m mut [u8]> {
        ensure!(self.ld >= self.rows, "a leading dimension of {} is under {} rows", self.ld, self.rows);
        let size = self.precision.bytes();
        Ok(&mut memory.at(self.address, (index * self.ld + self.rows) * size)?[index * self.ld * size..])
    }

    /// Column after column.
    fn read(&self, memory: &mut Memory) -> Result<Vec<f32>> {
        let mut floats = Vec::with_capacity(self.rows * self.cols);
        for index in 0..self.cols {
            let bytes = &*self.column(memory, index)?;
            match self.precision {
                Precision::F32 => floats.extend_from_slice(bytemuck::cast_slice(bytes)),
                Precision::Bf16 => {
                    floats.extend(bytemuck::cast_slice::<_, bf16>(bytes).iter().map(|x| x.to_f32()))
                }
            }
        }
        Ok(floats)
    }

    fn write(&self, memory: &mut Memory, floats: &[f32]) -> Result<()> {
        for (index, column) in floats.chunks(self.rows).enumerate() {
            let bytes = self.column(memory, index)?;
            match self.precision {
                Precision::F32 => bytes.copy_from_slice(bytemuck::cast_slice(column)),
                Precision::Bf16 => {
                    bytemuck::cast_slice_mut(bytes)
                        .iter_mut()
                        .zip(column)
                        .for_each(|(out, &x)| *out = bf16::from_f32(x));
                }
            }
        }
        Ok(())
    }
}

pub fn multiply(memory: &mut Memory, Product { shape, alpha, a, b, c, d, bias }: Product) -> Result<()> {
    ensure!(shape.m > 0 && shape.n > 0 && shape.k > 0, "a product is empty");
    let stored = |address, (rows, cols), is_transposed, ld| {
        let (rows, cols) = if is_transposed { (cols, rows) } else { (rows, cols) };
        Columns { address, rows, cols, ld, precision: shape.input }
    };
    let a = stored(a, (shape.m, shape.k), shape.transposes_a, shape.lda);
    let b = stored(b, (shape.k, shape.n), shape.transposes_b, shape.ldb);
    let (a_floats, b_floats) = (a.read(memory)?, b.read(memory)?);
    // Columns read as rows are the transpose.
    let operand = |floats, rows, is_transposed| {
        let transpose = Matrix::new(floats, rows);
        if is_transposed { transpose } else { transpose.transposed() }
    };
    let (left, right) =
        (operand(&a_floats, a.rows, shape.transposes_a), operand(&b_floats, b.rows, shape.transposes_b));
    let mut sums = new_product(right.transposed(), left.transposed());
    sums.iter_mut().for_each(|sum| *sum *= alpha);

    let output =
        |address, cols| Columns { address, rows: shape.m, cols, ld: shape.ldd, precision: shape.output };
    for term in [c.map(|c| output(c, shape.n)), bias.map(|bias| output(bias, 1))].into_iter().flatten() {
        sums.iter_mut().zip(term.read(memory)?.iter().cycle()).for_each(|(sum, term)| *sum += term);
    }
    output(d, shape.n).write(memory, &sums)
}
