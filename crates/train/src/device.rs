//! Choosing where to compute.

use std::path::Path;

use anyhow::{Context, Result, bail};
use clap::{Args, ValueEnum};
use rlhf_format::{UsageError, note};
use rlhf_ops::{Device, Precision};
use schemars::JsonSchema;
use serde::Serialize;

#[derive(Args, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub struct DeviceSettings {
    /// Where to compute [default: cuda if this build and the machine have it]
    #[arg(long)]
    pub device: Option<DeviceName>,
    /// The precision to compute in; weights are kept in f32 [default: bf16 on a GPU, f32 on a CPU]
    #[arg(long)]
    pub dtype: Option<Dtype>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum DeviceName {
    Cpu,
    Cuda,
}

#[derive(Clone, Copy, PartialEq, ValueEnum, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Dtype {
    F32,
    Bf16,
}

const OTHER_BUILD: &str = "this build computes only on a CPU; `make cuda` builds one for GPUs";

impl DeviceSettings {
    /// Fills in the defaults.
    pub fn open(&mut self) -> Result<Device> {
        let precision = if self.dtype == Some(Dtype::F32) { Precision::F32 } else { Precision::Bf16 };
        let gpu = match self.device {
            Some(DeviceName::Cpu) => None,
            Some(DeviceName::Cuda) if !cfg!(feature = "cuda") => {
                bail!(UsageError(format!("--device cuda: {OTHER_BUILD}")))
            }
            _ => open_gpu(precision).context("cannot use the GPU; --device cpu does without it")?,
        };
        match (gpu, self.device) {
            (None, Some(DeviceName::Cuda)) => {
                bail!(
                    "--device cuda: this machine has no NVIDIA driver, or CUDA_VISIBLE_DEVICES leaves no GPU"
                )
            }
            (None, _) if self.dtype == Some(Dtype::Bf16) => {
                bail!(UsageError("--dtype bf16 needs a GPU; a CPU computes in f32".into()))
            }
            (None, None) if !cfg!(feature = "cuda") && Path::new("/proc/driver/nvidia/version").exists() => {
                note(&format!("this machine has an NVIDIA driver, but {OTHER_BUILD}"));
            }
            _ => {}
        }
        let device = gpu.unwrap_or(Device::Cpu);
        self.device = Some(if gpu.is_some() { DeviceName::Cuda } else { DeviceName::Cpu });
        self.dtype = Some(if device.precision() == Precision::F32 { Dtype::F32 } else { Dtype::Bf16 });
        Ok(device)
    }
}

#[cfg(not(feature = "cuda"))]
fn open_gpu(_: Precision) -> Result<Option<Device>> {
    Ok(None)
}

#[cfg(feature = "cuda")]
fn open_gpu(precision: Precision) -> Result<Option<Device>> {
    #[cfg(feature = "emulator")]
    if let Ok(bytes) = std::env::var("RLHF_EMULATED_GPU_BYTES") {
        use rlhf_ops::cuda::emulator::Emulation;
        return Ok(Some(Emulation { capacity: bytes.parse()?, ..Emulation::new(precision) }.open()));
    }
    rlhf_ops::cuda::nvidia::open(precision)
}
