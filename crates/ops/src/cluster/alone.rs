//! Stands for `mpi.rs` in a build without that feature. Joining fails, so nothing else here is reached.

use anyhow::{Result, bail};

use super::{Exchange, Place};

pub fn join() -> Result<Place> {
    bail!("this build has no MPI; `make mpi` builds one that has")
}

pub fn leave() {}

pub fn abort(_: u8) {}

pub fn all_lengths(_: usize) -> Vec<usize> {
    unreachable!()
}

pub fn broadcast(_: usize, _: &mut [u8]) {
    unreachable!()
}

pub fn send(_: usize, _: &[f32]) {
    unreachable!()
}

pub fn receive(_: usize, _: &mut [f32]) {
    unreachable!()
}

#[expect(unsafe_code)]
pub unsafe fn start_exchange(_: Exchange) {
    unreachable!()
}

pub fn await_exchanges() {}
