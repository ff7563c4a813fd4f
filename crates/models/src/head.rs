//! What sits on top of a model's hidden states.

use anyhow::Result;
use rlhf_ops::activation::Activation;
use rlhf_ops::linear::Linear;
use rlhf_ops::{Param, Tape, Value};

use crate::plan::{Fresh, Plan};

/// The value head's tensors start with this. They belong to the run and are not saved with the model.
pub const VALUE_HEAD_PREFIX: &str = "value_head.";
pub const LANGUAGE_HEAD: &str = "lm_head";

/// What a model is loaded for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Task {
    /// Predicting the next token, and with a value head the return from there on.
    Language(Option<ValueHead>),
    /// Judging the step that ends at a token: class 0 is wrong and 1 is right.
    Steps,
    /// Giving a whole text one number, at its last token.
    Score,
    /// Classifying a whole text from its first token, with the checkpoint's own labels.
    Classify,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ValueHead {
    Linear,
    /// `Linear(d, 2d)`, ReLU, `Linear(2d, 1)`.
    TwoLayer,
}

/// A family's answer to a [`Task`].
pub struct Heads {
    /// The `transformers` class that loads the saved model.
    pub architecture: String,
    /// The language head, and what its logits are divided by.
    pub vocabulary: Option<(Param, f32)>,
    pub head: Option<Head>,
}

impl Heads {
    pub fn language(
        plan: &mut Plan,
        architecture: &str,
        (tokens, is_tied): (Param, bool),
        value: Option<ValueHead>,
    ) -> Self {
        let weight = if is_tied { tokens } else { plan.table(LANGUAGE_HEAD, tokens.rows, tokens.cols) };
        Self {
            architecture: architecture.into(),
            vocabulary: Some((weight, 1.0)),
            head: value.map(|kind| Head::value(plan, kind, tokens.cols)),
        }
    }

    pub fn scoring(architecture: &str, head: Head) -> Self {
        Self { architecture: architecture.into(), vocabulary: None, head: Some(head) }
    }
}

/// One or two linear layers that give a few numbers for each row.
#[derive(Clone, Copy, Debug)]
pub struct Head {
    pub(crate) hidden: Option<(Linear, Activation)>,
    pub(crate) output: Linear,
}

impl Head {
    /// The last layer starts at zero, so the first values do not depend on the seed.
    fn value(plan: &mut Plan, kind: ValueHead, width: usize) -> Self {
        let mut layer = |name, inputs, outputs, fresh| {
            plan.new_linear(&format!("{VALUE_HEAD_PREFIX}{name}"), (inputs, outputs), true, fresh)
        };
        match kind {
            ValueHead::Linear => Self { hidden: None, output: layer("output", width, 1, Fresh::Zero) },
            ValueHead::TwoLayer => {
                let hidden = layer("hidden", width, 2 * width, Fresh::for_inputs(width));
                Self {
                    hidden: Some((hidden, Activation::Relu)),
                    output: layer("output", 2 * width, 1, Fresh::Zero),
                }
            }
        }
    }

    pub(crate) fn steps(plan: &mut Plan, name: &str, width: usize) -> Self {
        Self { hidden: None, output: plan.new_linear(name, (width, 2), true, Fresh::Zero) }
    }

    /// A decoder's, as `transformers` has it.
    pub(crate) fn score(plan: &mut Plan, width: usize) -> Self {
        Self { hidden: None, output: plan.new_linear("score", (width, 1), false, Fresh::Zero) }
    }

    /// An encoder-decoder's, likewise.
    pub(crate) fn two_layer_score(plan: &mut Plan, width: usize) -> Self {
        let hidden =
            plan.new_linear("classification_head.dense", (width, width), true, Fresh::for_inputs(width));
        let output = plan.new_linear("classification_head.out_proj", (width, 1), true, Fresh::Zero);
        Self { hidden: Some((hidden, Activation::Tanh)), output }
    }

    pub fn forward(self, tape: &mut Tape, states: &Value) -> Result<Value> {
        let Some((hidden, activation)) = self.hidden else { return self.output.scores(tape, states) };
        let widened = hidden.forward(tape, states)?;
        let activated = activation.forward(tape, &widened)?;
        self.output.scores(tape, &activated)
    }
}
