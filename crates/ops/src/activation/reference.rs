//! The activations in stock candle, spelled out because its own GELU gradients use rounded constants.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI};

use candle_core::{Result, Tensor};

use super::Activation;

pub fn activate(activation: Activation, input: &Tensor) -> Result<Tensor> {
    let signed_gate = match activation {
        Activation::Gelu => (input * FRAC_1_SQRT_2)?.erf()?,
        Activation::GeluTanh => ((input + (input.sqr()? * input)? * 0.044715)? * FRAC_2_PI.sqrt())?.tanh()?,
        Activation::Silu => (input * 0.5)?.tanh()?,
        Activation::Tanh => return input.tanh(),
        Activation::Relu => return input.relu(),
    };
    input * signed_gate.affine(0.5, 0.5)?
}
