//! Row-major products as cuBLAS's column-major ones: `outᵀ = rightᵀ × leftᵀ`.

use anyhow::Result;

use super::driver::{Command, Product, ProductShape};
use super::{Gpu, View};

#[derive(Clone, Copy)]
pub struct Operand<'a> {
    view: View<'a>,
    is_transposed: bool,
}

impl<'a> From<View<'a>> for Operand<'a> {
    fn from(view: View<'a>) -> Self {
        Self { view, is_transposed: false }
    }
}

impl<'a> View<'a> {
    pub fn transposed(self) -> Operand<'a> {
        Operand::from(self).transposed()
    }
}

impl Operand<'_> {
    pub fn transposed(self) -> Self {
        Self { is_transposed: !self.is_transposed, ..self }
    }

    fn shape(self) -> (usize, usize) {
        let (rows, cols) = (self.view.rows(), self.view.cols());
        if self.is_transposed { (cols, rows) } else { (rows, cols) }
    }
}

/// `out = left × right + onto + bias`, summed in f32. `onto` may be `out` itself.
pub fn product<'a>(
    gpu: &Gpu,
    out: View,
    (left, right): (impl Into<Operand<'a>>, impl Into<Operand<'a>>),
    onto: Option<View>,
    bias: Option<View>,
) -> Result<()> {
    multiply(gpu, out, 1.0, (left.into(), right.into()), onto, bias)
}

/// `out = scale × left × right`.
pub fn scaled_product<'a>(
    gpu: &Gpu,
    out: View,
    scale: f32,
    (left, right): (impl Into<Operand<'a>>, impl Into<Operand<'a>>),
) -> Result<()> {
    multiply(gpu, out, scale, (left.into(), right.into()), None, None)
}

fn multiply(
    gpu: &Gpu,
    out: View,
    alpha: f32,
    (left, right): (Operand, Operand),
    onto: Option<View>,
    bias: Option<View>,
) -> Result<()> {
    let ((rows, depth), (right_depth, cols)) = (left.shape(), right.shape());
    assert_eq!((rows, depth, cols), (out.rows(), right_depth, out.cols()));
    assert_eq!(left.view.precision(), right.view.precision());
    assert!(
        [onto, bias].iter().flatten().all(|term| (term.cols(), term.precision()) == (cols, out.precision()))
    );
    assert!(onto.is_none_or(|onto| (onto.rows(), onto.stride) == (rows, out.stride)));
    // A batch with no rows adds nothing to a gradient.
    if rows == 0 || (depth == 0 && onto.is_some_and(|onto| onto.address == out.address)) {
        return Ok(());
    }
    let shape = ProductShape {
        m: cols,
        n: rows,
        k: depth,
        transposes_a: right.is_transposed,
        transposes_b: left.is_transposed,
        lda: right.view.stride,
        ldb: left.view.stride,
        ldd: out.stride,
        input: left.view.precision(),
        output: out.precision(),
    };
    gpu.run(Command::Product(Product {
        shape,
        alpha,
        a: right.view.address,
        b: left.view.address,
        c: onto.map(|onto| onto.address),
        d: out.address,
        bias: bias.map(|bias| bias.address),
    }))
}
