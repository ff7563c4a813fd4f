//! A low-rank adapter (LoRA): adds `scale × input × downᵀ × upᵀ` to some columns of a linear layer's output.
//!
//! It runs inside [`Linear`](crate::linear::Linear), in place on that layer's output and input gradient.

mod cpu;
mod cuda;
pub(crate) mod reference;

use std::ops::Range;

use anyhow::Result;

use crate::device::on_device;
use crate::{Array, Gradients, Param, Weights, flops};

#[derive(Clone, Copy, Debug)]
pub struct Adapter {
    /// `[rank, in]`.
    pub down: Param,
    /// `[out, rank]`.
    pub up: Param,
    pub scale: f32,
    /// Where its columns begin, in a layer that stands for several.
    pub first_output: usize,
}

impl Adapter {
    fn outputs(self) -> Range<usize> {
        self.first_output..self.first_output + self.up.rows
    }

    fn count_products(self, input: &Array, products: usize) {
        flops::count(products * input.rows() * self.down.rows * (self.down.cols + self.up.rows));
    }

    /// Gives `scale × input × downᵀ`, which the backward pass needs.
    pub(crate) fn forward(self, weights: &Weights, input: &Array, output: &mut Array) -> Result<Array> {
        self.count_products(input, 1);
        Ok(on_device!(weights.device(), forward(self, weights, input, output)))
    }

    /// The arrays are the input, what [`Self::forward`] gave, and the output's gradient.
    pub(crate) fn backward(
        self,
        weights: &Weights,
        arrays: [&Array; 3],
        d_input: Option<&mut Array>,
        gradients: &mut Gradients,
    ) -> Result<()> {
        self.count_products(arrays[0], 2);
        on_device!(weights.device(), backward(self, weights, arrays, d_input, gradients));
        Ok(())
    }
}
