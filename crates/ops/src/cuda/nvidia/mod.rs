//! The driver for a real GPU. CUDA's libraries are found when the program runs, so building needs none.
//!
//! What makes the calls here sound: every handle is one that the library returned and that lives as long as
//! its owner, and every address comes from a `View` or `Buffer`, which stay inside a live allocation.
#![expect(unsafe_code)]

mod blas;
mod compiler;
mod nccl;

use std::collections::HashMap;
use std::ffi::{CString, c_void};
use std::ptr::{from_mut, from_ref, null_mut};

use anyhow::{Context, Result, ensure};
use cudarc::driver::result::{self, ctx, device, graph, module, stream};
use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};

use self::blas::Blas;
pub use self::compiler::compile;
use self::nccl::Nccl;
use super::Gpu;
use super::driver::{Address, Command, Driver};
use crate::cluster::{self, Exchange};
use crate::{Device, Precision};

/// Ampere, the first with bf16 on its tensor cores.
const OLDEST: i32 = 80;

struct Nvidia {
    context: sys::CUcontext,
    stream: sys::CUstream,
    pool: sys::CUmemoryPool,
    architecture: i32,
    most_shared_bytes: i32,
    blas: Blas,
    modules: HashMap<String, sys::CUmodule>,
    kernels: Vec<sys::CUfunction>,
    graph: Option<sys::CUgraphExec>,
    /// Connected by the first exchange.
    nccl: Option<Nccl>,
}

// SAFETY: CUDA's handles work on any thread whose current context is theirs, which `bind` sees to.
unsafe impl Send for Nvidia {}

/// A machine's processes take in turn the GPUs that `CUDA_VISIBLE_DEVICES` leaves them. `None` when the machine
/// has no driver or no such GPU.
pub fn open(precision: Precision) -> Result<Option<Device>> {
    // SAFETY: it only loads NVIDIA's library.
    if !unsafe { sys::is_culib_present() } {
        return Ok(None);
    }
    match result::init() {
        Err(result::DriverError(CUresult::CUDA_ERROR_NO_DEVICE | CUresult::CUDA_ERROR_STUB_LIBRARY)) => {
            return Ok(None);
        }
        started => started.context("the NVIDIA driver does not start")?,
    }
    let handle = device::get(i32::try_from(cluster::place().local_rank)? % device::get_count()?.max(1))?;
    let name = device::get_name(handle)?;
    // SAFETY: see the top of the file.
    unsafe {
        let attribute = |attribute| device::get_attribute(handle, attribute);
        let architecture = 10 * attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?
            + attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        ensure!(architecture >= OLDEST, "the {name} is older than Ampere (it is sm_{architecture})");
        ensure!(
            cudarc::cublaslt::sys::is_culib_present() && cudarc::nvrtc::sys::is_culib_present(),
            "the {name} needs CUDA 13's libcublasLt and libnvrtc; install them, or add their folder to LD_LIBRARY_PATH"
        );
        let context = result::primary_ctx::retain(handle)?;
        ctx::set_current(context)?;
        // Every step needs the last one's memory again, so the pool keeps it.
        let threshold = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
        let mut kept = u64::MAX;
        result::mem_pool::set_attribute(
            device::get_default_mem_pool(handle)?,
            threshold,
            from_mut(&mut kept).cast(),
        )?;
        let stream = stream::create(stream::StreamKind::NonBlocking)?;
        let driver = Nvidia {
            context,
            stream,
            pool: device::get_default_mem_pool(handle)?,
            architecture,
            most_shared_bytes: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
            blas: Blas::new(stream)?,
            modules: HashMap::new(),
            kernels: Vec::new(),
            graph: None,
            nccl: None,
        };
        Ok(Some(Gpu::open(driver, name, result::mem_get_info()?.0, precision)))
    }
}

impl Nvidia {
    fn bind(&self) -> Result<()> {
        // SAFETY: see the top of the file.
        Ok(unsafe { ctx::set_current(self.context) }?)
    }

    /// The pool keeps what is freed, in pieces, where neither a larger allocation nor a kernel that is being
    /// loaded can have it. So after a failure it gives all that back, and `work` is tried once more.
    fn with_room<T, E>(&mut self, mut work: impl FnMut(&mut Self) -> Result<T, E>) -> Result<T, E> {
        work(self).or_else(|error| {
            // SAFETY: see the top of the file.
            let trimmed = unsafe {
                stream::synchronize(self.stream).and_then(|()| result::mem_pool::trim_to(self.pool, 0))
            };
            if trimmed.is_ok() { work(self) } else { Err(error) }
        })
    }
}

