//! Sharing work among the processes of a job. With one process, everything here is a plain call.
//!
//! Every process sees each whole batch and computes a share of it. So counts, whitening and the KL's control need
//! no code of their own, and no result depends on the number of processes by more than rounding.

mod launcher;

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fmt;

use anyhow::{Error, Result, ensure};
use rlhf_ops::cluster::all_gather;
pub use rlhf_ops::cluster::place;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use self::launcher::{default_threads, end, join};

/// What a process may send.
pub trait Message: Serialize + DeserializeOwned {}

impl<T: Serialize + DeserializeOwned> Message for T {}

/// The process that prints, downloads and writes the run's folder.
pub fn is_leader() -> bool {
    place().rank == 0
}

/// Another process has [reported a failure](report_failure).
#[derive(Debug)]
pub struct FailedElsewhere(String);

impl fmt::Display for FailedElsewhere {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for FailedElsewhere {}

fn exchange(own: Result<&impl Serialize, String>) -> Result<Vec<Vec<u8>>> {
    Ok(all_gather(rmp_serde::to_vec_named(&own)?))
}

/// What each process has, in order of rank.
pub fn gather<T: Message>(own: T) -> Result<Vec<T>> {
    if place().size == 1 {
        return Ok(vec![own]);
    }
    let (sent, mut own) = (exchange(Ok(&own))?, Some(own));
    let read = |(rank, bytes): (usize, Vec<u8>)| match own.take_if(|_| rank == place().rank) {
        Some(own) => Ok(own),
        None => Ok(rmp_serde::from_slice::<Result<T, String>>(&bytes)?.map_err(FailedElsewhere)?),
    };
    sent.into_iter().enumerate().map(read).collect()
}

/// Takes the place of this process's next [`gather`], which then fails in all the others. So they all go on from
/// one point, and can still save together.
pub fn report_failure(error: &Error) -> Result<()> {
    exchange(Err::<&(), _>(format!("in process {}: {error:#}", place().rank))).map(drop)
}

/// The places of this process's items, ascending. The dearest go first, each to whoever has least so far.
fn own_places(costs: impl IntoIterator<Item = usize>) -> Vec<usize> {
    let mut items: Vec<_> = costs.into_iter().enumerate().collect();
    items.sort_by_key(|&(_, cost)| Reverse(cost));
    let mut loads: BinaryHeap<_> = (0..place().size).map(|rank| Reverse((0, rank))).collect();
    items.retain(|&(_, cost)| {
        let Reverse((load, rank)) = &mut *loads.peek_mut().expect("there is a process");
        *load += cost.max(1);
        *rank == place().rank
    });
    let mut places: Vec<_> = items.into_iter().map(|(place, _)| place).collect();
    places.sort_unstable();
    places
}

/// This process's items, in their order.
pub fn own<T: Clone>(items: &[T], cost: impl Fn(&T) -> usize) -> Vec<T> {
    own_places(items.iter().map(cost)).into_iter().map(|place| items[place].clone()).collect()
}

/// Everyone's items, in the order of the places that they come with.
pub fn merge<T: Message>(own: Vec<(usize, T)>) -> Result<Vec<T>> {
    let mut all: Vec<_> = gather(own)?.into_iter().flatten().collect();
    all.sort_by_key(|&(place, _)| place);
    Ok(all.into_iter().map(|(_, item)| item).collect())
}

/// A result for each item. `work` gives those of this process's items, if it has any.
pub fn map<T: Clone, U: Message>(
    items: &[T],
    cost: impl Fn(&T) -> usize,
    work: impl FnOnce(&[T]) -> Result<Vec<U>>,
) -> Result<Vec<U>> {
    let places = own_places(items.iter().map(cost));
    let own: Vec<_> = places.iter().map(|&place| items[place].clone()).collect();
    let results = if own.is_empty() { Vec::new() } else { work(&own)? };
    ensure!(results.len() == own.len(), "{} items gave {} results", own.len(), results.len());
    merge(places.into_iter().zip(results).collect())
}
