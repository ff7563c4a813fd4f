//! Lays out a model's parameters as a family declares them, deciding which are trained.

use anyhow::{Result, ensure};
use rlhf_ops::linear::{Linear, Stored};
use rlhf_ops::norm::LayerNorm;
use rlhf_ops::{Layout, Param};

/// Which weights learn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Trained {
    All,
    /// This many top layers and what follows them. A head tied to the embeddings stays frozen with them.
    Top(usize),
    Nothing,
}

/// How a parameter starts when the checkpoint does not have it.
#[derive(Clone, Copy, Debug)]
pub enum Fresh {
    Zero,
    /// Uniform between minus and plus this bound.
    Uniform(f32),
}

pub struct Plan {
    pub layout: Layout,
    /// The only parameters that a checkpoint may lack.
    pub fresh: Vec<(Param, Fresh)>,
    trained: Trained,
    /// Whether the parameters now being declared learn.
    learning: bool,
}

impl Plan {
    /// Starts at the embeddings.
    pub fn new(trained: Trained) -> Self {
        Self { layout: Layout::default(), fresh: Vec::new(), trained, learning: trained == Trained::All }
    }

    /// Declares `count` layers from the bottom up. What is declared afterwards lies above them.
    pub fn layers<T>(
        &mut self,
        count: usize,
        mut declare: impl FnMut(&mut Self, usize) -> T,
    ) -> Result<Vec<T>> {
        let first_trained = match self.trained {
            Trained::All => 0,
            Trained::Top(top) => {
                ensure!(top <= count, "--unfrozen-layers is {top}, but the model has only {count} layers");
                count - top
            }
            Trained::Nothing => count,
        };
        let layer = |index| {
            self.learning = index >= first_trained;
            declare(self, index)
        };
        let layers = (0..count).map(layer).collect();
        self.learning = self.trained != Trained::Nothing;
        Ok(layers)
    }

    /// A `weight` with no bias.
    pub fn table(&mut self, name: &str, rows: usize, width: usize) -> Param {
        self.layout.add(format!("{name}.weight"), &[rows, width], self.learning)
    }

    pub fn layer_norm(&mut self, name: &str, width: usize, epsilon: f32) -> LayerNorm {
        let mut vector = |part| self.layout.add(format!("{name}.{part}"), &[width], self.learning);
        LayerNorm { scale: vector("weight"), shift: vector("bias"), epsilon }
    }

    pub fn linear(&mut self, name: &str, stored: Stored, inputs: usize, outputs: usize) -> Linear {
        let weight = match stored {
            Stored::InOut => self.table(name, inputs, outputs),
            Stored::OutIn => self.table(name, outputs, inputs),
        };
        Linear {
            weight,
            bias: Some(self.layout.add(format!("{name}.bias"), &[outputs], self.learning)),
            stored,
        }
    }

    /// Several `[out, in]` layers on one input, run as one whose outputs lie side by side.
    pub fn stacked_linear(&mut self, names: &[String], inputs: usize, outputs: usize) -> Linear {
        let mut stack = |part, shape: &[usize]| {
            self.layout.add_stacked(names.iter().map(|name| format!("{name}.{part}")), shape, self.learning)
        };
        let weight = stack("weight", &[outputs, inputs]);
        Linear { weight, bias: Some(stack("bias", &[outputs])), stored: Stored::OutIn }
    }

    /// A layer of a head that the checkpoint need not have.
    pub fn new_linear(&mut self, name: &str, inputs: usize, outputs: usize, fresh: Fresh) -> Linear {
        let linear = self.linear(name, Stored::OutIn, inputs, outputs);
        self.fresh.extend([linear.weight].into_iter().chain(linear.bias).map(|param| (param, fresh)));
        linear
    }
}
