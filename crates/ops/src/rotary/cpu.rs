use super::Rotary;
use crate::cpu::{rows, vectorized};
use crate::{Array, Forest};

/// `direction` is 1, or -1 to turn back.
pub fn turn(rotary: &Rotary, input: &Array, forest: &Forest, direction: f32) -> Array {
    let (input, half) = (input.matrix(), rotary.frequencies.len());
    // Positions repeat from tree to tree, and a decoding step has a few large ones.
    let mut positions = forest.positions().to_vec();
    positions.sort_unstable();
    positions.dedup();
    let angles = rows::build(positions.len(), 2 * half, |index, row| {
        for (pair, frequency) in rotary.frequencies.iter().enumerate() {
            (row[pair], row[half + pair]) = (direction * positions[index] as f32 * frequency).sin_cos();
        }
    });
    rows::array(input.rows, input.cols, |index, row| {
        row.copy_from_slice(input.row(index));
        let place = positions.partition_point(|&position| position < forest.positions()[index]);
        let (sines, cosines) = angles[place * 2 * half..][..2 * half].split_at(half);
        vectorized!(for head in row.chunks_exact_mut(2 * half).take(rotary.turned_heads) {
            let (firsts, seconds) = head.split_at_mut(half);
            for ((x, y), (sine, cosine)) in firsts.iter_mut().zip(seconds).zip(sines.iter().zip(cosines)) {
                (*x, *y) = (*x * cosine - *y * sine, *y * cosine + *x * sine);
            }
        })
    })
}
