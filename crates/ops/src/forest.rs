//! A batch as one flat run of tokens, cut into segments that may continue one another.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use anyhow::Result;

use crate::cuda::{Buffer, Gpu};

/// Names a segment of one [`Forest`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SegmentId(usize);

#[derive(Clone, Debug)]
pub(crate) struct Segment {
    /// Its tokens' rows in the batch.
    pub rows: Range<usize>,
    /// Its first token's.
    pub position: usize,
    pub parent: Option<usize>,
    /// The key rows it attends to, in position order. The last range ends with its own tokens.
    pub visible: Vec<Range<usize>>,
    /// The rows of an encoder's output that it reads.
    pub source: Range<usize>,
}

/// Token segments without padding. A child attends to its ancestors and continues their positions, so a
/// prompt is computed once however many answers follow it. Nothing else crosses between segments.
/// Clones share the content.
#[derive(Clone, Default)]
pub struct Forest(Arc<Content>);

#[derive(Clone, Default)]
struct Content {
    tokens: Vec<u32>,
    positions: Vec<u32>,
    segments: Vec<Segment>,
    /// Each tree's segments. A tree's rows are contiguous.
    trees: Vec<Range<usize>>,
    /// By [`Table`].
    uploads: [OnceLock<Buffer>; 6],
}

/// What every layer's kernels read of a forest, so that it goes to the GPU once.
#[derive(Clone, Copy)]
pub(crate) enum Table {
    Positions,
    CacheSlots,
    /// Attention's tiles. A forest has one kind of mask within it, and one for its source.
    Queries,
    Keys,
    SourceQueries,
    SourceKeys,
}

/// A forest as an encoder-decoder reads it.
pub struct Split {
    /// The roots alone.
    pub prompts: Forest,
    /// The same segments with a start token in place of each root. Each tree reads its prompt.
    pub answers: Forest,
    /// For each row of the whole forest, the row of `answers` that predicts the same token.
    pub answer_rows: Vec<u32>,
}

impl Forest {
    /// Starts a new tree.
    pub fn push_root(&mut self, tokens: &[u32]) -> SegmentId {
        self.push_tree(tokens, Vec::new(), self.len(), 0..0)
    }

    /// Adds a continuation of `parent`, which must be in the latest tree.
    pub fn push_child(&mut self, parent: SegmentId, tokens: &[u32]) -> SegmentId {
        assert!(
            self.trees().last().is_some_and(|tree| tree.contains(&parent.0)),
            "parent is in an earlier tree"
        );
        let Segment { visible, source, .. } = self.segment(parent).clone();
        self.push(tokens, Some(parent.0), (visible, self.len()), source)
    }

    /// Starts a tree whose tokens follow the key rows `before` and whose own keys start at `first_key`.
    pub(crate) fn push_tree(
        &mut self,
        tokens: &[u32],
        before: Vec<Range<usize>>,
        first_key: usize,
        source: Range<usize>,
    ) -> SegmentId {
        self.push(tokens, None, (before, first_key), source)
    }

    fn push(
        &mut self,
        tokens: &[u32],
        parent: Option<usize>,
        (mut visible, first_key): (Vec<Range<usize>>, usize),
        source: Range<usize>,
    ) -> SegmentId {
        let position = visible.iter().map(Range::len).sum();
        match visible.last_mut() {
            Some(last) if last.end == first_key => last.end += tokens.len(),
            _ => visible.push(first_key..first_key + tokens.len()),
        }
        let (rows, index) = (self.len()..self.len() + tokens.len(), self.segments().len());
        let content = Arc::make_mut(&mut self.0);
        content.segments.push(Segment { rows, position, parent, visible, source });
        content.tokens.extend_from_slice(tokens);
        content.positions.extend((position as u32..).take(tokens.len()));
        content.uploads = Default::default();
        match content.trees.last_mut().filter(|_| parent.is_some()) {
            Some(tree) => tree.end += 1,
            None => content.trees.push(index..index + 1),
        }
        SegmentId(index)
    }

    /// A forest of roots in runs of up to so many tokens, each of which goes through a cache as the whole would.
    pub fn pieces(&self, most_tokens: usize) -> Vec<Self> {
        let mut pieces: Vec<Self> = Vec::new();
        for Segment { rows, parent, source, .. } in self.segments() {
            assert!(parent.is_none());
            let piece = pieces.pop_if(|piece| piece.len() + rows.len() <= most_tokens).unwrap_or_default();
            pieces.push_mut(piece).push_tree(
                &self.tokens()[rows.clone()],
                Vec::new(),
                rows.start,
                source.clone(),
            );
        }
        pieces
    }

    /// Segments keep their ids in the answers.
    pub fn split(&self, start_token: u32) -> Split {
        let (mut prompts, mut answers, mut answer_rows) = (Self::default(), Self::default(), Vec::new());
        for segment in self.segments() {
            let (tokens, first) = (&self.tokens()[segment.rows.clone()], answers.len() as u32);
            if let Some(parent) = segment.parent {
                answers.push_child(SegmentId(parent), tokens);
                answer_rows.extend(first..answers.len() as u32);
            } else {
                let prompt = prompts.push_root(tokens);
                answers.push_tree(&[start_token], Vec::new(), answers.len(), prompts.rows(prompt));
                answer_rows.resize(segment.rows.end, first);
            }
        }
        Split { prompts, answers, answer_rows }
    }

    pub(crate) fn segment(&self, id: SegmentId) -> &Segment {
        &self.segments()[id.0]
    }

    pub(crate) fn segments(&self) -> &[Segment] {
        &self.0.segments
    }

    pub(crate) fn trees(&self) -> &[Range<usize>] {
        &self.0.trees
    }

    pub(crate) fn uploaded(
        &self,
        gpu: &'static Gpu,
        table: Table,
        build: impl FnOnce() -> Vec<u32>,
    ) -> Result<&Buffer> {
        let upload = &self.0.uploads[table as usize];
        match upload.get() {
            Some(buffer) => Ok(buffer),
            None => gpu.upload(&build()).map(|buffer| upload.get_or_init(|| buffer)),
        }
    }

    /// The rows of a segment's own tokens.
    pub fn rows(&self, id: SegmentId) -> Range<usize> {
        self.segment(id).rows.clone()
    }

    /// The rows of each tree in turn.
    pub fn tree_rows(&self) -> impl Iterator<Item = Range<usize>> {
        self.trees()
            .iter()
            .map(|tree| self.segments()[tree.start].rows.start..self.segments()[tree.end - 1].rows.end)
    }

    pub fn tokens(&self) -> &[u32] {
        &self.0.tokens
    }

    pub fn positions(&self) -> &[u32] {
        &self.0.positions
    }

    pub fn len(&self) -> usize {
        self.tokens().len()
    }

    pub fn is_empty(&self) -> bool {
        self.tokens().is_empty()
    }
}
