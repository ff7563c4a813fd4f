//! A text as its words, whatever their case and whatever stands between them.

use xxhash_rust::xxh3::xxh3_64;

const BASE: u64 = 0x9e37_79b9_7f4a_7c15;
/// Scripts from here on, Chinese and Japanese among them, may have no spaces. Each character is a word.
const UNSPACED: char = '\u{2e80}';

/// They tell one sum from another.
const OPERATORS: &str = "+*/^=<>";

fn stands_alone(c: char) -> bool {
    c >= UNSPACED || !c.is_alphanumeric()
}

/// A polynomial hash of every prefix, from which that of any run of words takes one step.
pub struct Words(Vec<u64>);

impl Words {
    pub fn new(text: &str) -> Self {
        let mut prefixes = vec![0u64];
        let text = text.to_lowercase();
        let runs = text.split(|c: char| !c.is_alphanumeric() && !OPERATORS.contains(c));
        // Each run is cut after such a character, and then before it.
        let parts = runs.flat_map(|run| run.split_inclusive(stands_alone));
        let words =
            parts.flat_map(|part| <[_; 2]>::from(part.split_at(part.trim_end_matches(stands_alone).len())));
        for word in words.filter(|word| !word.is_empty()) {
            prefixes
                .push(prefixes[prefixes.len() - 1].wrapping_mul(BASE).wrapping_add(xxh3_64(word.as_bytes())));
        }
        Self(prefixes)
    }

    pub fn count(&self) -> usize {
        self.0.len() - 1
    }

    /// The hash of each run of `length` words.
    pub fn runs(&self, length: usize) -> impl Iterator<Item = u64> {
        let shift = BASE.wrapping_pow(length as u32);
        self.0.windows(length + 1).map(move |run| run[length].wrapping_sub(run[0].wrapping_mul(shift)))
    }

    /// Likewise, and of a shorter text that of all its words.
    pub fn runs_or_all(&self, length: usize) -> impl Iterator<Item = u64> {
        self.runs(length.min(self.count()).max(1))
    }
}
