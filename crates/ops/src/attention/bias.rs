//! T5's learned bias for how far a key lies from its query.

use crate::Param;

#[derive(Clone, Copy, Debug)]
pub struct RelativeBias {
    /// `[buckets, heads]`, with 4 to [`Self::MOST_BUCKETS`] buckets.
    pub table: Param,
    /// Keys this far away or farther share a bucket. Over half the buckets, and up to [`Self::FARTHEST`].
    pub reach: usize,
}

impl RelativeBias {
    pub const MOST_BUCKETS: usize = 128;
    pub const FARTHEST: usize = 1024;

    /// The bucket of each offset of a key from its query, from `-reach` to `reach`. Near keys have a bucket
    /// each and far ones share by their logarithm. Without a causal mask, each direction gets half.
    pub(super) fn buckets(self, causal: bool) -> Vec<u32> {
        let count = if causal { self.table.rows } else { self.table.rows / 2 };
        let exact = count / 2;
        let span = (self.reach as f64 / exact as f64).ln() as f32;
        let by_distance = |distance: usize| match distance < exact {
            true => distance,
            false => (exact
                + ((distance as f32 / exact as f32).ln() / span * (count - exact) as f32) as usize)
                .min(count - 1),
        };
        let ahead = (1..=self.reach).map(|distance| if causal { 0 } else { count + by_distance(distance) });
        (0..=self.reach).rev().map(by_distance).chain(ahead).map(|bucket| bucket as u32).collect()
    }
}
