//! The key-value cache: a forest whose leaves grow by a token at a time.

use std::ops::Range;

use crate::{Forest, SegmentId};

/// One layer's keys and values, `[slots, 2 × width]`.
pub struct LayerCache {
    pub(crate) slots: usize,
    /// Empty until attention, which knows the width, first writes to it.
    pub(crate) rows: Vec<f32>,
}

struct Branch {
    prompt: Vec<Range<usize>>,
    written: Range<usize>,
    limit: usize,
}

/// Keys and values for a forest of prompts and for the responses that branch from them.
pub struct Cache {
    layers: Vec<LayerCache>,
    branches: Vec<Branch>,
}

impl Cache {
    /// Makes room for `prompts` and for `room` tokens on a branch from each of `parents`. Run `prompts`
    /// through the model with this cache first.
    pub fn new(layers: usize, prompts: &Forest, parents: &[SegmentId], room: usize) -> Self {
        let branch = |(index, parent): (usize, &SegmentId)| {
            let start = prompts.len() + index * room;
            Branch {
                prompt: prompts.segment(*parent).visible.clone(),
                written: start..start,
                limit: start + room,
            }
        };
        let slots = prompts.len() + parents.len() * room;
        Self {
            layers: (0..layers).map(|_| LayerCache { slots, rows: Vec::new() }).collect(),
            branches: parents.iter().enumerate().map(branch).collect(),
        }
    }

    /// The batch that appends one token to each named branch, a row each in the order given.
    pub fn advance(&mut self, next: impl IntoIterator<Item = (usize, u32)>) -> Forest {
        let mut forest = Forest::default();
        for (index, token) in next {
            let branch = &mut self.branches[index];
            assert!(branch.written.end < branch.limit, "the branch is full");
            let before = branch.prompt.iter().chain([&branch.written]).cloned().collect();
            forest.push_tree(&[token], before, branch.written.end);
            branch.written.end += 1;
        }
        forest
    }

    pub fn layer(&mut self, index: usize) -> &mut LayerCache {
        &mut self.layers[index]
    }
}
