//! Near duplicates, by MinHash over three-word runs.

use std::collections::HashMap;
use std::sync::LazyLock;

use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64;

use super::words::Words;

const RUN: usize = 3;
const HASHES: usize = 128;
/// Rows are compared only if they agree on a whole band. Those that share 85% do, 99 times in 100.
const BAND: usize = 8;
/// Four fifths.
const FEWEST_EQUAL: usize = 103;

/// A byte of the least value that each hash function takes.
pub type Signature = [u8; HASHES];

static MULTIPLIERS: LazyLock<[u32; HASHES]> = LazyLock::new(|| {
    let mut random = Pcg64::seed_from_u64(0);
    std::array::from_fn(|_| random.random::<u32>() | 1)
});

/// `None` if there is no word.
pub fn signature(texts: &[Words]) -> Option<Box<Signature>> {
    let (mut least, multipliers) = ([i32::MAX; HASHES], &*MULTIPLIERS);
    for run in texts.iter().flat_map(|text| text.runs_or_all(RUN)) {
        let run = (run ^ run >> 32) as u32;
        for (least, multiplier) in least.iter_mut().zip(multipliers) {
            *least = run.wrapping_mul(*multiplier).cast_signed().min(*least);
        }
    }
    texts.iter().any(|text| text.count() > 0).then(|| Box::new(least.map(|value| value as u8)))
}

#[derive(Default)]
pub struct Index {
    signatures: Vec<Signature>,
    /// For each band, the first row that had each value in it.
    bands: [HashMap<u32, u32>; HASHES / BAND],
}

impl Index {
    /// Adds a row, unless it is near one that was added before.
    pub fn insert(&mut self, signature: &Signature) -> bool {
        let keys =
            || signature.as_chunks::<BAND>().0.iter().map(|band| xxhash_rust::xxh3::xxh3_64(band) as u32);
        let is_near = |&row: &u32| {
            self.signatures[row as usize].iter().zip(signature).filter(|(a, b)| a == b).count()
                >= FEWEST_EQUAL
        };
        if self.bands.iter().zip(keys()).any(|(band, key)| band.get(&key).is_some_and(is_near)) {
            return false;
        }
        for (band, key) in self.bands.iter_mut().zip(keys()) {
            band.entry(key).or_insert(self.signatures.len() as u32);
        }
        self.signatures.push(*signature);
        true
    }
}
