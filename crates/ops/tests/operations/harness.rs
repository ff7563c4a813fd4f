use candle_core::{DType, Device, Result, Tensor, Var};
use rlhf_ops::embedding::embed;
use rlhf_ops::{Gradients, Layout, Param, Tape, Value, Weights};
pub use rlhf_tests::seeded;

/// Scattered numbers in `[-1, 1]`, different for each `salt`.
pub fn noise(salt: usize, count: usize) -> Vec<f32> {
    (0..count)
        .map(|index| (((index + 1) as f64 * 12.9898 + salt as f64 * 78.233).sin() * 437.585).sin() as f32)
        .collect()
}

pub fn doubles(tensor: &Tensor) -> Vec<f64> {
    tensor.to_dtype(DType::F64).unwrap().flatten_all().unwrap().to_vec1().unwrap()
}

#[track_caller]
pub fn assert_close(what: &str, actual: &[f32], expected: &[f64]) {
    assert_eq!(actual.len(), expected.len(), "{what}");
    let scale = expected.iter().fold(1f64, |largest, x| largest.max(x.abs()));
    for (index, (&actual, expected)) in actual.iter().zip(expected).enumerate() {
        assert!(
            (f64::from(actual) - expected).abs() <= 2e-5 * scale,
            "{what}[{index}]: {actual} for {expected}"
        );
    }
}

/// Noisy parameters of the given shapes. An operation's inputs are parameters too, so that their
/// gradients can be read.
pub struct Case<const N: usize> {
    pub layout: Layout,
    pub weights: Weights,
    pub params: [Param; N],
    all_rows: Vec<u32>,
}

impl<const N: usize> Case<N> {
    pub fn new(shapes: [(usize, usize); N], spread: f32) -> Self {
        Self::with_frozen(shapes, spread, None)
    }

    pub fn with_frozen(shapes: [(usize, usize); N], spread: f32, frozen: Option<usize>) -> Self {
        let mut layout = Layout::default();
        let params: [Param; N] = std::array::from_fn(|index| {
            layout.add(
                format!("parameter {index}"),
                &[shapes[index].0, shapes[index].1],
                frozen != Some(index),
            )
        });
        let mut weights = Weights::zeros(&layout);
        for (salt, param) in params.into_iter().enumerate() {
            let values: Vec<f32> = noise(salt, param.rows * param.cols).iter().map(|x| x * spread).collect();
            weights.get_mut(param).copy_from_slice(&values);
        }
        let all_rows = (0..params.iter().map(|param| param.rows as u32).max().unwrap()).collect();
        Self { layout, weights, params, all_rows }
    }

    pub fn input<'a>(&'a self, tape: &mut Tape<'a>, index: usize) -> Value {
        let param = self.params[index];
        embed(tape, [(param, &self.all_rows[..param.rows])]).unwrap()
    }

    pub fn double(&self, index: usize) -> Tensor {
        self.weights.tensor(self.params[index]).unwrap().to_dtype(DType::F64).unwrap()
    }

    /// Compares outputs, and gradients under a noisy seed. Two passes show that gradients add up.
    #[track_caller]
    pub fn check<'a>(
        &'a self,
        fused: impl Fn(&mut Tape<'a>) -> Result<Value>,
        reference: impl Fn([&Tensor; N]) -> Result<Tensor>,
    ) {
        let variables: [Var; N] = std::array::from_fn(|index| Var::from_tensor(&self.double(index)).unwrap());
        let expected = reference(variables.each_ref().map(Var::as_tensor)).unwrap();
        let seed =
            Tensor::from_vec(noise(99, expected.elem_count()), expected.shape(), &Device::Cpu).unwrap();
        let twice = (&expected * seed.to_dtype(DType::F64).unwrap()).unwrap().affine(2.0, 0.0).unwrap();
        let expected_gradients = twice.sum_all().unwrap().backward().unwrap();

        let mut gradients = Gradients::zeros(&self.layout);
        for _ in 0..2 {
            let mut tape = Tape::recording(&self.weights);
            let output = fused(&mut tape).unwrap();
            assert_close(
                "output",
                &output.tensor().flatten_all().unwrap().to_vec1().unwrap(),
                &doubles(&expected),
            );
            tape.backward([(&output, seed.clone())], &mut gradients).unwrap();
        }
        for (entry, variable) in self.layout.entries().iter().zip(&variables) {
            if let Some(gradient) = gradients.get(entry.param) {
                assert_close(&entry.name, gradient, &doubles(expected_gradients.get(variable).unwrap()));
            }
        }
    }
}
