use candle_core::Tensor;
use rlhf_ops::Weights;
use rlhf_ops::vocabulary::{Draw, Filter, Vocabulary, reference};

use crate::harness::{Case, assert_close, doubles};

const TOKENS: usize = 1500;
const TEMPERATURE: f32 = 0.7;
const DRAWS: usize = 4000;

/// Two hidden states and one head.
fn case() -> (Case<3>, Vocabulary) {
    let case = Case::new([(1, 8), (1, 8), (TOKENS, 8)], 1.3);
    let head = Vocabulary { weight: case.params[2], temperature: TEMPERATURE, chunk: 700 * TOKENS };
    (case, head)
}

fn probabilities(case: &Case<3>, state: usize) -> Vec<f64> {
    doubles(
        &reference::log_softmax(&case.double(state), &case.double(2), TEMPERATURE).unwrap().exp().unwrap(),
    )
}

fn repeated(case: &Case<3>, state: usize) -> Tensor {
    case.weights.tensor(case.params[state]).unwrap().broadcast_as((DRAWS, 8)).unwrap().contiguous().unwrap()
}

/// Evenly spaced numbers make each token's count exact to within one.
fn draws(case: &Case<3>, head: Vocabulary, filter: Filter) -> Vec<Draw> {
    let uniforms: Vec<f32> = (0..DRAWS).map(|index| (index as f32 + 0.5) / DRAWS as f32).collect();
    head.sample(&case.weights, &repeated(case, 0), filter, &uniforms).unwrap()
}

/// The filter by its definition: sort, cut to `top_k`, then cut to `top_p` of what is left.
fn filtered(probabilities: &[f64], filter: Filter) -> Vec<f64> {
    let mut order: Vec<usize> = (0..TOKENS).collect();
    order.sort_by(|&a, &b| probabilities[b].total_cmp(&probabilities[a]));
    order.truncate(filter.top_k.unwrap_or(TOKENS));
    let mass = |tokens: &[usize]| tokens.iter().map(|&token| probabilities[token]).sum::<f64>();
    if let Some(share) = filter.top_p {
        let enough = (1..).find(|&count| mass(&order[..count]) >= f64::from(share) * mass(&order));
        order.truncate(enough.unwrap());
    }
    let total = mass(&order);
    (0..TOKENS).map(|token| if order.contains(&token) { probabilities[token] / total } else { 0.0 }).collect()
}

const FILTERS: [Filter; 7] = [
    Filter::NONE,
    Filter::GREEDY,
    Filter { top_k: Some(4), top_p: None },
    Filter { top_k: Some(50), top_p: None },
    Filter { top_k: Some(2 * TOKENS), top_p: None },
    Filter { top_k: None, top_p: Some(0.8) },
    Filter { top_k: Some(50), top_p: Some(0.9) },
];

#[test]
fn tokens_are_drawn_as_often_as_the_filtered_distribution_says() {
    let (case, head) = case();
    let whole = probabilities(&case, 0);
    let entropy = -whole.iter().map(|p| p * p.ln()).sum::<f64>();
    for filter in FILTERS {
        let (expected, draws) = (filtered(&whole, filter), draws(&case, head, filter));
        for (token, share) in expected.iter().enumerate() {
            let count = draws.iter().filter(|draw| draw.token as usize == token).count();
            assert!(
                (count as f64 - share * DRAWS as f64).abs() < 1.05,
                "{filter:?}: token {token} × {count}"
            );
        }
        let kept = expected.iter().filter(|&&share| share > 0.0).count();
        for draw in draws {
            let token = draw.token as usize;
            assert_eq!(draw.kept, kept, "{filter:?}");
            let figures = [draw.log_prob, draw.filtered_log_prob, draw.entropy];
            assert_close("draw", &figures, &[whole[token].ln(), expected[token].ln(), entropy]);
        }
    }
}

/// A policy that spreads its mass evenly over tokens that the filter then cuts makes the plain
/// difference of log-probabilities negative on everything it draws.
#[test]
fn a_filter_cannot_be_exploited_for_a_negative_kl() {
    let (mut case, head) = case();
    let reference_state = case.weights.get(case.params[0]).to_vec();
    case.weights.get_mut(case.params[1]).copy_from_slice(&reference_state);
    let mean_penalty = |case: &Case<3>, filter| {
        let draws = draws(case, head, filter);
        let theirs = head.filtered_log_probs(&case.weights, &repeated(case, 1), &draws).unwrap();
        draws.iter().zip(theirs).map(|(draw, theirs)| draw.filtered_log_prob - theirs).sum::<f32>()
            / DRAWS as f32
    };
    for filter in FILTERS {
        assert!(mean_penalty(&case, filter).abs() < 1e-5, "equal models under {filter:?}");
    }

    case.weights.get_mut(case.params[0]).iter_mut().for_each(|x| *x *= 0.3);
    let (ours, theirs) = (probabilities(&case, 0), probabilities(&case, 1));
    let plain = draws(&case, head, FILTERS[2]).into_iter().map(|draw| draw.token as usize);
    assert!(plain.map(|token| (ours[token] / theirs[token]).ln()).sum::<f64>() < -(DRAWS as f64));
    for filter in FILTERS {
        assert!(mean_penalty(&case, filter) > -1e-3, "{filter:?}");
    }
}

#[test]
fn the_full_divergence_matches_its_definition() {
    let (case, head) = case();
    let (ours, theirs) = (probabilities(&case, 0), probabilities(&case, 1));
    let expected = ours.iter().zip(theirs).map(|(p, q)| p * (p / q).ln()).sum::<f64>();
    let actual = head.divergence((&case.weights, &repeated(&case, 0)), (&case.weights, &repeated(&case, 1)));
    assert_close("divergence", &actual.unwrap(), &[expected; DRAWS]);
}

#[test]
fn logits_that_are_not_numbers_are_an_error() {
    let (case, head) = case();
    let mut broken: Weights = case.weights.clone();
    broken.get_mut(case.params[2])[100] = f32::NAN;
    let error = head.sample(&broken, &repeated(&case, 0), Filter::NONE, &[0.5; DRAWS]).unwrap_err();
    assert!(error.to_string().contains("not finite"), "{error}");
}
