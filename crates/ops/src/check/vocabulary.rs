use std::convert::identity;

use anyhow::{Result, ensure};

use super::{Case, Trial, noise};
use crate::Precision;
use crate::vocabulary::{Draw, Filter, Vocabulary, reference};

impl Trial {
    fn head(&mut self, weight: crate::Param, most_rows: usize) -> Vocabulary {
        let temperature = self.size(3..20) as f32 / 10.0;
        Vocabulary { weight, temperature, chunk: Some(self.size(1..most_rows) * weight.rows) }
    }
}

pub fn log_probs(trial: &mut Trial) -> Result<()> {
    let (rows, width, tokens) = (trial.size(1..50), trial.size(1..40), trial.variant(&[301, 5003, 64]));
    let (targets, frozen) = (trial.ids(rows, tokens), trial.variant(&[None, Some(0), Some(1), None]));
    let case = Case::new(trial.device, [(rows, width), (tokens, width)], frozen, identity)?;
    let head = trial.head(case.params[1], 60);
    case.check(
        trial,
        |tape| case.input(tape, 0).and_then(|hidden| head.log_probs(tape, &hidden, &targets)),
        |[hidden, weight]| reference::log_probs(hidden, weight, head.temperature, &targets),
    )
}

/// The tokens from likeliest down, the lower id first among equals.
fn ranking(log_probs: &[f64]) -> Vec<usize> {
    let mut order: Vec<usize> = (0..log_probs.len()).collect();
    order.sort_by(|&a, &b| log_probs[b].total_cmp(&log_probs[a]));
    order
}

fn mass<'a>(log_probs: &[f64], tokens: impl IntoIterator<Item = &'a usize>) -> f64 {
    tokens.into_iter().map(|&token| log_probs[token].exp()).sum()
}

/// Holds a draw to its definition. Rounding may move a boundary by this much of the probability.
fn check_draw(draw: Draw, log_probs: &[f64], filter: Filter, uniform: f32) -> Result<[f64; 3]> {
    const SLACK: f64 = 2e-5;
    let holds = |value: f32, below: f64, upto: f64| (below - SLACK..upto + SLACK).contains(&f64::from(value));
    let (mut order, token) = (ranking(log_probs), draw.token as usize);
    order.truncate(filter.top_k.unwrap_or(usize::MAX));
    ensure!((1..=order.len()).contains(&draw.kept), "{draw:?} keeps too many under {filter:?}");
    let (kept, share) =
        (&order[..draw.kept], |count| mass(log_probs, &order[..count]) / mass(log_probs, &order));
    let is_fewest =
        filter.top_p.map_or(draw.kept == order.len(), |p| holds(p, share(draw.kept - 1), share(draw.kept)));
    ensure!(is_fewest && kept.contains(&token), "{draw:?} does not follow {filter:?}");
    let (total, before) =
        (mass(log_probs, kept), mass(log_probs, kept.iter().filter(|&&other| other < token)));
    ensure!(
        holds(uniform, before / total, (before + log_probs[token].exp()) / total),
        "{draw:?} is not at {uniform}"
    );
    let entropy = -log_probs.iter().map(|log_prob| log_prob * log_prob.exp()).sum::<f64>();
    Ok([log_probs[token], log_probs[token] - total.ln(), entropy])
}

pub fn sampling(trial: &mut Trial) -> Result<()> {
    let (rows, tokens) = trial.variant(&[(30, 1500), (40, 37), (3, 50_257)]);
    let (top_k, top_p) = trial.variant(&[
        (None, None),
        (Some(1), None),
        (Some(50), Some(0.9)),
        (Some(50), None),
        (Some(4), None),
        (None, Some(0.8)),
        (None, Some(0.95)),
        (Some(99_999), None),
    ]);
    // On a coarse grid the logits are exact at any precision, and many are equal.
    let case =
        Case::new(trial.device, [(rows, 8), (rows, 8), (tokens, 8)], None, |x| (x * 12.0).round() / 8.0)?;
    let (head, filter, weights) = (trial.head(case.params[2], 40), Filter { top_k, top_p }, &case.weights);
    let mut uniforms: Vec<f32> = noise(7, rows).into_iter().map(f32::abs).collect();
    uniforms[..2].copy_from_slice(&[0.0, 1f32.next_down()]);
    let draws = head.sample(weights, &case.array(0)?, filter, &uniforms)?;
    let under_other = head.filtered_log_probs(weights, &case.array(1)?, &draws)?;
    let divergences = head.divergence((weights, &case.array(0)?), (weights, &case.array(1)?))?;

    let log_probs = |state| -> Result<Vec<Vec<f64>>> {
        Ok(reference::log_softmax(&case.double(state)?, &case.double(2)?, head.temperature)?.to_vec2()?)
    };
    for (row, (ours, theirs)) in log_probs(0)?.iter().zip(log_probs(1)?).enumerate() {
        let draw = draws[row];
        let [log_prob, filtered, entropy] = check_draw(draw, ours, filter, uniforms[row])?;
        let other = theirs[draw.token as usize] - mass(&theirs, &ranking(&theirs)[..draw.kept]).ln();
        let divergence = ours.iter().zip(&theirs).map(|(p, q)| p.exp() * (p - q)).sum();
        let actual =
            [draw.log_prob, draw.filtered_log_prob, draw.entropy, under_other[row], divergences[row]];
        trial.compare_at(
            Precision::F32,
            "a draw's figures",
            &actual,
            &[log_prob, filtered, entropy, other, divergence],
        )?;
    }

    let broken =
        Case::new(trial.device, [(1, 8), (tokens, 8)], None, |x| if x > 0.9 { f32::NAN } else { x })?;
    let drawn =
        Vocabulary::new(broken.params[1], 1.0).sample(&broken.weights, &broken.array(0)?, filter, &[0.5]);
    ensure!(
        drawn.is_err_and(|error| error.to_string().contains("not finite")),
        "logits that are NaN gave a token"
    );
    Ok(())
}
