//! The key-value cache: a forest whose leaves grow by a token at a time.

use std::ops::Range;

use crate::{Array, Forest, SegmentId};

/// One layer's keys and values, side by side.
pub struct LayerCache {
    pub(crate) slots: usize,
    /// A row for each slot, once attention, which knows the width, has written to it.
    pub(crate) rows: Option<Array>,
    /// Those of an encoder's output, which a decoder works out once.
    pub source: Option<Array>,
}

struct Branch {
    prompt: Vec<Range<usize>>,
    written: Range<usize>,
    limit: usize,
    source: Range<usize>,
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
                source: prompts.segment(*parent).source.clone(),
            }
        };
        let slots = prompts.len() + parents.len() * room;
        Self {
            layers: (0..layers).map(|_| LayerCache { slots, rows: None, source: None }).collect(),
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
            forest.push_tree(&[token], before, branch.written.end, branch.source.clone());
            branch.written.end += 1;
        }
        forest
    }

    pub fn layer(&mut self, index: usize) -> &mut LayerCache {
        &mut self.layers[index]
    }
}
