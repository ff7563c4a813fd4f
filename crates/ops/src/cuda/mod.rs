//! What the CUDA forms of all operations share: memory, launches and products, on top of a [`Driver`].
//!
//! Kernels are CUDA C, compiled when they are first launched. Each source follows `prelude.cu` and `common.cu`.

// Without the feature there is no driver, so no `Gpu` is ever made.
#![cfg_attr(not(feature = "cuda"), allow(dead_code))]

mod buffer;
mod driver;
#[cfg(feature = "emulator")]
pub mod emulator;
#[cfg(feature = "cuda")]
pub mod nvidia;
mod product;
mod replay;

use std::collections::HashMap;
use std::fmt::{self, Write};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use anyhow::{Context, Result};
use bytemuck::Pod;

use self::buffer::Block;
pub(crate) use self::buffer::{Buffer, View};
pub(crate) use self::driver::Grid;
use self::driver::{Address, Argument, Command, Driver};
pub(crate) use self::product::{Operand, product, scaled_product};
use self::replay::Recording;
pub use self::replay::Replay;
use crate::cluster::Exchange;
use crate::{Device, Precision};

/// The numbers that a thread loads at once.
pub(crate) const RUN: usize = 8;
pub(crate) const WARP: usize = 32;

/// One GPU, computing at one precision, for as long as the program runs.
pub struct Gpu {
    pub name: String,
    /// The bytes that were free when it was opened.
    pub capacity: usize,
    pub precision: Precision,
    state: Mutex<State>,
    /// Dropped blocks, which the next allocation hands back.
    released: Mutex<Vec<(Address, usize)>>,
    constants: Mutex<HashMap<Vec<u8>, Buffer>>,
}

struct State {
    driver: Box<dyn Driver>,
    kernels: HashMap<(&'static str, Constants), usize>,
    held_bytes: usize,
    peak_bytes: usize,
    /// While there is one, commands are collected and not run.
    recording: Option<Recording>,
    /// What the driver's graph holds.
    captured: Vec<Command>,
}

/// An allocation failed.
#[derive(Debug)]
pub struct OutOfMemory {
    /// What was held, and what was asked for on top of it.
    pub wanted_bytes: usize,
    pub capacity: usize,
}

impl fmt::Display for OutOfMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "the GPU is out of memory, with {:.2} GB to use", self.capacity as f64 / 1e9)
    }
}

impl std::error::Error for OutOfMemory {}

