//! A number in f32 for each trained weight, of which a process keeps only its own.
//!
//! To save them, the leader reads one tensor at a time while the others [`serve`] it, so that no process ever
//! holds them all.

use std::borrow::Cow;
use std::ops::Range;

use anyhow::Result;

use super::{Shards, mpi, place};
use crate::storage::Storage;
use crate::{Device, Precision};

const LEADER: usize = 0;

/// Which numbers, and the start and end of a range of them.
type Request = [u64; 3];
const NO_MORE: Request = [u64::MAX; 3];

pub struct Sharded {
    /// What a request calls it.
    name: u64,
    shards: Shards,
    pub packed: Storage,
}

impl Sharded {
    /// A process's `name`s must differ.
    pub fn zeros(name: u8, device: Device, shards: Shards) -> Result<Self> {
        Ok(Self {
            name: name.into(),
            shards,
            packed: Storage::zeros(device, shards.own_len(), Precision::F32)?,
        })
    }

    /// Lets go of what is not its own among `shards`. It must be whole.
    pub fn narrow_to(&mut self, shards: Shards) -> Result<()> {
        if shards.owners > 1 {
            let mut packed = Storage::zeros(self.packed.device(), shards.own_len(), Precision::F32)?;
            for part in shards.own_parts(0..shards.len) {
                packed.write(part.packed.start, &self.packed.read(part.flat)?)?;
            }
            (self.shards, self.packed) = (shards, packed);
        }
        Ok(())
    }

    /// Keeps its own of the `floats` that begin at `start`.
    pub fn write(&mut self, start: usize, floats: &[f32]) -> Result<()> {
        self.shards.own_parts(start..start + floats.len()).try_for_each(|part| {
            self.packed.write(part.packed.start, &floats[part.flat.start - start..][..part.flat.len()])
        })
    }

    /// Where it has several owners, only the leader may call this, while the others serve.
    pub fn read(&self, range: Range<usize>) -> Result<Cow<'_, [f32]>> {
        if self.shards.owners == 1 {
            return self.packed.read(range);
        }
        ask([self.name, range.start as u64, range.end as u64]);
        let mut floats = vec![0.0; range.len()];
        for part in self.shards.parts(range.clone()) {
            let place = &mut floats[part.flat.start - range.start..][..part.flat.len()];
            match part.owner {
                LEADER => place.copy_from_slice(&self.packed.read(part.packed)?),
                owner => mpi::receive(owner, place),
            }
        }
        Ok(floats.into())
    }
}

/// Gives the leader's request.
fn ask(mut request: Request) -> Request {
    mpi::broadcast(LEADER, bytemuck::bytes_of_mut(&mut request));
    request
}

/// Answers the leader's reads of `all`, until it calls [`end_reading`].
pub fn serve(all: &[&Sharded]) -> Result<()> {
    loop {
        let [name, start, end] = ask(NO_MORE);
        let Some(numbers) = all.iter().find(|numbers| numbers.name == name) else { return Ok(()) };
        for part in numbers.shards.own_parts(start as usize..end as usize) {
            mpi::send(LEADER, &numbers.packed.read(part.packed)?);
        }
    }
}

/// Lets the other processes go on from [`Optimizer::serve`](crate::optimizer::Optimizer::serve).
pub fn end_reading() {
    if place().size > 1 {
        ask(NO_MORE);
    }
}
