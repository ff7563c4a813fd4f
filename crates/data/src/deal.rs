//! Which file each converted row goes to, and how many times.

use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64;

use crate::account::Account;
use crate::split::HeldOut;

/// In place of a number of copies in the training file.
pub const HELD_OUT: u16 = u16::MAX;

/// Each row's copies. `parts` has each source's end among the rows, its weight and its account.
pub fn deal<'a>(
    keys: &[u64],
    held_out: &HeldOut,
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
        let rows = &mut copies[std::mem::replace(&mut start, end)..end];
        let training = rows.iter().filter(|&&copies| copies != HELD_OUT).count() as u64;
        let (written, held) = ((weight * training as f64).round() as u64, rows.len() as u64 - training);
        // Every row is written as often, and a seeded choice of just enough rows once more.
        let (each, mut extra) = (written / training.max(1), written % training.max(1));
        for (copies, left) in rows.iter_mut().filter(|copies| **copies != HELD_OUT).zip((1..=training).rev())
        {
            let is_chosen = extra > 0 && random.random_range(0..left) < extra;
            extra -= u64::from(is_chosen);
            *copies = each as u16 + u16::from(is_chosen);
        }
        (account.counts.written, account.counts.held_out) = (written, held);
        account.counts.repeated = written.saturating_sub(training);
        account.drop("left out for a weight under 1", training.saturating_sub(written));
    }
    copies
}
