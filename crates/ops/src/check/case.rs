use anyhow::Result;
use candle_core::{DType, Tensor, Var};
use half::bf16;
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64Mcg;

use super::Trial;
use crate::embedding::embed;
use crate::{Array, Device, Gradients, Layout, Param, Precision, Tape, Value, Weights};

/// Scattered numbers between -1 and 1, different for each `salt`.
pub fn noise(salt: usize, count: usize) -> Vec<f32> {
    let mut random = Pcg64Mcg::seed_from_u64(salt as u64);
    (0..count).map(|_| random.random_range(-1.0..1.0)).collect()
}

pub fn doubles(tensor: &Tensor) -> Result<Vec<f64>> {
    Ok(tensor.to_dtype(DType::F64)?.flatten_all()?.to_vec1()?)
}

/// So that a device and the reference start from the same numbers.
fn representable(device: Device, number: f32) -> f32 {
    if device.precision() == Precision::Bf16 { bf16::from_f32(number).into() } else { number }
}

/// Noisy parameters of the given shapes. An operation's inputs are parameters too, so that their
/// gradients can be read.
pub struct Case<const N: usize> {
    pub layout: Layout,
    pub weights: Weights,
    pub params: [Param; N],
}

impl<const N: usize> Case<N> {
    /// All are trained but the one at `frozen`, and hold `shape` of numbers between -1 and 1.
    pub fn new(
        device: Device,
        sizes: [(usize, usize); N],
        frozen: Option<usize>,
        shape: impl Fn(f32) -> f32,
    ) -> Result<Self> {
        let mut layout = Layout::default();
        let params: [Param; N] = std::array::from_fn(|index| {
            let (rows, cols) = sizes[index];
            layout.add(
                format!("the gradient of input {index} ({rows} × {cols})"),
                &[rows, cols],
                frozen != Some(index),
            )
        });
        let mut weights = Weights::zeros(&layout, device)?;
        for (salt, param) in params.into_iter().enumerate() {
            weights.fill(param, |floats| {
                let numbers = noise(salt, floats.len());
                floats.iter_mut().zip(numbers).for_each(|(out, x)| *out = representable(device, shape(x)));
                Ok(())
            })?;
        }
        Ok(Self { layout, weights, params })
    }

    /// In f32, as a residual stream is.
    pub fn stream(&self, tape: &mut Tape, index: usize) -> Result<Value> {
        let param = self.params[index];
        embed(tape, [(param, &Vec::from_iter(0..param.rows as u32))])
    }

    /// At the device's precision.
    pub fn input(&self, tape: &mut Tape, index: usize) -> Result<Value> {
        let stream = self.stream(tape, index)?;
        Ok(Value { array: stream.array.narrowed()?, ..stream })
    }

    pub fn array(&self, index: usize) -> Result<Array> {
        Ok(self.input(&mut Tape::inference(&self.weights), index)?.array)
    }

    pub fn double(&self, index: usize) -> Result<Tensor> {
        let param = self.params[index];
        let floats = Tensor::from_slice(
            &self.weights.read(param)?,
            (param.rows, param.cols),
            &candle_core::Device::Cpu,
        )?;
        Ok(floats.to_dtype(DType::F64)?)
    }

    /// Compares outputs, and gradients under a noisy seed. Two passes show that gradients add up.
    pub(super) fn check(
        &self,
        trial: &mut Trial,
        fused: impl Fn(&mut Tape) -> Result<Value>,
        reference: impl Fn([&Tensor; N]) -> candle_core::Result<Tensor>,
    ) -> Result<()> {
        let variables =
            (0..N).map(|index| Ok(Var::from_tensor(&self.double(index)?)?)).collect::<Result<Vec<_>>>()?;
        let expected = reference(std::array::from_fn(|index| variables[index].as_tensor()))?;
        let seed =
            noise(99, expected.elem_count()).into_iter().map(|x| f64::from(representable(trial.device, x)));
        let seed = Tensor::from_iter(seed, expected.device())?.reshape(expected.shape())?;
        let expected_gradients = ((&expected * &seed)? * 2.0)?.sum_all()?.backward()?;

        let mut gradients = Gradients::zeros(&self.layout, trial.device)?;
        for _ in 0..2 {
            let mut tape = Tape::recording(&self.weights);
            let output = fused(&mut tape)?;
            trial.compare(
                &format!("the output {:?}", expected.shape()),
                &output.array.to_vec()?,
                &doubles(&expected)?,
            )?;
            tape.backward([(&output, seed.clone())], &mut gradients)?;
        }
        let mut squares = 0.0;
        for (entry, variable) in self.layout.entries().iter().zip(&variables) {
            let gradient = gradients.read(entry.param)?;
            let expected =
                expected_gradients.get(variable).cloned().map_or_else(|| variable.zeros_like(), Ok)?;
            if let Some(gradient) = gradient {
                trial.compare(&entry.name, &gradient, &doubles(&expected)?)?;
                squares += gradient.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>();
            }
        }
        // The padding between parameters has to stay zero.
        trial.compare_at(
            Precision::F32,
            "the norm of all gradients",
            &[gradients.norm()? as f32],
            &[squares.sqrt()],
        )
    }
}
