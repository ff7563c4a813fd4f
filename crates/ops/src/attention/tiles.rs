//! Cuts attention into work for a GPU's blocks. A tile is a few rows of queries with the spans of keys that
//! they see, or a few rows of keys with the spans of queries that see them.

use std::cmp::Reverse;
use std::ops::Range;

use super::Call;

/// The most rows in a tile.
pub const TILE: usize = 64;

/// Consecutive rows at consecutive positions.
#[derive(Clone)]
struct Span {
    rows: Range<usize>,
    position: usize,
}

impl Span {
    /// Its part within some positions.
    fn within(&self, positions: Range<usize>) -> Option<Self> {
        let (start, end) =
            (positions.start.max(self.position), positions.end.min(self.position + self.rows.len()));
        let row = |position| self.rows.start + position - self.position;
        (start < end).then(|| Self { rows: row(start)..row(end), position: start })
    }

    fn words(&self) -> [u32; 3] {
        [self.rows.start, self.rows.len(), self.position].map(|word| word as u32)
    }
}

/// Rows on one side, and all that they meet on the other.
pub struct Meeting {
    own: Span,
    others: Vec<Span>,
}

pub fn of_queries(call: &Call) -> Vec<Meeting> {
    let meetings = call.forest.segments().iter().map(|segment| {
        let others = call.keys(segment).iter().scan(0, |seen, rows| {
            *seen += rows.len();
            Some(Span { rows: rows.clone(), position: *seen - rows.len() })
        });
        Meeting {
            own: Span { rows: segment.rows.clone(), position: segment.position },
            others: others.collect(),
        }
    });
    meetings.collect()
}

pub fn of_keys(call: &Call) -> Vec<Meeting> {
    let (forest, segments) = (&call.forest, call.forest.segments());
    if call.is_across {
        let meetings = forest.trees().iter().zip(forest.tree_rows()).map(|(tree, rows)| Meeting {
            own: Span { rows: segments[tree.start].source.clone(), position: 0 },
            others: vec![Span { rows, position: 0 }],
        });
        return meetings.collect();
    }
    let own = |index: usize| Span { rows: segments[index].rows.clone(), position: segments[index].position };
    let mut meetings: Vec<_> =
        (0..segments.len()).map(|index| Meeting { own: own(index), others: Vec::new() }).collect();
    for index in 0..segments.len() {
        for seen in std::iter::successors(Some(index), |&seen| segments[seen].parent) {
            meetings[seen].others.push(own(index));
        }
    }
    meetings
}

/// The number of tiles, then each as `Tile` in kernels.cu, then their spans. `met` gives the positions that a
/// tile at some positions meets.
pub fn table(meetings: &[Meeting], met: impl Fn(Range<usize>) -> Range<usize>) -> Vec<u32> {
    let mut tiles = Vec::new();
    for Meeting { own, others } in meetings {
        for start in (own.position..own.position + own.rows.len()).step_by(TILE) {
            let Some(own) = own.within(start..start + TILE) else { continue };
            let positions = met(start..start + own.rows.len());
            tiles.push(Meeting {
                own,
                others: others.iter().filter_map(|span| span.within(positions.clone())).collect(),
            });
        }
    }
    // With the longest first, no block is left running alone at the end.
    tiles.sort_by_cached_key(|tile| Reverse(tile.others.iter().map(|span| span.rows.len()).sum::<usize>()));
    let (mut words, mut spans) = (vec![tiles.len() as u32], Vec::new());
    for Meeting { own, others } in &tiles {
        words.extend(
            own.words().into_iter().chain([spans.len(), spans.len() + others.len()].map(|end| end as u32)),
        );
        spans.extend(others.iter().map(Span::words));
    }
    words.extend(spans.as_flattened());
    words
}
