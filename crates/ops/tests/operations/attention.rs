use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use proptest::sample::Index;
use rlhf_ops::attention::{Attention, reference};
use rlhf_ops::embedding::embed;
use rlhf_ops::{Cache, Forest, Tape};

use crate::harness::{Case, assert_close, doubles, seeded};

/// A forest, and beside it each row's segment and each segment's ancestors, worked out separately.
struct Grown {
    forest: Forest,
    segment_of_row: Vec<usize>,
    ancestors: Vec<Vec<usize>>,
}

/// Each segment has a length and, unless it is a root, a parent somewhere in the latest tree.
fn grow(segments: &[(usize, Option<Index>)]) -> Grown {
    let mut grown = Grown { forest: Forest::default(), segment_of_row: Vec::new(), ancestors: Vec::new() };
    let (mut ids, mut root) = (Vec::new(), 0);
    for (index, (length, parent)) in segments.iter().enumerate() {
        let parent = parent.filter(|_| index > 0).map(|parent| root + parent.index(index - root));
        let tokens = vec![0; if parent.is_some() { *length } else { length + 1 }];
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

impl Grown {
    fn sees(&self, query: usize, key: usize, causal: bool) -> bool {
        let (ours, theirs) = (self.segment_of_row[query], self.segment_of_row[key]);
        self.ancestors[ours].contains(&theirs) || (ours == theirs && (key <= query || !causal))
    }
}

fn segments() -> impl Strategy<Value = Vec<(usize, Option<Index>)>> {
    vec((prop_oneof![0..3usize, 0..80usize], option::weighted(0.7, any::<Index>())), 1..7)
}

proptest! {
    #![proptest_config(seeded(48))]

    #[test]
    fn attention_over_a_forest_matches_its_reference(
        segments in segments(),
        (heads, head_width) in (1..4usize, 1..70usize),
        causal in any::<bool>(),
    ) {
        let grown = grow(&segments);
        let attention = Attention { heads, head_width, scale: 0.4, causal };
        let case = Case::new([(grown.forest.len(), 3 * heads * head_width)], 1.0);
        case.check(
            |tape| {
                let projected = case.input(tape, 0);
                attention.forward(tape, &projected, &grown.forest, None)
            },
            |[projected]| reference::attend(attention, projected, |query, key| grown.sees(query, key, causal)),
        );
    }

    #[test]
    fn positions_restart_in_each_tree_and_continue_in_each_child(segments in segments()) {
        let grown = grow(&segments);
        let rows = 0..grown.forest.len();
        let preceding = |row| rows.clone().filter(|&key| grown.sees(row, key, true)).count() as u32 - 1;
        prop_assert_eq!(grown.forest.positions(), rows.clone().map(preceding).collect::<Vec<_>>());
    }

    /// Token ids double as rows of one table of projections, so both routes see the same numbers.
    #[test]
    fn a_cache_gives_what_the_whole_forest_gives(prompts in vec((1..40u32, vec(0..6u32, 1..4)), 1..4)) {
        let (mut whole, mut prefill) = (Forest::default(), Forest::default());
        let (mut parents, mut branches) = (Vec::new(), Vec::new());
        let fresh = |forest: &Forest, count: u32| (forest.len() as u32..).take(count as usize).collect::<Vec<_>>();
        for (prompt_length, lengths) in prompts {
            let prompt = fresh(&whole, prompt_length);
            let (root, parent) = (whole.push_root(&prompt), prefill.push_root(&prompt));
            for length in lengths {
                branches.push(fresh(&whole, length));
                whole.push_child(root, &branches[branches.len() - 1]);
                parents.push(parent);
            }
        }
        let attention = Attention { heads: 2, head_width: 9, scale: 0.5, causal: true };
        let case = Case::new([(whole.len(), 54)], 1.0);
        let run = |forest: &Forest, cache: Option<&mut Cache>| {
            let mut tape = Tape::inference(&case.weights);
            let projected = embed(&mut tape, [(case.params[0], forest.tokens())]).unwrap();
            attention.forward(&mut tape, &projected, forest, cache.map(|cache| cache.layer(0))).unwrap().into_tensor()
        };
        let expected = run(&whole, None);

        let mut cache = Cache::new(1, &prefill, &parents, 5);
        let mut forest = prefill;
        for step in 0..6 {
            let output: Vec<Vec<f32>> = run(&forest, Some(&mut cache)).to_vec2().unwrap();
            for (row, (&token, &position)) in forest.tokens().iter().zip(forest.positions()).enumerate() {
                assert_close("attended", &output[row], &doubles(&expected.get(token as usize).unwrap()));
                prop_assert_eq!(position, whole.positions()[token as usize]);
            }
            forest = cache.advance(branches.iter().enumerate().filter_map(|(index, ids)| Some((index, *ids.get(step)?))));
        }
    }
}
