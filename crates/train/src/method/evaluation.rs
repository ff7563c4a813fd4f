//! What a method makes of the held-out rows.

use std::ops::Range;

use serde::Serialize;

use super::Figures;
use crate::job::Job;

pub struct Evaluation {
    pub figures: Figures,
    /// Those of each source of a mix.
    pub by_source: Vec<(String, Figures)>,
    /// One for each held-out row.
    pub samples: Vec<Sample>,
}

impl Evaluation {
    /// Higher is better: the reward, or without one the loss negated.
    pub fn merit(&self) -> f64 {
        let figure = |wanted| self.figures.iter().find(|(name, _)| *name == wanted).map(|(_, value)| *value);
        figure("reward").or(figure("loss").map(|loss| -loss)).unwrap_or(f64::NAN)
    }

    /// `figures` sums up some of the samples, which it is given with their positions.
    pub fn new(
        job: &Job,
        samples: Vec<Sample>,
        figures: impl Fn(&[Sample], Range<usize>) -> Figures,
    ) -> Self {
        let (mut by_source, mut start) = (Vec::new(), 0);
        for (name, rows) in job.data.held_out_parts() {
            let own = start..start + rows.count();
            start = own.end;
            let count = ("rows", own.len() as f64);
            by_source.extend(
                name.map(|name| (name.into(), [figures(&samples[own.clone()], own), vec![count]].concat())),
            );
        }
        Self { figures: figures(&samples, 0..samples.len()), by_source, samples }
    }
}

/// A line of samples.jsonl.
#[derive(Default, Serialize)]
pub struct Sample {
    pub step: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub prompt: Option<String>,
    pub completion: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reward: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub target: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub labels: Vec<u32>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub step_rewards: Vec<f64>,
}
