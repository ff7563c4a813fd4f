//! All that the launch code asks of a GPU, over raw addresses. Work runs in the order it is given.

use anyhow::Result;

use crate::Precision;
use crate::cluster::Exchange;

pub type Address = u64;

pub(crate) trait Driver: Send {
    /// `None` when the memory is used up. Aligned to 256 bytes.
    fn allocate(&mut self, bytes: usize) -> Result<Option<Address>>;

    /// Takes effect after the work given so far.
    fn free(&mut self, address: Address) -> Result<()>;

    fn upload(&mut self, to: Address, bytes: &[u8]) -> Result<()>;

    /// Waits for the work given so far.
    fn download(&mut self, from: Address, bytes: &mut [u8]) -> Result<()>;

    /// Compiles `source`, which follows the driver's own prelude, unless it has before. Returns a handle to
    /// its kernel `name`.
    fn kernel(&mut self, source: &str, name: &str) -> Result<usize>;

    fn run(&mut self, command: &Command) -> Result<()>;

    /// Makes `commands`, which have all run before, the graph that [`Self::replay`] runs.
    fn capture(&mut self, commands: &[Command]) -> Result<()>;

    fn replay(&mut self) -> Result<()>;

    /// Follows the work given so far, and runs beside what is given next.
    fn start_exchange(&mut self, exchange: Exchange) -> Result<()>;

    /// The work given next follows them.
    fn await_exchanges(&mut self) -> Result<()>;
}

#[derive(Clone, Debug, PartialEq)]
pub enum Command {
    Launch { kernel: usize, grid: Grid, arguments: Vec<Argument> },
    Product(Product),
    Copy { to: Address, from: Address, bytes: usize },
    Clear { address: Address, bytes: usize },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Grid {
    pub blocks: usize,
    /// A whole number of warps.
    pub threads: usize,
    pub shared_bytes: usize,
}

/// A kernel parameter: the first `bytes` of `words`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C)]
pub struct Argument {
    pub words: [u64; 3],
    pub bytes: usize,
}

/// `d = op(a) × op(b) + c + bias`, in cuBLAS's terms: every matrix is column-major, `d` is `m × n`, and the
/// bias is one column.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Product {
    pub shape: ProductShape,
    /// Multiplies `a × b`.
    pub alpha: f32,
    pub a: Address,
    pub b: Address,
    pub c: Option<Address>,
    pub d: Address,
    pub bias: Option<Address>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ProductShape {
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub transposes_a: bool,
    pub transposes_b: bool,
    pub lda: usize,
    pub ldb: usize,
    /// Of `c` too.
    pub ldd: usize,
    /// Of `a` and `b`.
    pub input: Precision,
    /// Of `c`, `d` and the bias.
    pub output: Precision,
}
