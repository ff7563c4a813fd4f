//! Choosing where to compute.

use std::path::Path;

use anyhow::{Context, Result, bail};
use clap::{Args, ValueEnum};
use rlhf_format::{UsageError, note};
use rlhf_ops::{Bf16Instruction, Device, Precision};
use schemars::JsonSchema;
use serde::Serialize;

use crate::settings::RunSettings;

#[derive(Args, Serialize, JsonSchema)]
#[serde(rename_all = "kebab-case")]
pub struct DeviceSettings {
    /// Where to compute [default: cuda if this build and the machine have it]
    #[arg(long)]
    pub device: Option<DeviceName>,
    /// The precision to multiply in; weights are kept in f32. On a CPU, bf16 needs AVX512-BF16 [default: bf16 on a GPU, f32 on a CPU]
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

/// What a dry run plans for where there is no GPU to ask.
const ASSUMED_GPU_GB: f64 = 40.0;

/// What a run's memory is planned for.
pub struct Hardware {
    pub name: String,
    pub precision: Precision,
    /// `None` for a CPU.
    pub gpu_bytes: Option<usize>,
}

impl Hardware {
    /// With the device. A dry run can plan for a GPU that is not there.
    pub fn open(run: &mut RunSettings) -> Result<(Device, Self)> {
        match run.device.open() {
            Err(error) if run.dry_run && run.device.device == Some(DeviceName::Cuda) => {
                note(&format!("{error:#}; this plan is for a GPU of --memory-gb"));
                let (precision, dtype) = match run.device.dtype.get_or_insert(Dtype::Bf16) {
                    Dtype::F32 => (Precision::F32, "f32"),
                    Dtype::Bf16 => (Precision::Bf16, "bf16"),
                };
                let gigabytes = run.memory_gb.unwrap_or(ASSUMED_GPU_GB).min(1e6);
                let name = format!("an assumed GPU, {gigabytes} GB, {dtype}");
                Ok((Device::Cpu, Self { name, precision, gpu_bytes: Some((gigabytes * 1e9) as usize) }))
            }
            device => device.map(|device| {
                let gpu_bytes = device.gpu().map(|gpu| gpu.capacity);
                (device, Self { name: device.to_string(), precision: device.precision(), gpu_bytes })
            }),
        }
    }
}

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
                let emulated = std::env::var_os("RLHF_EMULATED_BF16").map(|_| Bf16Instruction::EMULATED);
                let lack = UsageError(
                    "--dtype bf16 needs a GPU, or a CPU with AVX512-BF16; this one computes in f32".into(),
                );
                Bf16Instruction::choose(Some(emulated.or(Bf16Instruction::native()).ok_or(lack)?));
            }
            (None, None) if !cfg!(feature = "cuda") && Path::new("/proc/driver/nvidia/version").exists() => {
                note(&format!("this machine has an NVIDIA driver, but {OTHER_BUILD}"));
            }
            _ => {}
        }
        let device = gpu.unwrap_or(Device::Cpu);
        self.device = Some(if gpu.is_some() { DeviceName::Cuda } else { DeviceName::Cpu });
        self.dtype.get_or_insert(if gpu.is_some() { Dtype::Bf16 } else { Dtype::F32 });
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
