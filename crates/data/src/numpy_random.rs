//! The integers that NumPy's `default_rng(seed)` draws, so that a recipe makes the published rows.

use rand::Rng;
use rand_pcg::Pcg64;

pub struct NumpyRandom {
    generator: Pcg64,
    /// NumPy uses both halves of each 64-bit output, the low one first.
    high_half: Option<u32>,
}

impl NumpyRandom {
    pub fn new(seed: u64) -> Self {
        let words = seed_sequence(seed).map(u128::from);
        let join = |at: usize| (words[at] | words[at + 1] << 32) << 64 | words[at + 2] | words[at + 3] << 32;
        Self { generator: Pcg64::new(join(0), join(4)), high_half: None }
    }

    /// Uniform in `0..bound`, by Lemire's method.
    pub fn below(&mut self, bound: u32) -> u32 {
        loop {
            let word = self.high_half.take().unwrap_or_else(|| {
                let output = self.generator.next_u64();
                self.high_half = Some((output >> 32) as u32);
                output as u32
            });
            let scaled = u64::from(word) * u64::from(bound);
            if scaled as u32 >= bound.wrapping_neg() % bound {
                return (scaled >> 32) as u32;
            }
        }
    }
}

/// The first eight words of `SeedSequence(seed).generate_state`.
fn seed_sequence(seed: u64) -> [u32; 8] {
    let fold = |word: u32| word ^ word >> 16;
    let hasher = |mut factor: u32, step: u32| {
        move |word: u32| {
            let mixed = word ^ factor;
            factor = factor.wrapping_mul(step);
            fold(mixed.wrapping_mul(factor))
        }
    };
    let mut hash = hasher(0x43b0_d7e5, 0x931e_8875);
    let mut pool = [seed as u32, (seed >> 32) as u32, 0, 0].map(&mut hash);
    for from in 0..4 {
        for to in (0..4).filter(|&to| to != from) {
            pool[to] = fold(
                pool[to].wrapping_mul(0xca01_f9dd).wrapping_sub(hash(pool[from]).wrapping_mul(0x4973_f715)),
            );
        }
    }
    let mut hash = hasher(0x8b51_f9dd, 0x58f3_8ded);
    std::array::from_fn(|index| hash(pool[index % 4]))
}
