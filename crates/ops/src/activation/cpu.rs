use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use super::Activation;
use crate::cpu::Matrix;
use crate::cpu::math::{exp, polynomial};
use crate::cpu::{rows, vectorized};

const SQRT_2_OVER_PI: f32 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;

/// Every activation here is `x × gate(x)`.
trait Gate {
    /// The gate and its derivative.
    fn at(x: f32) -> (f32, f32);
}

struct Normal;
impl Gate for Normal {
    #[inline(always)]
    fn at(x: f32) -> (f32, f32) {
        // Abramowitz and Stegun's formula 7.1.26 for erfc, good to 1.5e-7.
        const ERFC: [f32; 6] = [1.061_405_4, -1.453_152_1, 1.421_413_8, -0.284_496_72, 0.254_829_6, 0.0];
        let bell = exp(-0.5 * x * x);
        let tail = 0.5 * bell * polynomial(ERFC, x.abs().mul_add(0.327_591_1 * FRAC_1_SQRT_2, 1.0).recip());
        (if x < 0.0 { tail } else { 1.0 - tail }, 0.5 * SQRT_2_OVER_PI * bell)
    }
}

struct Tanh;
impl Gate for Tanh {
    #[inline(always)]
    fn at(x: f32) -> (f32, f32) {
        // (1 + tanh u) / 2 is the logistic function of 2u.
        const LINEAR: f32 = 2.0 * SQRT_2_OVER_PI;
        const CUBIC: f32 = 0.044715 * LINEAR;
        let doubled = x * (x * x).mul_add(CUBIC, LINEAR);
        let gate = if doubled < -60.0 { 0.0 } else { (1.0 + exp(-doubled)).recip() };
        (gate, gate * (1.0 - gate) * (x * x).mul_add(3.0 * CUBIC, LINEAR))
    }
}

struct Step;
impl Gate for Step {
    #[inline(always)]
    fn at(x: f32) -> (f32, f32) {
        (if x > 0.0 { 1.0 } else { 0.0 }, 0.0)
    }
}

pub fn forward(activation: Activation, input: Matrix) -> Vec<f32> {
    fn run<G: Gate>(input: Matrix) -> Vec<f32> {
        rows::build(input.rows, input.cols, |index, row| {
            vectorized!(for (out, &x) in row.iter_mut().zip(input.row(index)) {
                *out = x * G::at(x).0;
            })
        })
    }
    match activation {
        Activation::Gelu => run::<Normal>(input),
        Activation::GeluTanh => run::<Tanh>(input),
        Activation::Relu => run::<Step>(input),
    }
}

pub fn backward(activation: Activation, input: Matrix, d_output: Matrix) -> Vec<f32> {
    fn run<G: Gate>(input: Matrix, d_output: Matrix) -> Vec<f32> {
        rows::build(input.rows, input.cols, |index, row| {
            vectorized!(for ((out, &x), d) in row.iter_mut().zip(input.row(index)).zip(d_output.row(index)) {
                let (gate, slope) = G::at(x);
                *out = d * x.mul_add(slope, gate);
            })
        })
    }
    match activation {
        Activation::Gelu => run::<Normal>(input, d_output),
        Activation::GeluTanh => run::<Tanh>(input, d_output),
        Activation::Relu => run::<Step>(input, d_output),
    }
}
