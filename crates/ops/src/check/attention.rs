use std::convert::identity;

use anyhow::{Result, ensure};
use candle_core::Tensor;

use super::{Case, Trial, doubles};
use crate::attention::{Attention, RelativeBias, reference};
use crate::cuda::Replay;
use crate::embedding::embed;
use crate::{Cache, Device, Forest, Param, Tape};

const BUCKETS: usize = 12;

/// A forest, and beside it each row's segment and each segment's ancestors, worked out separately.
#[derive(Default)]
struct Grown {
    forest: Forest,
    segment_of_row: Vec<usize>,
    ancestors: Vec<Vec<usize>>,
}

impl Grown {
    /// Each segment has a length and, unless it is a root, a parent somewhere in the latest tree.
    fn new(trial: &mut Trial) -> Self {
        let (mut grown, mut ids, mut root) = (Self::default(), Vec::new(), 0);
        for index in 0..trial.size(2..7) {
            let longest = [3, 80, 150][trial.size(0..3)];
            let parent = (index > 0 && trial.size(0..10) < 7).then(|| trial.size(root..index));
            // A CPU takes a long segment in wider blocks.
            let is_long = index == 1 && trial.seed % 3 == 1 && trial.device.gpu().is_none();
            let tokens =
                vec![0; trial.size(if is_long { 512..600 } else { usize::from(parent.is_none())..longest })];
            ids.push(match parent {
                Some(parent) => grown.forest.push_child(ids[parent], &tokens),
                None => grown.forest.push_root(&tokens),
            });
            root = if parent.is_some() { root } else { index };
            grown
                .ancestors
                .push(parent.map_or(Vec::new(), |parent| [&grown.ancestors[parent][..], &[parent]].concat()));
            grown.segment_of_row.extend(tokens.iter().map(|_| index));
        }
        grown
    }

    fn sees(&self, query: usize, key: usize, causal: bool) -> bool {
        let (ours, theirs) = (self.segment_of_row[query], self.segment_of_row[key]);
        self.ancestors[ours].contains(&theirs) || (ours == theirs && (key <= query || !causal))
    }

    fn positions(&self) -> Vec<u32> {
        let rows = 0..self.forest.len();
        rows.clone()
            .map(|row| rows.clone().filter(|&key| self.sees(row, key, true)).count() as u32 - 1)
            .collect()
    }
}

impl Trial {
    /// And whether it is to have a bias.
    fn attention(&mut self, causal: bool) -> (Attention, bool) {
        // A GPU compiles its kernels for each width.
        let (head_width, is_biased) = self.variant(&[(64, false), (9, true), (128, false), (40, true)]);
        let is_any = matches!(self.device, Device::Cpu) && self.size(0..2) == 0;
        let head_width = if is_any { self.size(1..140) } else { head_width };
        let key_heads = self.size(1..3);
        (
            Attention {
                heads: key_heads * self.size(1..4),
                key_heads,
                head_width,
                scale: 0.4,
                causal,
                bias: None,
            },
            is_biased,
        )
    }
}

fn bias(is_biased: bool, table: Param) -> Option<RelativeBias> {
    is_biased.then_some(RelativeBias { table, reach: 40 })
}

/// The reference for queries, keys and values side by side.
fn attend(
    attention: Attention,
    [input, table]: [&Tensor; 2],
    positions: &[u32],
    sees: impl Fn(usize, usize) -> bool,
) -> candle_core::Result<Tensor> {
    let parts = [
        &input.narrow(1, 0, attention.width())?,
        &input.narrow(1, attention.width(), 2 * attention.key_width())?,
    ];
    let offset = |query, key| sees(query, key).then(|| positions[key] as isize - positions[query] as isize);
    reference::attend(attention, parts, Some(table), offset)
}

