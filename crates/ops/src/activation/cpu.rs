use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use super::Activation;
use crate::Array;
use crate::cpu::Matrix;
use crate::cpu::math::{exp, polynomial};
use crate::cpu::{rows, vectorized};

const SQRT_2_OVER_PI: f32 = FRAC_2_SQRT_PI * FRAC_1_SQRT_2;

trait Curve {
    /// The value and its derivative.
    fn at(x: f32) -> (f32, f32);
}

/// `x` times a gate, given the gate and its derivative.
#[inline(always)]
fn times(x: f32, (gate, slope): (f32, f32)) -> (f32, f32) {
    (x * gate, x.mul_add(slope, gate))
}

/// With its derivative.
#[inline(always)]
fn logistic(x: f32) -> (f32, f32) {
    let value = if x < -60.0 { 0.0 } else { (1.0 + exp(-x)).recip() };
    (value, value * (1.0 - value))
}

struct Gelu;
impl Curve for Gelu {
    #[inline(always)]
    fn at(x: f32) -> (f32, f32) {
        // Abramowitz and Stegun's formula 7.1.26 for erfc, good to 1.5e-7.
        const ERFC: [f32; 6] = [1.061_405_4, -1.453_152_1, 1.421_413_8, -0.284_496_72, 0.254_829_6, 0.0];
        let bell = exp(-0.5 * x * x);
        let tail = 0.5 * bell * polynomial(ERFC, x.abs().mul_add(0.327_591_1 * FRAC_1_SQRT_2, 1.0).recip());
        times(x, (if x < 0.0 { tail } else { 1.0 - tail }, 0.5 * SQRT_2_OVER_PI * bell))
    }
}

struct GeluTanh;
impl Curve for GeluTanh {
    #[inline(always)]
    fn at(x: f32) -> (f32, f32) {
        // (1 + tanh u) / 2 is the logistic function of 2u.
        const LINEAR: f32 = 2.0 * SQRT_2_OVER_PI;
        const CUBIC: f32 = 0.044715 * LINEAR;
        let (gate, slope) = logistic(x * (x * x).mul_add(CUBIC, LINEAR));
        times(x, (gate, slope * (x * x).mul_add(3.0 * CUBIC, LINEAR)))
    }
}

struct Relu;
impl Curve for Relu {
    #[inline(always)]
    fn at(x: f32) -> (f32, f32) {
        times(x, (if x > 0.0 { 1.0 } else { 0.0 }, 0.0))
    }
}

struct Silu;
impl Curve for Silu {
    #[inline(always)]
    fn at(x: f32) -> (f32, f32) {
        times(x, logistic(x))
    }
}

struct Tanh;
impl Curve for Tanh {
    #[inline(always)]
    fn at(x: f32) -> (f32, f32) {
        let (value, slope) = logistic(2.0 * x);
        (value.mul_add(2.0, -1.0), 4.0 * slope)
    }
}

macro_rules! with_curve {
    ($activation:expr, $function:ident($($argument:expr),*)) => {
        match $activation {
            Activation::Gelu => $function::<Gelu>($($argument),*),
            Activation::GeluTanh => $function::<GeluTanh>($($argument),*),
            Activation::Tanh => $function::<Tanh>($($argument),*),
            Activation::Relu => $function::<Relu>($($argument),*),
            Activation::Silu => $function::<Silu>($($argument),*),
        }
    };
}

pub fn forward(activation: Activation, input: &Array, width: usize) -> Array {
    fn run<C: Curve>(input: Matrix, width: usize) -> Array {
        rows::array(input.rows, width, |index, row| {
            let (inputs, factors) = input.row(index).split_at(width);
            vectorized!({
                for (out, &x) in row.iter_mut().zip(inputs) {
                    *out = C::at(x).0;
                }
                for (out, factor) in row.iter_mut().zip(factors) {
                    *out *= factor;
                }
            })
        })
    }
    with_curve!(activation, run(input.matrix(), width))
}

pub fn backward(activation: Activation, input: &Array, d_output: &Array) -> Array {
    fn run<C: Curve>(input: Matrix, d_output: Matrix) -> Array {
        rows::array(input.rows, input.cols, |index, row| {
            let (inputs, factors) = input.row(index).split_at(d_output.cols);
            let (d_inputs, d_factors) = row.split_at_mut(d_output.cols);
            let each = d_inputs.iter_mut().zip(inputs).zip(d_output.row(index));
            vectorized!(if factors.is_empty() {
                for ((d_input, &x), d) in each {
                    *d_input = d * C::at(x).1;
                }
            } else {
                for (((d_input, &x), d), (d_factor, factor)) in each.zip(d_factors.iter_mut().zip(factors)) {
                    let (value, slope) = C::at(x);
                    (*d_input, *d_factor) = (d * factor * slope, d * value);
                }
            })
        })
    }
    with_curve!(activation, run(input.matrix(), d_output.matrix()))
}