impl Driver for Nvidia {
    fn allocate(&mut self, bytes: usize) -> Result<Option<Address>> {
        self.bind()?;
        // SAFETY: see the top of the file.
        match self.with_room(|driver| unsafe { result::malloc_async(driver.stream, bytes) }) {
            Err(result::DriverError(CUresult::CUDA_ERROR_OUT_OF_MEMORY)) => Ok(None),
            address => Ok(Some(address?)),
        }
    }

    fn free(&mut self, address: Address) -> Result<()> {
        self.bind()?;
        // SAFETY: the address is an allocation's, whose one owner has been dropped.
        Ok(unsafe { result::free_async(address, self.stream) }?)
    }

    fn upload(&mut self, to: Address, bytes: &[u8]) -> Result<()> {
        self.bind()?;
        // SAFETY: a copy from pageable memory has read all of it when the call returns.
        Ok(unsafe { result::memcpy_htod_async(to, bytes, self.stream) }?)
    }

    fn download(&mut self, from: Address, bytes: &mut [u8]) -> Result<()> {
        self.bind()?;
        // SAFETY: the copy ends before the borrow does.
        unsafe {
            result::memcpy_dtoh_async(bytes, from, self.stream)
                .and_then(|()| stream::synchronize(self.stream))
        }
        .context("the GPU failed; `rlhf-train doctor` checks it")
    }

    fn kernel(&mut self, source: &str, name: &str) -> Result<usize> {
        self.bind()?;
        if !self.modules.contains_key(source) {
            let image = compile(source, self.architecture)?;
            // SAFETY: the image is NVRTC's, whole.
            let module = self.with_room(|_| unsafe { module::load_data(image.as_ptr().cast()) });
            self.modules.insert(
                source.into(),
                module.context("cannot load a kernel; is the NVIDIA driver older than CUDA 13?")?,
            );
        }
        let limit = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        // SAFETY: see the top of the file.
        unsafe {
            let name = CString::new(name)?;
            let kernel =
                self.with_room(|driver| module::get_function(driver.modules[source], name.clone()))?;
            result::function::set_function_attribute(kernel, limit, self.most_shared_bytes)?;
            self.kernels.push(kernel);
        }
        Ok(self.kernels.len() - 1)
    }

    fn run(&mut self, command: &Command) -> Result<()> {
        self.bind()?;
        // SAFETY: see the top of the file. The emulator checks each launch's arguments against its kernel's.
        unsafe {
            match *command {
                Command::Launch { kernel, grid, ref arguments } => {
                    let mut places: Vec<*mut c_void> = arguments
                        .iter()
                        .map(|argument| from_ref(&argument.words).cast_mut().cast())
                        .collect();
                    let (blocks, threads) =
                        ((grid.blocks.try_into()?, 1, 1), (grid.threads.try_into()?, 1, 1));
                    let shared = grid.shared_bytes.try_into()?;
                    result::launch_kernel(
                        self.kernels[kernel],
                        blocks,
                        threads,
                        shared,
                        self.stream,
                        &mut places,
                    )?;
                }
                Command::Product(product) => {
                    self.with_room(|driver| driver.blas.multiply(product))
                        .with_context(|| format!("cuBLAS failed on {:?}", product.shape))?;
                }
                Command::Copy { to, from, bytes } => result::memcpy_dtod_async(to, from, bytes, self.stream)?,
                Command::Clear { address, bytes } => result::memset_d8_async(address, 0, bytes, self.stream)?,
            }
        }
        Ok(())
    }

    fn capture(&mut self, commands: &[Command]) -> Result<()> {
        self.bind()?;
        // SAFETY: see the top of the file. A graph that is still running is destroyed when it ends.
        unsafe {
            self.graph.take().map_or(Ok(()), |earlier| graph::exec_destroy(earlier))?;
            stream::begin_capture(self.stream, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED)?;
            let ran = commands.iter().try_for_each(|command| self.run(command));
            let captured = stream::end_capture(self.stream);
            let (captured, mut executable) = (ran.and(captured.map_err(Into::into))?, null_mut());
            sys::cuGraphInstantiateWithFlags(&raw mut executable, captured, 0).result()?;
            self.graph = Some(executable);
            Ok(graph::destroy(captured)?)
        }
    }

    fn replay(&mut self) -> Result<()> {
        self.bind()?;
        // SAFETY: it is replayed only in place of the very commands that it holds.
        Ok(unsafe { graph::launch(self.graph.context("no graph is captured")?, self.stream) }?)
    }

    fn start_exchange(&mut self, exchange: Exchange) -> Result<()> {
        self.bind()?;
        let nccl = self.nccl.take().map_or_else(Nccl::connect, Ok)?;
        self.nccl.insert(nccl).start(self.stream, exchange)
    }

    fn await_exchanges(&mut self) -> Result<()> {
        self.bind()?;
        self.nccl.iter().try_for_each(|nccl| nccl.finish_before(self.stream))
    }
}
