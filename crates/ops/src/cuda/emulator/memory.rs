//! Allocations that start as NaN and lie between guards of NaN, so that a stray read or write shows.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};

use crate::cuda::driver::Address;

const GUARD: usize = 4096;
/// In f32 and in bf16.
const NAN_BYTE: u8 = 0xff;

struct Allocation {
    guarded: Vec<u8>,
    start: usize,
    len: usize,
}

pub struct Memory {
    allocations: BTreeMap<Address, Allocation>,
    free_bytes: usize,
}

impl Memory {
    pub fn new(capacity: usize) -> Self {
        Self { allocations: BTreeMap::new(), free_bytes: capacity }
    }

    pub fn allocate(&mut self, len: usize) -> Option<Address> {
        self.free_bytes = self.free_bytes.checked_sub(len)?;
        let mut guarded = vec![NAN_BYTE; len + 2 * GUARD];
        let base = guarded.as_mut_ptr().expose_provenance();
        let address = (base + GUARD) / 256 * 256;
        self.allocations.insert(address as Address, Allocation { guarded, start: address - base, len });
        Some(address as Address)
    }

    pub fn free(&mut self, address: Address) -> Result<()> {
        self.free_bytes += self.allocations.remove(&address).context("memory was freed twice")?.len;
        Ok(())
    }

    fn find(&mut self, address: Address) -> Result<(usize, &mut Allocation)> {
        let (start, allocation) =
            self.allocations.range_mut(..=address).next_back().context("no such address")?;
        Ok(((address - start) as usize, allocation))
    }

    pub fn at(&mut self, address: Address, len: usize) -> Result<&mut [u8]> {
        let (offset, allocation) = self.find(address)?;
        ensure!(offset + len <= allocation.len, "{len} bytes at {address:#x} are not all allocated");
        Ok(&mut allocation.guarded[allocation.start + offset..][..len])
    }

    pub fn check_guards(&mut self, address: Address) -> Result<()> {
        let (_, Allocation { guarded, start, len }) = self.find(address)?;
        let guards = [&guarded[..*start], &guarded[*start + *len..]];
        let is_whole = |guard: &[u8]| *guard == [NAN_BYTE; 2 * GUARD][..guard.len()];
        ensure!(guards.into_iter().all(is_whole), "a kernel wrote outside its memory");
        Ok(())
    }
}
