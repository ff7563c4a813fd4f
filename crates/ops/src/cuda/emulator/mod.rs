//! A GPU for tests, made of the host's processor: the kernels' own source, compiled as C++ after `shim.h`,
//! runs through the same launch code as on a real one.
#![expect(unsafe_code)]

mod blas;
mod compiler;
mod memory;

use std::collections::BTreeSet;
use std::ffi::{CStr, c_char};
use std::sync::{Arc, Mutex};

use anyhow::{Result, ensure};

use self::memory::Memory;
use super::driver::{Address, Argument, Command, Driver};
use super::{Gpu, lock};
use crate::cluster::{self, Exchange};
use crate::{Device, Precision};

#[derive(Clone)]
pub struct Emulation {
    pub precision: Precision,
    pub capacity: usize,
    /// Whether blocks, warps and lanes run last to first.
    pub is_reversed: bool,
    /// Text to replace in the kernels, and what with.
    pub planted_bug: Option<(&'static str, &'static str)>,
    pub log: Arc<Mutex<Log>>,
}

/// What an emulated GPU has done.
#[derive(Default)]
pub struct Log {
    pub sources: BTreeSet<String>,
    pub kernels: BTreeSet<String>,
    pub replays: usize,
}

impl Emulation {
    pub fn new(precision: Precision) -> Self {
        Self { precision, capacity: 8 << 30, is_reversed: false, planted_bug: None, log: Arc::default() }
    }

    pub fn open(&self) -> Device {
        let memory = Memory::new(self.capacity);
        let driver = Emulator { emulation: self.clone(), memory, kernels: Vec::new(), graph: Vec::new() };
        Gpu::open(driver, "emulated GPU".into(), self.capacity, self.precision)
    }
}

/// As in shim.h.
#[repr(C)]
struct Launch {
    arguments: *const Argument,
    count: usize,
    blocks: usize,
    threads: usize,
    shared_bytes: usize,
    reversed: usize,
}

/// Returns what went wrong, or null.
type Entry = unsafe extern "C" fn(*const Launch) -> *const c_char;

struct Emulator {
    emulation: Emulation,
    memory: Memory,
    kernels: Vec<Entry>,
    graph: Vec<Command>,
}

impl Driver for Emulator {
    fn allocate(&mut self, bytes: usize) -> Result<Option<Address>> {
        Ok(self.memory.allocate(bytes))
    }

    fn free(&mut self, address: Address) -> Result<()> {
        self.memory.free(address)
    }

    fn upload(&mut self, to: Address, bytes: &[u8]) -> Result<()> {
        self.memory.at(to, bytes.len())?.copy_from_slice(bytes);
        Ok(())
    }

    fn download(&mut self, from: Address, bytes: &mut [u8]) -> Result<()> {
        bytes.copy_from_slice(self.memory.at(from, bytes.len())?);
        Ok(())
    }

    fn kernel(&mut self, source: &str, name: &str) -> Result<usize> {
        let source =
            self.emulation.planted_bug.map_or(source.into(), |(right, wrong)| source.replace(right, wrong));
        self.kernels.push(compiler::entry(&source, name)?);
        let mut log = lock(&self.emulation.log);
        log.sources.insert(source);
        log.kernels.insert(name.into());
        Ok(self.kernels.len() - 1)
    }

    fn run(&mut self, command: &Command) -> Result<()> {
        match *command {
            Command::Launch { kernel, grid, ref arguments } => {
                // A pointer or a view starts with its address.
                let addresses =
                    arguments.iter().filter(|argument| argument.bytes >= 8).map(|argument| argument.words[0]);
                let addresses: Vec<_> = addresses.filter(|&address| address != 0).collect();
                addresses.iter().try_for_each(|&address| self.memory.at(address, 0).map(drop))?;
                let launch = Launch {
                    arguments: arguments.as_ptr(),
                    count: arguments.len(),
                    blocks: grid.blocks,
                    threads: grid.threads,
                    shared_bytes: grid.shared_bytes,
                    reversed: self.emulation.is_reversed.into(),
                };
                // The shim's state is global.
                static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
                let _turn = lock(&ONE_AT_A_TIME);
                // SAFETY: the shim checks the arguments' sizes, and its faults are string literals. A kernel
                // that indexes wrongly is what the tests are there to find.
                unsafe {
                    let fault = self.kernels[kernel](&raw const launch);
                    ensure!(fault.is_null(), "{}", CStr::from_ptr(fault).to_string_lossy());
                }
                addresses.into_iter().try_for_each(|address| self.memory.check_guards(address))
            }
            Command::Product(product) => blas::multiply(&mut self.memory, product),
            Command::Copy { to, from, bytes } => {
                let copied = self.memory.at(from, bytes)?.to_vec();
                self.upload(to, &copied)
            }
            Command::Clear { address, bytes } => self.memory.at(address, bytes).map(|bytes| bytes.fill(0)),
        }
    }

    fn capture(&mut self, commands: &[Command]) -> Result<()> {
        self.graph = commands.to_vec();
        Ok(())
    }

    fn replay(&mut self) -> Result<()> {
        lock(&self.emulation.log).replays += 1;
        self.graph.clone().iter().try_for_each(|command| self.run(command))
    }

    fn start_exchange(&mut self, exchange: Exchange) -> Result<()> {
        self.memory
            .at(exchange.address, cluster::place().size * exchange.part_len * exchange.precision.bytes())?;
        // SAFETY: this GPU's memory is the host's, and its `Storage` leaves it alone meanwhile.
        unsafe { cluster::start_exchange(exchange) };
        Ok(())
    }

    fn await_exchanges(&mut self) -> Result<()> {
        cluster::await_exchanges();
        Ok(())
    }
}

/// The names of the kernels that a source defines.
pub fn kernels_in(source: &str) -> impl Iterator<Item = &str> {
    source.split("\nKERNEL(").skip(1).filter_map(|rest| rest.split(',').next())
}
