//! The kernel: one tile of the output, whose sums stay in registers.

use crate::cpu::product::Output;
use crate::cpu::{Matrix, vectorized};

pub const LANES: usize = 16;
/// 24 vectors of sums, 4 of the right operand and the left's broadcasts fill AVX-512's 32 registers.
pub const ROWS: usize = 6;
const VECTORS: usize = 4;
pub const COLS: usize = VECTORS * LANES;

/// Both operands hold pairs. Its methods need `out` to be valid for `left.rows` rows of `cols` floats.
pub struct Tile<'a> {
    pub out: Output,
    /// Up to [`ROWS`] rows.
    pub left: Matrix<'a>,
    pub right: &'a [[f32; COLS]],
    /// How many of its columns count.
    pub cols: usize,
}

pub fn is_native() -> bool {
    cfg_select! {
        target_arch = "x86_64" => is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bf16"),
        _ => false,
    }
}

impl Tile<'_> {
    /// `dot` adds to each of its sums the products of one pair with that lane's pair.
    #[inline(always)]
    unsafe fn run<Sums: Copy>(
        self,
        zero: Sums,
        dot: impl Fn(Sums, f32, &[f32; LANES]) -> Sums,
        floats: impl Fn(Sums) -> [f32; LANES],
    ) {
        let (mut left, depth) = ([&[][..]; ROWS], self.right.len());
        for (row, pairs) in left.iter_mut().enumerate() {
            *pairs = &self.left.row(row.min(self.left.rows - 1))[..depth];
        }
        let mut sums = [[zero; VECTORS]; ROWS];
        for (index, right) in self.right.iter().enumerate() {
            for (sums, left) in sums.iter_mut().zip(left) {
                for (sums, right) in sums.iter_mut().zip(right.as_chunks().0) {
                    *sums = dot(*sums, left[index], right);
                }
            }
        }
        let mut values = [[[0.0; LANES]; VECTORS]; ROWS];
        for (values, &sums) in values.as_flattened_mut().iter_mut().zip(sums.as_flattened()) {
            *values = floats(sums);
        }
        for (row, values) in values[..self.left.rows].iter().enumerate() {
            // SAFETY: the caller vouches for it. With the usual width as a constant, no loop is left.
            unsafe {
                match self.cols {
                    COLS => self.out.put_row(row, values.as_flattened()),
                    cols => self.out.put_row(row, &values.as_flattened()[..cols]),
                }
            }
        }
    }

    /// The CPU must have the instruction.
    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx512f,avx512bf16")]
    pub unsafe fn native(self) {
        use std::arch::x86_64::{
            __m512, __m512bh, _MM_HINT_T1, _mm_prefetch, _mm512_dpbf16_ps, _mm512_set1_ps, _mm512_setzero_ps,
        };
        use std::mem::transmute;

        // The output's rows are far apart, and can be on their way while the sums are made.
        for (row, vector) in (0..self.left.rows).flat_map(|row| (0..VECTORS).map(move |vector| (row, vector)))
        {
            _mm_prefetch::<_MM_HINT_T1>(self.out.at(row, vector * LANES).start.cast());
        }
        // SAFETY: these types have one size, and any bits are valid in each. The caller vouches for the rest.
        unsafe {
            let dot = |sums, left, right: &[f32; LANES]| {
                let left = transmute::<__m512, __m512bh>(_mm512_set1_ps(left));
                _mm512_dpbf16_ps(sums, left, transmute::<[f32; LANES], __m512bh>(*right))
            };
            self.run(_mm512_setzero_ps(), dot, |sums| transmute::<__m512, [f32; LANES]>(sums));
        }
    }

    #[cfg(not(target_arch = "x86_64"))]
    pub unsafe fn native(self) {
        unreachable!("no other CPU is said to have it")
    }

    /// As Intel's manual defines the instruction, except that subnormal numbers are not flushed to zero.
    pub unsafe fn emulated(self) {
        let dot = |mut sums: [f32; LANES], left: f32, right: &[f32; LANES]| {
            let halves = |pair: f32| {
                (f32::from_bits(pair.to_bits() << 16), f32::from_bits(pair.to_bits() & 0xffff_0000))
            };
            // A product of two bf16 numbers is exact in f32.
            for (sum, &right) in sums.iter_mut().zip(right) {
                let (left, right) = (halves(left), halves(right));
                *sum = *sum + left.1 * right.1 + left.0 * right.0;
            }
            sums
        };
        // SAFETY: the caller vouches for it.
        vectorized!(unsafe { self.run([0.0; LANES], dot, |sums| sums) });
    }
}
