//! The processes that train one model together. A process that has not [joined](join) any is a cluster of one.
//!
//! Every process must make the same calls here, in the same order.

#[cfg_attr(not(feature = "mpi"), path = "alone.rs")]
mod mpi;
mod sharded;
mod shards;

use std::sync::OnceLock;

use anyhow::Result;

pub use self::mpi::leave;
pub(crate) use self::mpi::{await_exchanges, start_exchange};
pub use self::sharded::end_reading;
pub(crate) use self::sharded::{Sharded, serve};
pub(crate) use self::shards::{Part, Shards};
use crate::Precision;

/// Where this process stands among the others.
#[derive(Clone, Copy)]
pub struct Place {
    /// From 0, which leads.
    pub rank: usize,
    pub size: usize,
    /// Among those on its own machine.
    pub local_rank: usize,
    pub local_size: usize,
}

static PLACE: OnceLock<Place> = OnceLock::new();

/// Fails in a build without the `mpi` feature.
pub fn join() -> Result<Place> {
    mpi::join().map(|place| *PLACE.get_or_init(|| place))
}

pub fn place() -> Place {
    PLACE.get().copied().unwrap_or(Place { rank: 0, size: 1, local_rank: 0, local_size: 1 })
}

/// Ends every process, if there are others, wherever they are waiting.
pub fn abort(status: u8) {
    if place().size > 1 {
        mpi::abort(status);
    }
}

/// Each process's bytes, in order of rank.
pub fn all_gather(mut own: Vec<u8>) -> Vec<Vec<u8>> {
    let Place { rank, size, .. } = place();
    if size == 1 {
        return vec![own];
    }
    let lengths = mpi::all_lengths(own.len());
    let receive = |(sender, len)| {
        let mut bytes = if sender == rank { std::mem::take(&mut own) } else { vec![0; len] };
        // MPI counts in an `int`.
        bytes.chunks_mut(1 << 30).for_each(|chunk| mpi::broadcast(sender, chunk));
        bytes
    };
    lengths.into_iter().enumerate().map(receive).collect()
}

/// Work in place on a stretch of memory that has an equal part for each process.
#[derive(Clone, Copy)]
#[cfg_attr(not(any(feature = "mpi", feature = "cuda")), expect(dead_code))]
pub(crate) struct Exchange {
    pub collective: Collective,
    pub address: u64,
    /// The numbers in one part.
    pub part_len: usize,
    pub precision: Precision,
}

#[derive(Clone, Copy)]
pub(crate) enum Collective {
    /// A process's own part becomes the sum of everyone's numbers there, which are f32.
    ReduceScatter,
    /// Each part becomes what its own process has there.
    AllGather,
}