pub fn within(trial: &mut Trial) -> Result<()> {
    let (grown, causal) = (Grown::new(trial), trial.seed % 8 < 4);
    let ((attention, is_biased), positions) = (trial.attention(causal), grown.positions());
    ensure!(
        grown.forest.positions() == positions,
        "positions do not restart in each tree and go on in each child"
    );
    let sizes =
        [(positions.len(), attention.width() + 2 * attention.key_width()), (BUCKETS, attention.heads)];
    let case = Case::new(trial.device, sizes, (trial.seed % 8 == 7).then_some(1), identity)?;
    let attention = Attention { bias: bias(is_biased, case.params[1]), ..attention };
    case.check(
        trial,
        |tape| {
            case.input(tape, 0).and_then(|projected| attention.forward(tape, &projected, &grown.forest, None))
        },
        |inputs| attend(attention, inputs, &positions, |query, key| grown.sees(query, key, causal)),
    )
}

pub fn across(trial: &mut Trial) -> Result<()> {
    let (split, (attention, _)) = (Grown::new(trial).forest.split(0), trial.attention(false));
    let trees = |forest: &Forest| {
        Vec::from_iter(forest.tree_rows().enumerate().flat_map(|(tree, rows)| rows.map(move |_| tree)))
    };
    let (query_trees, key_trees) = (trees(&split.answers), trees(&split.prompts));
    let sizes = [(query_trees.len(), attention.width()), (key_trees.len(), 2 * attention.key_width())];
    let case = Case::new(trial.device, sizes, None, identity)?;
    case.check(
        trial,
        |tape| {
            let (queries, keys_values) = (case.input(tape, 0)?, case.input(tape, 1)?);
            attention.across(tape, &queries, &keys_values, &split.answers)
        },
        |inputs| {
            reference::attend(attention, inputs, None, |query, key| {
                (query_trees[query] == key_trees[key]).then_some(0)
            })
        },
    )
}

/// Token ids double as rows of one table of projections. Branches end at different steps, so that some steps
/// are replayed and some are not.
pub fn cached(trial: &mut Trial) -> Result<()> {
    const STEPS: usize = 9;
    let (mut prefill, mut parents, mut branches) = (Forest::default(), Vec::new(), Vec::new());
    // For each token, all that it sees.
    let mut seen: Vec<Vec<usize>> = Vec::new();
    let mut continue_from = |before: Option<u32>, count: usize| {
        let (first, before) = (seen.len(), before.map_or(Vec::new(), |last| seen[last as usize].clone()));
        seen.extend(
            (first..first + count).map(|token| before.iter().copied().chain(first..=token).collect()),
        );
        Vec::from_iter(first as u32..seen.len() as u32)
    };
    for _ in 0..trial.size(1..4) {
        let prompt = continue_from(None, trial.size(1..90));
        let parent = prefill.push_root(&prompt);
        for length in [STEPS, trial.size(0..STEPS)] {
            branches.push(continue_from(prompt.last().copied(), length));
            parents.push(parent);
        }
    }
    let (attention, is_biased) = trial.attention(true);
    let sizes = [(seen.len(), attention.width() + 2 * attention.key_width()), (BUCKETS, attention.heads)];
    let case = Case::new(trial.device, sizes, None, identity)?;
    let attention = Attention { bias: bias(is_biased, case.params[1]), ..attention };
    let positions: Vec<_> = seen.iter().map(|keys| keys.len() as u32 - 1).collect();
    let expected = attend(attention, [&case.double(0)?, &case.double(1)?], &positions, |query, key| {
        seen[query].contains(&key)
    })?;

    let (mut cache, mut replay) = (Cache::new(1, &prefill, &parents, STEPS), Replay::default());
    let mut forest = prefill;
    for step in 0..=STEPS {
        let output = replay.run(trial.device, || {
            let mut tape = Tape::inference(&case.weights);
            let projected = embed(&mut tape, [(case.params[0], forest.tokens())])?;
            Ok(vec![attention.forward(&mut tape, &projected, &forest, Some(cache.layer(0)))?.array])
        })?;
        let rows = crate::embedding::reference::lookup(&expected.contiguous()?, forest.tokens())?;
        trial.compare(&format!("step {step}"), &output[0].to_vec()?, &doubles(&rows)?)?;
        ensure!(
            forest.tokens().iter().map(|&token| &positions[token as usize]).eq(forest.positions()),
            "a position is wrong"
        );
        forest = cache
            .advance(branches.iter().enumerate().filter_map(|(index, ids)| Some((index, *ids.get(step)?))));
    }
    Ok(())
}
