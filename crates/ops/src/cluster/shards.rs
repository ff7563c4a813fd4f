//! Which process updates which of the trained numbers.
//!
//! The flat buffer is cut into buckets, each of which travels as soon as its gradient is whole. Every bucket has
//! an equal part for each process.

use std::ops::Range;

use super::place;
use crate::layout::ALIGNMENT;

/// 32 MB of gradient, which is enough to fill a link.
const LARGEST_BUCKET: usize = 8 << 20;
const FEWEST_BUCKETS: usize = 16;
/// What a GPU's kernel can count.
const LARGEST_VIEW: usize = 1 << 30;

#[derive(Clone, Copy)]
pub struct Shards {
    /// With the padding that makes the last bucket's parts equal.
    pub len: usize,
    pub owners: usize,
    pub rank: usize,
    bucket_len: usize,
}

/// Consecutive numbers with one owner.
pub struct Part {
    pub owner: usize,
    pub flat: Range<usize>,
    /// Where they are when the owner's parts lie end to end.
    pub packed: Range<usize>,
}

impl Shards {
    /// Of `len` numbers among all processes.
    pub fn new(len: usize) -> Self {
        Self::among(len, place().size, place().rank)
    }

    /// All of them are this process's.
    pub fn whole(len: usize) -> Self {
        Self::among(len, 1, 0)
    }

    fn among(len: usize, owners: usize, rank: usize) -> Self {
        let bucket_len =
            if owners == 1 { LARGEST_VIEW } else { (len / FEWEST_BUCKETS).clamp(1, LARGEST_BUCKET) };
        let [len, bucket_len] = [len, bucket_len].map(|len| len.next_multiple_of(ALIGNMENT * owners));
        Self { len, owners, rank, bucket_len }
    }

    pub fn own_len(self) -> usize {
        self.len / self.owners
    }

    /// Those that hold any of `range`.
    pub fn buckets(self, range: Range<usize>) -> impl DoubleEndedIterator<Item = Range<usize>> {
        let indices = range.start / self.bucket_len..range.end.div_ceil(self.bucket_len);
        indices.map(move |index| index * self.bucket_len..self.len.min((index + 1) * self.bucket_len))
    }

    /// `range`, cut where its owner changes.
    pub fn parts(self, range: Range<usize>) -> impl Iterator<Item = Part> {
        let Range { start: first, end: last } = range;
        let of_bucket = move |bucket: Range<usize>| {
            let len = bucket.len() / self.owners;
            (0..self.owners).filter_map(move |owner| {
                let start = bucket.start + owner * len;
                let flat = start.max(first)..last.min(start + len);
                let packed = bucket.start / self.owners + flat.start - start;
                (!flat.is_empty()).then(|| Part { owner, packed: packed..packed + flat.len(), flat })
            })
        };
        self.buckets(range).flat_map(of_bucket)
    }

    pub fn own_parts(self, range: Range<usize>) -> impl Iterator<Item = Part> {
        self.parts(range).filter(move |part| part.owner == self.rank)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_number_has_one_owner_and_every_owner_an_equal_share() {
        for (len, owners) in [(1, 2), (5000, 3), (124_439_808, 2), (8_030_261_248, 64), (3 << 30, 1)] {
            let shards = Shards::among(len, owners, 0);
            assert!((len..len + ALIGNMENT * owners).contains(&shards.len));
            let (mut end, mut packed_ends) = (0, vec![0; owners]);
            let cut = len / 3;
            for Part { owner, flat, packed } in shards.parts(0..cut).chain(shards.parts(cut..shards.len)) {
                assert_eq!((flat.start, packed.start), (end, packed_ends[owner]));
                (end, packed_ends[owner]) = (flat.end, packed.end);
            }
            assert_eq!((end, packed_ends), (shards.len, vec![shards.len / owners; owners]));
        }
    }
}
