//! Exchanges between GPUs, by NCCL, on a stream of their own so that they run beside the backward pass.

use std::ffi::{CStr, c_void};
use std::ptr::null_mut;

use anyhow::{Context, Result, anyhow, ensure};
use cudarc::driver::result::{event, stream};
use cudarc::driver::sys::{CUevent, CUevent_flags, CUevent_wait_flags, CUstream};
use cudarc::nccl::result::{self, NcclError};
use cudarc::nccl::sys::{self, ncclDataType_t as Numbers};

use crate::Precision;
use crate::cluster::{self, Collective, Exchange, Place};

pub struct Nccl {
    communicator: sys::ncclComm_t,
    stream: CUstream,
    event: CUevent,
}

fn explained(NcclError(code): NcclError) -> anyhow::Error {
    // SAFETY: the library gives a static text for any code.
    let text = unsafe { CStr::from_ptr(sys::ncclGetErrorString(code)) };
    anyhow!("NCCL failed: {}", text.to_string_lossy())
}

impl Nccl {
    /// All processes call it together, each with its GPU's context current.
    pub fn connect() -> Result<Self> {
        let (Place { rank, size, .. }, mut communicator) = (cluster::place(), null_mut());
        // SAFETY: the first call only loads the library, and the last is given a place for its result.
        unsafe {
            ensure!(
                sys::is_culib_present(),
                "several GPUs need NCCL; install it, and add the folder with libnccl.so to LD_LIBRARY_PATH"
            );
            let own = (rank == 0).then(result::get_uniqueid).transpose().map_err(explained)?;
            let ids =
                cluster::all_gather(own.map_or(Vec::new(), |id| bytemuck::bytes_of(&id.internal).into()));
            let id = sys::ncclUniqueId { internal: bytemuck::pod_read_unaligned(&ids[0]) };
            result::comm_init_rank(&raw mut communicator, size.try_into()?, id, rank.try_into()?)
                .map_err(explained)
                .context("cannot connect the GPUs; has each process one of its own?")?;
        }
        let (stream, event) = (
            stream::create(stream::StreamKind::NonBlocking)?,
            event::create(CUevent_flags::CU_EVENT_DISABLE_TIMING)?,
        );
        Ok(Self { communicator, stream, event })
    }

    /// Makes the next work on `later` wait for all that `earlier` has been given.
    fn order(&self, earlier: CUstream, later: CUstream) -> Result<()> {
        // SAFETY: all three are live. A wait is for the event's latest record, so the event can be used again.
        Ok(unsafe {
            event::record(self.event, earlier)?;
            stream::wait_event(later, self.event, CUevent_wait_flags::CU_EVENT_WAIT_DEFAULT)
        }?)
    }

    /// Starts once the work given to `compute` is done.
    pub fn start(&self, compute: CUstream, exchange: Exchange) -> Result<()> {
        let Exchange { collective, address, part_len, precision } = exchange;
        self.order(compute, self.stream)?;
        let own = address + (cluster::place().rank * part_len * precision.bytes()) as u64;
        let (all, own) = (address as *mut c_void, own as *mut c_void);
        let numbers = if precision == Precision::F32 { Numbers::ncclFloat32 } else { Numbers::ncclBfloat16 };
        let (communicator, stream) = (self.communicator, self.stream.cast());
        // SAFETY: the memory is a live allocation's. NCCL works in place when one buffer is the rank's part of the other.
        let started = unsafe {
            match collective {
                Collective::ReduceScatter => result::reduce_scatter(
                    all,
                    own,
                    part_len,
                    numbers,
                    sys::ncclRedOp_t::ncclSum,
                    communicator,
                    stream,
                ),
                Collective::AllGather => {
                    result::all_gather(own, all, part_len, numbers, communicator, stream)
                }
            }
        };
        started.map(drop).map_err(explained)
    }

    pub fn finish_before(&self, compute: CUstream) -> Result<()> {
        self.order(self.stream, compute)
    }
}
