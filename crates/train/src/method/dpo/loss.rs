//! The losses of a pair, from its answers' log-probabilities.

use candle_core::{Result, Tensor};
use clap::{Args, ValueEnum};
use rlhf_format::UsageError;
use schemars::JsonSchema;
use serde::Serialize;

use crate::batch::log_sigmoid;
use crate::settings::value::{below_half, not_negative, positive};

/// An answer that is certain has infinite odds.
const LARGEST_LOG_PROB: f64 = -1e-9;

#[derive(Args, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub struct DpoSettings {
    /// How closely the model is held to the starting one; in simpo and orpo, the weight of the margin
    #[arg(long, value_name = "X", default_value_t = 0.1, value_parser = positive)]
    beta: f64,
    /// The loss of a pair
    #[arg(long, default_value = "sigmoid")]
    loss: Loss,
    /// For sigmoid and simpo: the share of pairs that are taken to be labelled wrongly [default: 0]
    #[arg(long, value_name = "X", value_parser = below_half)]
    label_smoothing: Option<f64>,
    /// For simpo: the margin to reach [default: 0.5]
    #[arg(long, value_name = "X", value_parser = not_negative)]
    simpo_gamma: Option<f64>,
    /// Add the chosen answers' cross-entropy, with this weight [default: 0; 1 for orpo]
    #[arg(long, value_name = "X", value_parser = not_negative, visible_alias = "rpo-alpha")]
    sft_weight: Option<f64>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Loss {
    /// DPO's own
    Sigmoid,
    /// The squared distance from a margin of 1 / (2 × beta) a token
    Ipo,
    /// Nothing beyond a margin of 1
    Hinge,
    /// Sigmoid of the mean log-probabilities, with no reference
    Simpo,
    /// Cross-entropy and the odds ratio, with no reference
    Orpo,
}

/// `[pairs, 2]`: the chosen answer, then the rejected.
pub struct Sides {
    /// Summed over each answer.
    pub log_probs: Tensor,
    pub reference: Option<Tensor>,
    pub lengths: Tensor,
}

fn margins(sides: &Tensor) -> Result<Tensor> {
    sides.narrow(1, 0, 1)? - sides.narrow(1, 1, 1)?
}

impl DpoSettings {
    pub fn check(&self) -> std::result::Result<(), UsageError> {
        let fault = match self.loss {
            Loss::Simpo => return Ok(()),
            _ if self.simpo_gamma.is_some() => "--simpo-gamma is for --loss simpo",
            Loss::Sigmoid => return Ok(()),
            _ if self.label_smoothing.is_some() => "--label-smoothing is for --loss sigmoid or simpo",
            _ => return Ok(()),
        };
        Err(UsageError(fault.into()))
    }

    pub fn needs_reference(&self) -> bool {
        !matches!(self.loss, Loss::Simpo | Loss::Orpo)
    }

    pub fn sft_weight(&self) -> f64 {
        self.sft_weight.unwrap_or(f64::from(self.loss == Loss::Orpo))
    }

    /// Whether the cross-entropy is over the prompt too, as it is in TRL's ORPO and in its authors'.
    pub fn learns_prompt(&self) -> bool {
        self.loss == Loss::Orpo
    }

    /// Each pair's loss without the cross-entropy, and by how much its chosen answer is rewarded more.
    pub fn losses_and_margins(
        &self,
        Sides { log_probs, reference, lengths }: &Sides,
    ) -> Result<(Tensor, Tensor)> {
        let rewards = match reference {
            Some(reference) => (log_probs - reference)?,
            None => (log_probs / lengths)?,
        };
        let margin = (margins(&rewards)? * self.beta)?;
        let smoothed = |margin: &Tensor| {
            let wrong = self.label_smoothing.unwrap_or(0.0);
            (log_sigmoid(margin)? * (wrong - 1.0))? - (log_sigmoid(&margin.neg()?)? * wrong)?
        };
        let losses = match self.loss {
            Loss::Sigmoid => smoothed(&margin)?,
            Loss::Simpo => smoothed(&(&margin - self.simpo_gamma.unwrap_or(0.5))?)?,
            Loss::Hinge => (1.0 - &margin)?.relu()?,
            Loss::Ipo => (margins(&(rewards / lengths)?)? - 0.5 / self.beta)?.sqr()?,
            Loss::Orpo => {
                let log_odds = (&rewards - (1.0 - rewards.minimum(LARGEST_LOG_PROB)?.exp()?)?.log()?)?;
                (log_sigmoid(&margins(&log_odds)?)? * -self.beta)?
            }
        };
        Ok((losses, margin))
    }
}
