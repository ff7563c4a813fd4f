//! The CPU's bf16 kernel: the real instruction where there is one, and else its emulation.

use anyhow::Result;
use candle_core::{DType, Device, Tensor};

use super::{Trial, doubles, noise};
use crate::Precision;
use crate::cpu::Matrix;
use crate::cpu::bf16::Instruction;
use crate::cpu::product::{Mode, product_in_bf16};

/// The reference rounds its operands too, so only the sums may differ.
pub fn products(trial: &mut Trial) -> Result<()> {
    let sizes = [[1..20, 1..9, 1..70], [200..450, 30..90, 100..300], [30..60, 1100..2500, 60..140]];
    let [rows, depth, cols] = sizes[trial.seed as usize % 3].clone().map(|range| trial.size(range));
    let (flips_left, flips_right) =
        trial.variant(&[(false, false), (false, true), (true, false), (true, true)]);
    let mode = if trial.seed % 8 < 4 { Mode::Replace } else { Mode::Add };
    let (left, right, mut out) = (noise(1, rows * depth), noise(2, depth * cols), noise(3, rows * cols));
    let operand = |floats, rows: usize, cols: usize, is_flipped| {
        let stored = if is_flipped { (cols, rows) } else { (rows, cols) };
        let matrix = Matrix::new(floats, stored.1);
        let rounded =
            Tensor::from_slice(floats, stored, &Device::Cpu)?.to_dtype(DType::BF16)?.to_dtype(DType::F64)?;
        anyhow::Ok(if is_flipped { (matrix.transposed(), rounded.t()?) } else { (matrix, rounded) })
    };
    let (left, right) =
        (operand(&left, rows, depth, flips_left)?, operand(&right, depth, cols, flips_right)?);
    let mut expected = doubles(&left.1.matmul(&right.1)?)?;
    if mode == Mode::Add {
        expected.iter_mut().zip(&out).for_each(|(sum, &earlier)| *sum += f64::from(earlier));
    }
    product_in_bf16(
        Instruction::native().unwrap_or(Instruction::EMULATED),
        &mut out,
        (left.0, right.0),
        mode,
    );
    trial.compare_at(Precision::F32, "the product", &out, &expected)
}
