use rlhf_ops::check::{Case, doubles};
use rlhf_ops::vocabulary::{Draw, Filter, Vocabulary, reference};
use rlhf_ops::{Array, Device};

const TOKENS: usize = 1500;
const TEMPERATURE: f32 = 0.7;
const DRAWS: usize = 4000;

/// Two hidden states and one head.
fn case() -> (Case<3>, Vocabulary) {
    let case = Case::new(Device::Cpu, [(1, 8), (1, 8), (TOKENS, 8)], None, |x| 1.6 * x).unwrap();
    let head = Vocabulary { weight: case.params[2], temperature: TEMPERATURE, chunk: Some(700 * TOKENS) };
    (case, head)
}

fn probabilities(case: &Case<3>, state: usize) -> Vec<f64> {
    let log_probs =
        reference::log_softmax(&case.double(state).unwrap(), &case.double(2).unwrap(), TEMPERATURE);
    doubles(&log_probs.unwrap().exp().unwrap()).unwrap()
}

fn repeated(case: &Case<3>, state: usize) -> Array {
    case.array(state).unwrap().pick(&[0; DRAWS]).unwrap()
}

/// Makes one hidden state a multiple of another.
fn set_state(case: &mut Case<3>, state: usize, from: usize, factor: f32) {
    let source = case.array(from).unwrap().to_vec().unwrap();
    let write = |floats: &mut [f32]| {
        floats.iter_mut().zip(source).for_each(|(out, x)| *out = x * factor);
        Ok(())
    };
    case.weights.fill(case.params[state], write).unwrap();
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
    for filter in FILTERS {
        let (expected, draws) = (filtered(&whole, filter), draws(&case, head, filter));
        for (token, share) in expected.iter().enumerate() {
            let count = draws.iter().filter(|draw| draw.token as usize == token).count();
            assert!(
                (count as f64 - share * DRAWS as f64).abs() < 1.05,
                "{filter:?}: token {token} × {count}"
            );
        }
    }
}

/// A policy that spreads its mass evenly over tokens that the filter then cuts makes the plain
/// difference of log-probabilities negative on everything it draws.
#[test]
fn a_filter_cannot_be_exploited_for_a_negative_kl() {
    let (mut case, head) = case();
    set_state(&mut case, 1, 0, 1.0);
    let mean_penalty = |case: &Case<3>, filter| {
        let draws = draws(case, head, filter);
        let theirs = head.filtered_log_probs(&case.weights, &repeated(case, 1), &draws).unwrap();
        draws.iter().zip(theirs).map(|(draw, theirs)| draw.filtered_log_prob - theirs).sum::<f32>()
            / DRAWS as f32
    };
    for filter in FILTERS {
        assert!(mean_penalty(&case, filter).abs() < 1e-5, "equal models under {filter:?}");
    }

    set_state(&mut case, 0, 1, 0.3);
    let (ours, theirs) = (probabilities(&case, 0), probabilities(&case, 1));
    let plain = draws(&case, head, FILTERS[2]).into_iter().map(|draw| draw.token as usize);
    assert!(plain.map(|token| (ours[token] / theirs[token]).ln()).sum::<f64>() < -(DRAWS as f64));
    for filter in FILTERS {
        assert!(mean_penalty(&case, filter) > -1e-3, "{filter:?}");
    }
}
