use candle_core::{DType, Device, Tensor, Var};
use candle_nn::{AdamW, Optimizer as _, ParamsAdamW};
use rlhf_ops::Gradients;
use rlhf_ops::optimizer::{Hyperparameters, Optimizer, Rule};

use crate::harness::{Case, assert_close, doubles, noise};

const COUNT: usize = 40_001;

/// candle's AdamW is the reference. Adam's coupled decay is the gradient of `decay × w² / 2`.
#[test]
fn updates_match_the_reference_and_zero_the_gradient() {
    for (rule, decoupled, coupled) in [(Rule::AdamW, 0.3, 0.0), (Rule::Adam, 0.0, 0.3)] {
        let (rate, beta1, beta2, epsilon, scale) = (0.05, 0.8, 0.95, 1e-2, 0.25);
        let mut case = Case::new([(1, COUNT)], 1.0);
        let [param] = case.params;
        let variable = Var::from_tensor(&case.double(0)).unwrap();
        let settings = ParamsAdamW { lr: rate, beta1, beta2, eps: epsilon, weight_decay: decoupled };
        let mut reference = AdamW::new(vec![variable.clone()], settings).unwrap();
        let mut optimizer =
            Optimizer::new(&case.layout, Hyperparameters { rule, beta1, beta2, epsilon, weight_decay: 0.3 });
        let mut gradients = Gradients::zeros(&case.layout);
        for step in 1..=5 {
            let gradient = noise(step, COUNT);
            gradients.get_mut(param).unwrap().copy_from_slice(&gradient);
            let gradient =
                Tensor::from_vec(gradient, (1, COUNT), &Device::Cpu).unwrap().to_dtype(DType::F64).unwrap();
            let norm = doubles(&gradient).iter().map(|x| x * x).sum::<f64>().sqrt();
            assert_close("norm", &[gradients.norm() as f32], &[norm]);

            optimizer.step(&mut case.weights, &mut gradients, rate, scale);
            let slope = (gradient * scale).unwrap() + (variable.as_tensor() * (coupled / 2.0)).unwrap();
            reference.backward_step(&(variable.as_tensor() * slope).unwrap().sum_all().unwrap()).unwrap();
            assert_close("weights", case.weights.get(param), &doubles(&variable));
            assert_eq!(gradients.norm(), 0.0);
        }
    }
}
