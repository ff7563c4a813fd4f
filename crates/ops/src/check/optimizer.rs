use std::convert::identity;

use anyhow::{Result, ensure};
use candle_core::{Tensor, Var};
use candle_nn::{AdamW, Optimizer as _, ParamsAdamW};

use super::{Case, Trial, doubles};
use crate::optimizer::{Hyperparameters, Optimizer, Rule};
use crate::{Gradients, Precision, Tape};

/// candle's AdamW is the reference. Coupled decay is the gradient of `decay × w² / 2`.
pub fn updates(trial: &mut Trial) -> Result<()> {
    let (rule, count) = (trial.variant(&[Rule::AdamW, Rule::Adam, Rule::RmsProp]), trial.size(1..40_000));
    let (rate, beta1, beta2, epsilon, weight_decay, scale) = (0.05, 0.8, 0.95, 1e-2, 0.3, 0.25);
    let (decoupled, coupled) = if rule == Rule::AdamW { (weight_decay, 0.0) } else { (0.0, weight_decay) };
    let mut case = Case::new(trial.device, [(1, count)], None, identity)?;
    let variable = Var::from_tensor(&case.double(0)?)?;
    let settings = ParamsAdamW { lr: rate, beta1, beta2, eps: epsilon, weight_decay: decoupled };
    let (mut adam, mut squares) = (AdamW::new(vec![variable.clone()], settings)?, variable.zeros_like()?);
    let mut optimizer = Optimizer::new(
        &case.layout,
        &mut case.weights,
        Hyperparameters { rule, beta1, beta2, epsilon, weight_decay },
    )?;
    let mut gradients = Gradients::zeros(&case.layout, trial.device)?;
    for _ in 0..4 {
        let gradient = trial.ids(count, 200).into_iter().map(|step| f64::from(step) / 128.0 - 0.75);
        let gradient = Tensor::from_iter(gradient, variable.device())?.unsqueeze(0)?;
        let mut tape = Tape::recording(&case.weights);
        let weights = case.stream(&mut tape, 0)?;
        tape.backward([(&weights, gradient.clone())], &mut gradients)?;
        optimizer.step(&mut case.weights, &mut gradients, rate, scale)?;

        let slope = ((gradient * scale)? + (variable.as_tensor() * coupled)?)?.detach();
        if rule == Rule::RmsProp {
            squares = ((squares * beta2)? + (slope.sqr()? * (1.0 - beta2))?)?;
            variable.set(&(variable.as_tensor() - ((slope * rate)? / (squares.sqrt()? + epsilon)?)?)?)?;
        } else {
            adam.backward_step(&(variable.as_tensor() * slope)?.sum_all()?)?;
        }
        let expected = doubles(&variable)?;
        trial.compare_at(Precision::F32, "the weights", &case.weights.read(case.params[0])?, &expected)?;
        trial.compare("the weights that operations read", &case.array(0)?.to_vec()?, &expected)?;
        ensure!(gradients.norm()? == 0.0, "the gradient is not left at zero");
    }
    Ok(())
}
