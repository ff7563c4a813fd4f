//! A seeded shuffle in bounded memory.
//!
//! The file is cut into lanes that are read side by side, each through its row groups in a random
//! order, so rows come from all over even a sorted file. They pass through a pool, from which each
//! is drawn at random. A file that fits in the pool gets a uniform shuffle.

use std::sync::Arc;

use anyhow::Result;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64;

use crate::Kind;
use crate::rows::{Group, Rows, Slot, stretches};

const LANES: u64 = 16;
const POOL_ROWS: usize = 16 * 1024;
/// Counted by the row groups' means, so that a reader need not decode a row to know when it is drawn.
const POOL_VALUES: u64 = 8 * 1024 * 1024;
/// A lane that starts inside a row group decodes the values before it: about a second for this many.
const SKIP_BUDGET: u64 = 100_000_000;

pub(crate) struct Shuffled {
    /// Each lane, with the number of rows left in it.
    lanes: Vec<(Rows, u64)>,
    pool: Vec<Slot>,
    pool_values: u64,
    rng: Pcg64,
}

impl Shuffled {
    pub(crate) fn new(groups: &[Arc<Group>], kind: Kind, seed: u64, epoch: u64) -> Self {
        let mut rng = Pcg64::seed_from_u64(Pcg64::seed_from_u64(seed).random::<u64>() ^ epoch);
        let mut lanes = Vec::new();
        for &[start, end] in lane_bounds(groups).array_windows() {
            let mut stretches = stretches(groups, start..end);
            stretches.shuffle(&mut rng);
            lanes.push((Rows::new(kind, stretches), end - start));
        }
        Self { lanes, pool: Vec::new(), pool_values: 0, rng }
    }

    /// The next row of a lane chosen by what it has left, so that all lanes end together.
    fn read(&mut self) -> Option<Result<Slot>> {
        let unread: u64 = self.lanes.iter().map(|(_, left)| left).sum();
        let mut ticket = (unread > 0).then(|| self.rng.random_range(0..unread))?;
        for (rows, left) in &mut self.lanes {
            if ticket < *left {
                *left -= 1;
                return rows.next();
            }
            ticket -= *left;
        }
        None
    }
}

impl Iterator for Shuffled {
    type Item = Result<Slot>;

    fn next(&mut self) -> Option<Result<Slot>> {
        while self.pool.len() < POOL_ROWS && self.pool_values < POOL_VALUES {
            match self.read() {
                Some(Ok(row)) => {
                    self.pool_values += row.values.min(POOL_VALUES);
                    self.pool.push(row);
                }
                Some(Err(error)) => {
                    (self.lanes, self.pool) = Default::default();
                    return Some(Err(error));
                }
                None => break,
            }
        }
        let index = (!self.pool.is_empty()).then(|| self.rng.random_range(0..self.pool.len()))?;
        let row = self.pool.swap_remove(index);
        self.pool_values -= row.values.min(POOL_VALUES);
        Some(Ok(row))
    }
}

/// The first row of each lane, then the number of rows.
fn lane_bounds(groups: &[Arc<Group>]) -> Vec<u64> {
    let rows = groups.last().map_or(0, |group| group.rows.end);
    let starts = Vec::from_iter(groups.iter().map(|group| group.rows.start).chain([rows]));
    let group_start = |row: u64| starts[starts.partition_point(|&start| start <= row) - 1];
    let even = |lanes: u64| {
        (0..=lanes).map(move |lane| (u128::from(rows) * u128::from(lane) / u128::from(lanes)) as u64)
    };

    let mut bounds: Vec<u64> = even(LANES).map(group_start).collect();
    bounds.dedup();
    if bounds.len() as u64 > LANES / 2 {
        return bounds;
    }
    // Too few row groups: lanes must start inside them, and the larger they are the fewer can.
    let affordable_rows = SKIP_BUDGET / groups.iter().map(|group| group.values_per_row).max().unwrap_or(1);
    let skipped_rows = |lanes| even(lanes).fold(0u64, |sum, row| sum.saturating_add(row - group_start(row)));
    let lanes = (2..=LANES).rev().find(|&lanes| skipped_rows(lanes) <= affordable_rows);
    even(lanes.unwrap_or(2)).collect()
}
