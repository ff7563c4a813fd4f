//! Branch-free arithmetic that the compiler vectorizes inside `vectorized!`.

use std::f32::consts::LOG2_E;

/// Below this `exp` gives zero, since subnormal probabilities would slow every product that reads them.
const EXP_FLOOR: f32 = -60.0;

/// `e^x` to within two units in the last place, for `x` up to 88.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    // Adding 1.5 × 2^23 rounds to an integer and leaves it in the low bits.
    const ROUNDER: f32 = 12_582_912.0;
    const LN_2_HIGH: f32 = 355.0 / 512.0;
    const LN_2_LOW: f32 = -2.121_944_4e-4;
    const TAYLOR: [f32; 8] = [1.0 / 5040.0, 1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];

    let clamped = x.clamp(EXP_FLOOR, 88.0);
    let rounded = clamped.mul_add(LOG2_E, ROUNDER);
    let exponent = rounded - ROUNDER;
    let remainder = exponent.mul_add(-LN_2_LOW, exponent.mul_add(-LN_2_HIGH, clamped));
    let power_of_two = f32::from_bits((rounded.to_bits() << 23).wrapping_add(1f32.to_bits()));
    if x < EXP_FLOOR { 0.0 } else { polynomial(TAYLOR, remainder) * power_of_two }
}

/// Coefficients run from the highest power down.
#[inline(always)]
pub fn polynomial<const N: usize>(coefficients: [f32; N], x: f32) -> f32 {
    coefficients[1..].iter().fold(coefficients[0], |sum, &next| sum.mul_add(x, next))
}

/// Adds in vector lanes. The order is fixed at compile time, so the result repeats.
#[inline(always)]
pub fn sum(terms: impl Iterator<Item = f32>) -> f32 {
    let mut total = 0f32;
    for term in terms {
        total = total.algebraic_add(term);
    }
    total
}

/// Unlike `f32::max`, this is one instruction. A NaN in `next` is passed over.
#[inline(always)]
pub fn larger(best: f32, next: f32) -> f32 {
    if next > best { next } else { best }
}

#[inline(always)]
pub fn max(values: &[f32]) -> f32 {
    let (blocks, rest) = values.as_chunks::<32>();
    let mut lanes = [f32::NEG_INFINITY; 32];
    for block in blocks {
        for (lane, &value) in lanes.iter_mut().zip(block) {
            *lane = larger(*lane, value);
        }
    }
    lanes.iter().chain(rest).copied().fold(f32::NEG_INFINITY, larger)
}

#[inline(always)]
pub fn add(total: &mut [f32], term: &[f32]) {
    for (total, term) in total.iter_mut().zip(term) {
        *total += term;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exp_is_accurate_over_its_range() {
        for x in (-6000..8800).map(|hundredths| hundredths as f32 / 100.0) {
            let exact = f64::from(x).exp();
            assert!((f64::from(exp(x)) / exact - 1.0).abs() < 2.0 * f64::from(f32::EPSILON), "at {x}");
        }
    }

    #[test]
    fn exp_zeroes_a_masked_score_and_keeps_a_nan() {
        assert_eq!(exp(f32::NEG_INFINITY), 0.0);
        assert!(exp(f32::NAN).is_nan());
    }
}
