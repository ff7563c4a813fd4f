//! A batch as one flat run of tokens, cut into segments that may continue one another.

use std::ops::Range;

/// Names a segment of one [`Forest`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SegmentId(usize);

#[derive(Clone, Debug)]
pub(crate) struct Segment {
    /// Its tokens' rows in the batch.
    pub rows: Range<usize>,
    /// The key rows it attends to, in position order. The last range ends with its own tokens.
    pub visible: Vec<Range<usize>>,
}

impl Segment {
    pub fn visible_len(&self) -> usize {
        self.visible.iter().map(Range::len).sum()
    }
}

/// Token segments without padding. A child attends to its ancestors and continues their positions, so a
/// prompt is computed once however many answers follow it. Nothing else crosses between segments.
#[derive(Clone, Debug, Default)]
pub struct Forest {
    tokens: Vec<u32>,
    positions: Vec<u32>,
    pub(crate) segments: Vec<Segment>,
    /// Each tree's segments. A tree's rows are contiguous.
    pub(crate) trees: Vec<Range<usize>>,
}

impl Forest {
    /// Starts a new tree.
    pub fn push_root(&mut self, tokens: &[u32]) -> SegmentId {
        self.push_tree(tokens, Vec::new(), self.len())
    }

    /// Adds a continuation of `parent`, which must be in the latest tree.
    pub fn push_child(&mut self, parent: SegmentId, tokens: &[u32]) -> SegmentId {
        assert!(
            self.trees.last().is_some_and(|tree| tree.contains(&parent.0)),
            "parent is in an earlier tree"
        );
        self.push(tokens, self.segment(parent).visible.clone(), self.len())
    }

    /// Starts a tree whose tokens follow the key rows `before` and whose own keys start at `first_key`.
    pub(crate) fn push_tree(
        &mut self,
        tokens: &[u32],
        before: Vec<Range<usize>>,
        first_key: usize,
    ) -> SegmentId {
        self.trees.push(self.segments.len()..self.segments.len());
        self.push(tokens, before, first_key)
    }

    fn push(&mut self, tokens: &[u32], mut visible: Vec<Range<usize>>, first_key: usize) -> SegmentId {
        let position = visible.iter().map(Range::len).sum::<usize>() as u32;
        match visible.last_mut() {
            Some(last) if last.end == first_key => last.end += tokens.len(),
            _ => visible.push(first_key..first_key + tokens.len()),
        }
        self.segments.push(Segment { rows: self.len()..self.len() + tokens.len(), visible });
        self.tokens.extend_from_slice(tokens);
        self.positions.extend(position..position + tokens.len() as u32);
        if let Some(tree) = self.trees.last_mut() {
            tree.end += 1;
        }
        SegmentId(self.segments.len() - 1)
    }

    pub(crate) fn segment(&self, id: SegmentId) -> &Segment {
        &self.segments[id.0]
    }

    /// The rows of a segment's own tokens.
    pub fn rows(&self, id: SegmentId) -> Range<usize> {
        self.segment(id).rows.clone()
    }

    pub fn tokens(&self) -> &[u32] {
        &self.tokens
    }

    pub fn positions(&self) -> &[u32] {
        &self.positions
    }

    pub fn len(&self) -> usize {
        self.tokens.len()
    }

    pub fn is_empty(&self) -> bool {
        self.tokens.is_empty()
    }
}
