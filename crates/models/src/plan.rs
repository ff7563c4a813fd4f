//! Lays out a model's parameters as a family declares them, deciding which are trained.

use anyhow::{Result, ensure};
use rlhf_ops::linear::{Linear, Stored};
use rlhf_ops::norm::Norm;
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
    /// A tensor's name, and another that checkpoints have for it. Where one has both, they must be equal.
    pub aliases: Vec<(String, String)>,
    /// Tensors that a checkpoint may have only if they are zero.
    pub zeros: Vec<&'static str>,
    trained: Trained,
    /// Whether the parameters now being declared learn.
    learning: bool,
}

impl Plan {
    /// Starts at the embeddings.
    pub fn new(trained: Trained) -> Self {
        Self {
            layout: Layout::default(),
            fresh: Vec::new(),
            aliases: Vec::new(),
            zeros: Vec::new(),
            trained,
            learning: trained == Trained::All,
        }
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

    /// An encoder's layers. Those of an encoder that feeds a decoder learn only when the embeddings do.
    pub fn stack_layers<T>(
        &mut self,
        count: usize,
        is_body: bool,
        mut declare: impl FnMut(&mut Self, usize) -> T,
    ) -> Result<Vec<T>> {
        ensure!((1..=1024).contains(&count), "its encoder has {count} layers; the limit is 1 to 1,024");
        if is_body {
            self.layers(count, declare)
        } else {
            Ok((0..count).map(|index| declare(self, index)).collect())
        }
    }

    /// A `weight` with no bias.
    pub fn table(&mut self, name: &str, rows: usize, width: usize) -> Param {
        self.layout.add(format!("{name}.weight"), &[rows, width], self.learning)
    }

    /// A table that checkpoints may store under any of the names that share it.
    pub fn shared_table<'a>(
        &mut self,
        name: &str,
        others: impl IntoIterator<Item = &'a str>,
        rows: usize,
        width: usize,
    ) -> Param {
        self.aliases
            .extend(others.into_iter().map(|other| (format!("{name}.weight"), format!("{other}.weight"))));
        self.table(name, rows, width)
    }

    fn vector(&mut self, name: &str, part: &str, width: usize) -> Param {
        self.layout.add(format!("{name}.{part}"), &[width], self.learning)
    }

    pub fn rms_norm(&mut self, name: &str, width: usize, epsilon: f32) -> Norm {
        Norm { scale: self.vector(name, "weight", width), shift: None, epsilon }
    }

    pub fn layer_norm(&mut self, name: &str, width: usize, epsilon: f32) -> Norm {
        Norm {
            scale: self.vector(name, "weight", width),
            shift: Some(self.vector(name, "bias", width)),
            epsilon,
        }
    }

    /// GPT-2's kind of linear layer.
    pub fn conv1d(&mut self, name: &str, inputs: usize, outputs: usize) -> Linear {
        let weight = self.table(name, inputs, outputs);
        Linear { weight, bias: Some(self.vector(name, "bias", outputs)), stored: Stored::InOut }
    }

    pub fn linear(&mut self, name: &str, inputs: usize, outputs: usize, has_bias: bool) -> Linear {
        self.stacked_linear(&[(name.into(), outputs)], inputs, has_bias)
    }

    /// Several layers on one input, each with its name and outputs, run as one whose outputs lie side by side.
    pub fn stacked_linear(&mut self, layers: &[(String, usize)], inputs: usize, has_bias: bool) -> Linear {
        let mut stack = |part, inputs: &[usize]| {
            let tensors = layers
                .iter()
                .map(|(name, outputs)| (format!("{name}.{part}"), [&[*outputs], inputs].concat()));
            self.layout.add_stacked(tensors, self.learning)
        };
        Linear {
            weight: stack("weight", &[inputs]),
            bias: has_bias.then(|| stack("bias", &[])),
            stored: Stored::OutIn,
        }
    }

    /// A layer of a head that the checkpoint need not have.
    pub fn new_linear(&mut self, name: &str, inputs: usize, outputs: usize, fresh: Fresh) -> Linear {
        let linear = self.linear(name, inputs, outputs, true);
        self.fresh.extend([linear.weight].into_iter().chain(linear.bias).map(|param| (param, fresh)));
        linear
    }
}
