//! Which file each converted row goes to, and how many times.

use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64;

use crate::account::Account;
use crate::split::HeldOut;
use crate::spool::Spool;

/// In place of a number of copies in the training file.
pub const HELD_OUT: u16 = u16::MAX;

/// Each row's copies. `parts` has each source's end among the rows, its weight and its account.
/// Other shards' rows have none, and held-out rows count only where this one `writes_held_out`.
pub fn deal<'a>(
    Spool { keys, is_own, .. }: &Spool,
    (held_out, writes_held_out): (&HeldOut, bool),
    parts: impl Iterator<Item = (usize, f64, &'a mut Account)>,
    seed: u64,
) -> Vec<u16> {
    let mut copies: Vec<u16> = keys
        .iter()
        .enumerate()
        .map(|(row, &key)| if held_out.contains(row, key) { HELD_OUT } else { 0 })
        .collect();
    let (mut start, mut random) = (0, Pcg64::seed_from_u64(seed));
    for (end, weight, account) in parts {
        let (rows, is_own) = (&mut copies[start..end], &is_own[start..end]);
        start = end;
        let training = rows.iter().filter(|&&copies| copies != HELD_OUT).count() as u64;
        let written = (weight * training as f64).round() as u64;
        // Every row is written as often, and a seeded choice of just enough rows once more.
        let (each, mut extra) = (written / training.max(1), written % training.max(1));
        for (copies, left) in rows.iter_mut().filter(|copies| **copies != HELD_OUT).zip((1..=training).rev())
        {
            let is_chosen = extra > 0 && random.random_range(0..left) < extra;
            extra -= u64::from(is_chosen);
            *copies = each as u16 + u16::from(is_chosen);
        }
        let (counts, mut left_out) = (&mut account.counts, 0);
        for (copies, &is_own) in rows.iter_mut().zip(is_own) {
            match *copies {
                HELD_OUT => {
                    counts.read = counts.read + u64::from(writes_held_out) - u64::from(is_own);
                    counts.held_out += u64::from(writes_held_out);
                    *copies = if writes_held_out { HELD_OUT } else { 0 };
                }
                _ if !is_own => *copies = 0,
                0 => left_out += 1,
                some => {
                    counts.written += u64::from(some);
                    counts.repeated += u64::from(some - 1);
                }
            }
        }
        account.drop("left out for a weight under 1", left_out);
    }
    copies
}
