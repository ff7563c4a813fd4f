//! Where numbers are kept and operations run.

use std::fmt;

use crate::cpu::bf16::Instruction;
use crate::cuda::Gpu;

#[derive(Clone, Copy)]
pub enum Device {
    Cpu,
    Gpu(&'static Gpu),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Precision {
    F32,
    Bf16,
}

impl Precision {
    pub fn bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::Bf16 => 2,
        }
    }
}

impl Device {
    /// That of the weights that operations read, and of most activations and their gradients. Master
    /// weights, their gradients, a residual stream that starts at an embedding, and scores are always f32.
    pub fn precision(self) -> Precision {
        match self {
            Self::Cpu => Precision::F32,
            Self::Gpu(gpu) => gpu.precision,
        }
    }

    pub fn gpu(self) -> Option<&'static Gpu> {
        match self {
            Self::Cpu => None,
            Self::Gpu(gpu) => Some(gpu),
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let precision = format!("{:?}", self.precision()).to_lowercase();
        match self {
            Self::Cpu => {
                let (threads, products) = (
                    rayon::current_num_threads(),
                    Instruction::chosen().map_or("", |_| " with products in bf16"),
                );
                write!(
                    f,
                    "CPU, {threads} thread{}, {precision}{products}",
                    if threads == 1 { "" } else { "s" }
                )
            }
            Self::Gpu(gpu) => write!(f, "{}, {:.0} GB, {precision}", gpu.name, gpu.capacity as f64 / 1e9),
        }
    }
}

/// Calls a function of the operation's `cpu` module, or its namesake in `cuda` with the GPU first.
macro_rules! on_device {
    ($device:expr, $function:ident($($argument:expr),* $(,)?)) => {
        match $device {
            $crate::Device::Cpu => cpu::$function($($argument),*),
            $crate::Device::Gpu(gpu) => cuda::$function(gpu, $($argument),*)?,
        }
    };
}
pub(crate) use on_device;