/// Names and values, compiled into a program as `constexpr int`. Unused places have no name.
type Constants = [(&'static str, usize); 5];

#[derive(Clone, Copy)]
pub(crate) struct Program {
    source: &'static str,
    constants: Constants,
}

impl Program {
    pub const fn new(source: &'static str) -> Self {
        Self { source, constants: [("", 0); 5] }
    }

    pub fn with(mut self, constants: &[(&'static str, usize)]) -> Self {
        self.constants[..constants.len()].copy_from_slice(constants);
        self
    }

    fn text(self) -> Result<String> {
        let mut text = String::from(include_str!("common.cu"));
        for (name, value) in self.constants.iter().filter(|(name, _)| !name.is_empty()) {
            writeln!(text, "constexpr int {name} = {value};")?;
        }
        Ok(text + self.source)
    }
}

impl Grid {
    /// A thread for each run of a matrix, as `own_run` finds it.
    pub(crate) fn over(rows: usize, cols: usize) -> Self {
        Self { blocks: (rows * cols.div_ceil(RUN)).div_ceil(256), threads: 256, shared_bytes: 0 }
    }

    /// Blocks that use `across_block`, with about so many threads.
    pub(crate) fn reducing(blocks: usize, threads: usize) -> Self {
        Self {
            blocks,
            threads: threads.next_multiple_of(WARP).min(1024),
            shared_bytes: 8 * WARP * size_of::<f32>(),
        }
    }
}

/// Launches a program's kernel on a grid, with arguments that convert to [`Argument`].
macro_rules! launch {
    ($gpu:expr, $program:expr, $kernel:ident, $grid:expr, $($argument:expr),+ $(,)?) => {
        $gpu.launch($program, stringify!($kernel), $grid, vec![$($argument.into()),+])
    };
}
pub(crate) use launch;

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Gpu {
    fn open(driver: impl Driver + 'static, name: String, capacity: usize, precision: Precision) -> Device {
        let state = State {
            driver: Box::new(driver),
            kernels: HashMap::new(),
            held_bytes: 0,
            peak_bytes: 0,
            recording: None,
            captured: Vec::new(),
        };
        let (state, released, constants) = (state.into(), Mutex::default(), Mutex::default());
        Device::Gpu(Box::leak(Box::new(Self { name, capacity, precision, state, released, constants })))
    }

    /// The most memory that has been held at once.
    pub fn peak_bytes(&self) -> usize {
        lock(&self.state).peak_bytes
    }

    fn release(&self, address: Address, bytes: usize) {
        lock(&self.released).push((address, bytes));
    }

    fn new_block(&'static self, state: &mut State, bytes: usize) -> Result<Arc<Block>> {
        // A recorded command may still use what has been dropped since.
        if state.recording.is_none() {
            for (address, bytes) in lock(&self.released).drain(..) {
                state.driver.free(address)?;
                state.held_bytes -= bytes;
            }
        }
        let wanted_bytes = state.held_bytes + bytes;
        let address = state.driver.allocate(bytes.max(1))?;
        let address = address.ok_or(OutOfMemory { wanted_bytes, capacity: self.capacity })?;
        (state.held_bytes, state.peak_bytes) = (wanted_bytes, state.peak_bytes.max(wanted_bytes));
        Ok(Arc::new(Block { gpu: self, address, bytes }))
    }

    fn block(&'static self, state: &mut State, bytes: usize, is_upload: bool) -> Result<Arc<Block>> {
        let reused = state.recording.as_mut().and_then(|recording| recording.reuse(bytes, is_upload));
        if let Some(block) = reused {
            return Ok(block);
        }
        let block = self.new_block(state, bytes)?;
        if let Some(recording) = &mut state.recording {
            recording.keep(block.clone(), is_upload);
        }
        Ok(block)
    }

    /// With any content.
    pub(crate) fn allocate(&'static self, len: usize, precision: Precision) -> Result<Buffer> {
        Ok(Buffer { block: self.block(&mut lock(&self.state), len * precision.bytes(), false)?, precision })
    }

    pub(crate) fn upload<T: Pod>(&'static self, values: &[T]) -> Result<Buffer> {
        let (state, bytes) = (&mut *lock(&self.state), bytemuck::cast_slice(values));
        let block = self.block(state, bytes.len(), true)?;
        if !bytes.is_empty() {
            state.driver.upload(block.address, bytes)?;
        }
        Ok(Buffer { block, precision: Precision::F32 })
    }

    /// A small table that is uploaded once.
    pub(crate) fn constant<T: Pod>(&'static self, values: &[T]) -> Result<Buffer> {
        let (mut constants, bytes) = (lock(&self.constants), bytemuck::cast_slice(values));
        if let Some(buffer) = constants.get(bytes) {
            return Ok(buffer.clone());
        }
        Ok(constants.entry(bytes.to_vec()).or_insert(self.upload(values)?).clone())
    }

    fn download<T: Pod>(&self, from: Address, len: usize) -> Result<Vec<T>> {
        let (mut state, mut values) = (lock(&self.state), bytemuck::zeroed_vec(len));
        assert!(state.recording.is_none(), "a recorded step cannot read its own results");
        if len > 0 {
            state.driver.download(from, bytemuck::cast_slice_mut(&mut values))?;
        }
        Ok(values)
    }

    pub(crate) fn launch(
        &self,
        program: Program,
        name: &'static str,
        grid: Grid,
        arguments: Vec<Argument>,
    ) -> Result<()> {
        if grid.blocks == 0 {
            return Ok(());
        }
        let (mut state, key) = (lock(&self.state), (name, program.constants));
        let kernel = match state.kernels.get(&key) {
            Some(&kernel) => kernel,
            None => {
                let kernel = state.driver.kernel(&program.text()?, name)?;
                *state.kernels.entry(key).or_insert(kernel)
            }
        };
        state
            .run(Command::Launch { kernel, grid, arguments })
            .with_context(|| format!("cannot launch {name}"))
    }

    pub(crate) fn start_exchange(&self, exchange: Exchange) -> Result<()> {
        lock(&self.state).driver.start_exchange(exchange)
    }

    pub(crate) fn await_exchanges(&self) -> Result<()> {
        lock(&self.state).driver.await_exchanges()
    }

    fn run(&self, command: Command) -> Result<()> {
        lock(&self.state).run(command)
    }
}

impl State {
    fn run(&mut self, command: Command) -> Result<()> {
        match &mut self.recording {
            Some(recording) => recording.commands.push(command),
            None => self.driver.run(&command)?,
        }
        Ok(())
    }
}
