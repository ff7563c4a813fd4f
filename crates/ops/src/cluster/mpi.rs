//! All calls into MPI, which ends the whole job if one of them fails.
//!
//! Few MPIs move data while their caller computes, so exchanges have a thread of their own. The main thread
//! calls MPI only while that one is idle.

use std::cell::RefCell;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;
use std::{ptr, slice, thread};

use anyhow::{Context, Result, ensure};
use mpi::Threading;
use mpi::environment::Universe;
use mpi::topology::SimpleCommunicator;
use mpi::traits::{Communicator, CommunicatorCollectives, Destination, Root, Source};

use super::{Collective, Exchange, Place, place};
use crate::cpu::math::add;
use crate::cpu::vectorized;

/// MPI's own waiting spins, on a core that the backward pass may need.
const PAUSE: Duration = Duration::from_micros(100);

struct Session {
    universe: Universe,
    exchanges: Sender<Exchange>,
    done: Receiver<()>,
    pending: usize,
}

thread_local!(static SESSION: RefCell<Option<Session>> = const { RefCell::new(None) });

fn world() -> SimpleCommunicator {
    await_exchanges();
    SimpleCommunicator::world()
}

pub fn join() -> Result<Place> {
    let (universe, threading) =
        mpi::initialize_with_threading(Threading::Serialized).context("MPI has started already")?;
    ensure!(threading >= Threading::Serialized, "this MPI was built without support for threads");
    let ((exchanges, to_do), (finished, done)) = (channel(), channel());
    thread::spawn(move || {
        let mut scratch = Vec::new();
        to_do.into_iter().try_for_each(|exchange| {
            run(exchange, &mut scratch);
            finished.send(())
        })
    });
    SESSION.set(Some(Session { universe, exchanges, done, pending: 0 }));
    let (all, local) = (world(), world().split_shared(0));
    let [rank, size, local_rank, local_size] =
        [all.rank(), all.size(), local.rank(), local.size()].map(|number| number as usize);
    Ok(Place { rank, size, local_rank, local_size })
}

pub fn leave() {
    await_exchanges();
    drop(SESSION.take().map(|session| session.universe));
}

pub fn abort(status: u8) {
    // Dropping the session would wait for the other processes.
    std::mem::forget(SESSION.take());
    SimpleCommunicator::world().abort(status.into())
}

pub fn all_lengths(own: usize) -> Vec<usize> {
    let mut lengths = vec![0; place().size];
    world().all_gather_into(&own, &mut lengths[..]);
    lengths
}

pub fn broadcast(sender: usize, bytes: &mut [u8]) {
    world().process_at_rank(sender as i32).broadcast_into(bytes);
}

pub fn send(receiver: usize, floats: &[f32]) {
    world().process_at_rank(receiver as i32).send(floats);
}

pub fn receive(sender: usize, floats: &mut [f32]) {
    world().process_at_rank(sender as i32).receive_into(floats);
}

/// # Safety
/// The memory must be the host's, and stay allocated and otherwise unused until [`await_exchanges`] returns.
#[expect(unsafe_code)]
pub unsafe fn start_exchange(exchange: Exchange) {
    SESSION.with_borrow_mut(|session| {
        let session = session.as_mut().expect("it is the thread that joined");
        session.exchanges.send(exchange).expect("the exchanging thread lives");
        session.pending += 1;
    });
}

pub fn await_exchanges() {
    SESSION.with_borrow_mut(|session| {
        if let Some(Session { done, pending, .. }) = session {
            (0..std::mem::take(pending)).for_each(|_| done.recv().expect("the exchanging thread lives"));
        }
    });
}

#[expect(unsafe_code)]
fn run(Exchange { collective, address, part_len, precision }: Exchange, scratch: &mut Vec<f32>) {
    // Two bf16 numbers travel as one f32, which is only copied.
    let (Place { rank, size, .. }, part_len) = (place(), part_len * precision.bytes() / size_of::<f32>());
    // SAFETY: the caller of `start_exchange` vouches for it.
    let all: &mut [f32] = unsafe {
        slice::from_raw_parts_mut(ptr::with_exposed_provenance_mut(address as usize), size * part_len)
    };
    let (world, own) = (SimpleCommunicator::world(), rank * part_len..(rank + 1) * part_len);
    scratch.resize(scratch.len().max(all.len()), 0.0);
    match collective {
        Collective::AllGather => {
            scratch[..part_len].copy_from_slice(&all[own]);
            world.all_gather_into(&scratch[..part_len], all);
        }
        // As much traffic as MPI's own reduction, whose order of adding is not promised.
        Collective::ReduceScatter => {
            let parts = &mut scratch[..all.len()];
            mpi::request::scope(|scope| {
                let mut request = world.immediate_all_to_all_into(scope, &*all, &mut *parts);
                while let Err(unfinished) = request.test() {
                    request = unfinished;
                    thread::sleep(PAUSE);
                }
            });
            for (_, part) in parts.chunks(part_len).enumerate().filter(|(sender, _)| *sender != rank) {
                vectorized!(add(&mut all[own.clone()], part));
            }
        }
    }
}
