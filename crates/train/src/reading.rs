//! What a model's class or score head says at some tokens of whole texts.

use anyhow::Result;
use candle_core::Tensor;
use rlhf_models::Model;
use rlhf_ops::{Forest, Tape, Value, Weights};

use crate::batch::pieces;
use crate::job::Job;

pub struct Text {
    /// Neighbours of one group begin alike, and a decoder computes that beginning once.
    pub group: usize,
    pub ids: Vec<u32>,
    /// Where the head is read.
    pub places: Vec<usize>,
}

impl Text {
    pub fn read_at_end(group: usize, ids: Vec<u32>) -> Self {
        Self { group, places: vec![ids.len() - 1], ids }
    }
}

pub fn shares_prefixes(model: &Model) -> bool {
    model.is_causal() && model.start_token().is_none()
}

/// A row for each place of each text, and the tokens that were computed.
pub fn outputs(model: &Model, tape: &mut Tape, texts: &[Text]) -> Result<(Value, usize)> {
    let (mut forest, mut rows) = (Forest::default(), Vec::new());
    let is_kin =
        |a: &Text, b: &Text| shares_prefixes(model) && a.group == b.group && a.ids.first() == b.ids.first();
    for group in texts.chunk_by(is_kin) {
        let first = &group[0].ids;
        let common = |text: &Text| first.iter().zip(&text.ids).take_while(|(a, b)| a == b).count();
        let shared = group.iter().map(common).min().unwrap_or(0);
        let (start, root) = (forest.len(), forest.push_root(&first[..shared]));
        for Text { ids, places, .. } in group {
            // An encoder-decoder's decoder reads the text too, one place late.
            let (rest, skipped) = if model.start_token().is_some() {
                (&ids[..shared - 1], 1)
            } else {
                (&ids[shared..], shared)
            };
            let rest_start = forest.len();
            if !rest.is_empty() {
                forest.push_child(root, rest);
            }
            let row =
                |&place: &usize| place.checked_sub(skipped).map_or(start + place, |own| rest_start + own);
            rows.extend(places.iter().map(|place| row(place) as u32));
        }
    }
    let states = model.states(tape, &forest, None, &rows)?;
    Ok((model.head()?.forward(tape, &states)?, forest.len()))
}

/// Likewise without a gradient, in pieces that fit the job's budget. There must be a text.
pub fn all_outputs(job: &Job, (model, weights): (&Model, &Weights), texts: &[Text]) -> Result<Tensor> {
    job.budget.fit(|_| {
        let of_piece = |piece| outputs(model, &mut Tape::inference(weights), piece)?.0.array().to_tensor();
        let parts = pieces(texts, job.budget.tokens(), |text| text.ids.len()).map(of_piece);
        Ok(Tensor::cat(&parts.collect::<Result<Vec<_>>>()?, 0)?)
    })
}
