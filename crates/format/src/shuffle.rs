//! A seeded shuffle in bounded memory.
//!
//! The file is cut into lanes that are read side by side, each through its row groups in a random
//! order, so rows come from all over even a sorted file. They pass through a pool, from which each
//! is drawn at random. A file that fits in the pool gets a uniform shuffle.

use anyhow::Result;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64;

use crate::prepared::Rows;
use crate::{Kind, PreparedFile, Row};

const LANES: u64 = 16;
const POOL_ROWS: usize = 16 * 1024;
const POOL_TOKENS: usize = 4 * 1024 * 1024;
/// A lane that starts inside a row group decodes the values before it: about a second for this many.
const SKIP_BUDGET: u64 = 100_000_000;

pub(crate) struct Shuffled {
    /// Each lane, with the number of rows left in it.
    lanes: Vec<(Rows, u64)>,
    pool: Vec<Row>,
    pool_tokens: usize,
    rng: Pcg64,
}

impl Shuffled {
    pub(crate) fn new(file: &PreparedFile, kind: Kind, seed: u64, epoch: u64) -> Result<Self> {
        let mut rng = Pcg64::seed_from_u64(Pcg64::seed_from_u64(seed).random::<u64>() ^ epoch);
        let mut lanes = Vec::new();
        for &[start, end] in lane_bounds(file).array_windows() {
            let mut stretches = file.stretches(start..end);
            stretches.shuffle(&mut rng);
            lanes.push((file.read(kind, stretches)?, end - start));
        }
        Ok(Self { lanes, pool: Vec::new(), pool_tokens: 0, rng })
    }

    /// The next row of a lane chosen by what it has left, so that all lanes end together.
    fn read(&mut self) -> Option<Result<Row>> {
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
    type Item = Result<Row>;

    fn next(&mut self) -> Option<Result<Row>> {
        while self.pool.len() < POOL_ROWS && self.pool_tokens < POOL_TOKENS {
            match self.read() {
                Some(Ok(row)) => {
                    self.pool_tokens += row.length();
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
        self.pool_tokens -= row.length();
        Some(Ok(row))
    }
}

/// The first row of each lane, then the number of rows.
fn lane_bounds(file: &PreparedFile) -> Vec<u64> {
    let starts = file.group_starts();
    let group_start = |row: u64| starts[starts.partition_point(|&start| start <= row) - 1];
    let even = |lanes: u64| {
        (0..=lanes).map(move |lane| (u128::from(file.rows()) * u128::from(lane) / u128::from(lanes)) as u64)
    };

    let mut bounds: Vec<u64> = even(LANES).map(group_start).collect();
    bounds.dedup();
    if bounds.len() as u64 > LANES / 2 {
        return bounds;
    }
    // Too few row groups: lanes must start inside them, and the larger they are the fewer can.
    let affordable_rows = SKIP_BUDGET / file.values_per_row();
    let skipped_rows = |lanes| even(lanes).fold(0u64, |sum, row| sum.saturating_add(row - group_start(row)));
    let lanes = (2..=LANES).rev().find(|&lanes| skipped_rows(lanes) <= affordable_rows);
    even(lanes.unwrap_or(2)).collect()
}
