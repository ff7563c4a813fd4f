//! Lays out a model's parameters as a family declares them, deciding which are trained.

use anyhow::{Result, ensure};
use rlhf_ops::adapter::Adapter;
use rlhf_ops::linear::{Linear, Stored};
use rlhf_ops::norm::Norm;
use rlhf_ops::{Entry, Layout, Param};

use crate::lora::{Adapted, Lora, tensor_names};

/// Which weights learn or, with adapters, which layers have them.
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

impl Fresh {
    /// As PyTorch starts a linear layer.
    pub fn for_inputs(inputs: usize) -> Self {
        Self::Uniform((inputs as f32).sqrt().recip())
    }
}

pub struct Plan {
    pub layout: Layout,
    /// The only parameters that a checkpoint may lack.
    pub fresh: Vec<(Param, Fresh)>,
    /// A tensor's name, and another that checkpoints have for it. Where one has both, they must be equal.
    pub aliases: Vec<(String, String)>,
    /// Tensors that a checkpoint may have only if they are zero.
    pub zeros: Vec<&'static str>,
    pub trained: Trained,
    pub lora: Option<Lora>,
    pub adapted: Vec<Adapted>,
    /// The layers that could have an adapter.
    pub adaptable: Vec<String>,
    /// Whether what is now being declared learns, itself or through adapters.
    learning: bool,
}

impl Plan {
    /// Starts at the embeddings.
    pub fn new(trained: Trained, lora: Option<Lora>) -> Self {
        Self {
            layout: Layout::default(),
            fresh: Vec::new(),
            aliases: Vec::new(),
            zeros: Vec::new(),
            trained,
            lora,
            adapted: Vec::new(),
            adaptable: Vec::new(),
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

    fn trains_weights(&self) -> bool {
        self.learning && self.lora.is_none()
    }

    /// A `weight` with no bias.
    pub fn table(&mut self, name: &str, rows: usize, width: usize) -> Param {
        self.layout.add(format!("{name}.weight"), &[rows, width], self.trains_weights())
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
        self.layout.add(format!("{name}.{part}"), &[width], self.trains_weights())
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
        let linear = Linear::new(weight, Some(self.vector(name, "bias", outputs)), Stored::InOut);
        self.adapt(linear, &[(name.into(), outputs)], inputs)
    }

    pub fn linear(&mut self, name: &str, inputs: usize, outputs: usize, has_bias: bool) -> Linear {
        self.stacked_linear(&[(name.into(), outputs)], inputs, has_bias)
    }

    /// Several layers on one input, each with its name and outputs, run as one whose outputs lie side by side.
    pub fn stacked_linear(&mut self, layers: &[(String, usize)], inputs: usize, has_bias: bool) -> Linear {
        let linear = self.stack(layers, inputs, has_bias, self.trains_weights());
        self.adapt(linear, layers, inputs)
    }

    fn stack(
        &mut self,
        layers: &[(String, usize)],
        inputs: usize,
        has_bias: bool,
        is_trained: bool,
    ) -> Linear {
        let mut stack = |part, inputs: &[usize]| {
            let tensors = layers
                .iter()
                .map(|(name, outputs)| (format!("{name}.{part}"), [&[*outputs], inputs].concat()));
            self.layout.add_stacked(tensors, is_trained)
        };
        Linear::new(stack("weight", &[inputs]), has_bias.then(|| stack("bias", &[])), Stored::OutIn)
    }

    /// Adapters start as PEFT's do, and change nothing until they have learned.
    fn adapt(&mut self, mut linear: Linear, layers: &[(String, usize)], inputs: usize) -> Linear {
        let Some(lora) = self.lora.as_ref().filter(|_| self.learning) else { return linear };
        let mut first_output = 0;
        for (place, (layer, outputs)) in layers.iter().enumerate() {
            self.adaptable.push(layer.clone());
            if lora.wants(layer) {
                let [down, up] = tensor_names(layer);
                let down = self.layout.add(down, &[lora.rank, inputs], true);
                let up = self.layout.add(up, &[*outputs, lora.rank], true);
                self.fresh.extend([(down, Fresh::for_inputs(inputs)), (up, Fresh::Zero)]);
                let adapter = Adapter { down, up, scale: lora.scale(), first_output };
                linear.adapters[place] = Some(adapter);
                self.adapted.push(Adapted { layer: layer.clone(), adapter, stored: linear.stored });
            }
            first_output += outputs;
        }
        linear
    }

    /// The adapter of a weight.
    pub fn adapted(&self, entry: &Entry) -> Option<&Adapted> {
        let layer = entry.name.strip_suffix(".weight")?;
        self.adapted.iter().find(|adapted| adapted.layer == layer)
    }

    pub fn is_adapter(&self, param: Param) -> bool {
        self.adapted.iter().any(|Adapted { adapter, .. }| [adapter.down, adapter.up].contains(&param))
    }

    /// A layer of a head that the checkpoint need not have. It learns whole, also beside adapters.
    pub fn new_linear(
        &mut self,
        name: &str,
        (inputs, outputs): (usize, usize),
        has_bias: bool,
        fresh: Fresh,
    ) -> Linear {
        let linear = self.stack(&[(name.into(), outputs)], inputs, has_bias, self.learning);
        self.fresh.extend(linear.params().map(|param| (param, fresh)));
        linear
    }
}
