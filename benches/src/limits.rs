//! What this machine can do at best, measured when it is needed, because a shared machine drifts.

use std::fs::{self, File};
use std::hint::black_box;
use std::io::Write;
use std::path::Path;
use std::process::Command;
use std::thread;
use std::time::Instant;

use anyhow::Result;
use rayon::prelude::*;
use rlhf_ops::{Device, flops};

/// The argument with which this program prints [`memory_bandwidth`], and does no more.
pub const BANDWIDTH: &str = "--memory-bandwidth";

/// What binds a piece of work, and how much of it there is.
#[derive(Clone, Copy)]
pub enum Limit {
    MatrixRate,
    /// It must read so many bytes.
    Memory(f64),
}

impl Limit {
    /// Operations or bytes a second.
    pub fn rate(self) -> Result<f64> {
        match self {
            Self::MatrixRate => flops::matrix_rate(Device::Cpu),
            // A child's peak memory starts from its parent's, so this process must stay small.
            Self::Memory(_) => {
                let printed = Command::new(std::env::current_exe()?).arg(BANDWIDTH).output()?.stdout;
                Ok(str::from_utf8(&printed)?.trim().parse()?)
            }
        }
    }

    /// Of `rate`, with its name.
    pub fn share(self, flops: f64, seconds: f64, rate: f64) -> (f64, String) {
        match self {
            Self::MatrixRate => (flops / seconds / rate, format!("{:.0} GFLOP/s", rate / 1e9)),
            Self::Memory(bytes) => (bytes / seconds / rate, format!("memory's {:.1} GB/s", rate / 1e9)),
        }
    }
}

/// The best of several passes by all threads over more than any cache holds.
pub fn memory_bandwidth() -> f64 {
    let words: Vec<u64> = (0..128 << 20).collect();
    let pass = |_| {
        let started = Instant::now();
        black_box(words.par_chunks(1 << 16).map(|chunk| chunk.iter().fold(0, |all, word| all ^ word)).max());
        size_of_val(&*words) as f64 / started.elapsed().as_secs_f64()
    };
    (0..5).map(pass).fold(0.0, f64::max)
}

/// The seconds that it takes to put so many bytes on the disk: the faster of syncing at the end and all along.
pub fn disk_seconds(path: &Path, bytes: u64) -> Result<f64> {
    let block = Vec::from_iter((0..1u32 << 20).map(|index| index.wrapping_mul(0x9e37_79b9).to_be_bytes()[0]));
    let seconds = |syncs_all_along: bool| {
        let (started, file) = (Instant::now(), File::create(path)?);
        thread::scope(|scope| {
            let writing = scope.spawn(|| (0..bytes >> 20).try_for_each(|_| (&file).write_all(&block)));
            while syncs_all_along && !writing.is_finished() {
                file.sync_data()?;
            }
            writing.join().expect("writing does not panic")
        })?;
        file.sync_all()?;
        let seconds = started.elapsed().as_secs_f64();
        fs::remove_file(path)?;
        // Freeing its blocks must not slow the next try.
        rlhf_format::sync(&path.with_file_name("."))?;
        anyhow::Ok(seconds)
    };
    Ok(seconds(false)?.min(seconds(true)?))
}
