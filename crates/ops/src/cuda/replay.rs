//! Runs a step that repeats, such as decoding a token, as one CUDA graph.
//!
//! The step's code runs every time, but its commands are only collected. Its memory comes from the blocks of
//! the step before, so a step of the same shape gives the very same commands, and only then is the graph
//! replayed. Nothing can go stale, and a step of a new shape just runs as it is.

use std::sync::Arc;

use anyhow::Result;

use super::buffer::Block;
use super::driver::Command;
use super::{State, lock};
use crate::{Array, Device};

#[derive(Default)]
pub struct Replay {
    last: Recording,
}

#[derive(Default)]
pub(super) struct Recording {
    pub commands: Vec<Command>,
    blocks: Vec<Kept>,
}

struct Kept {
    block: Arc<Block>,
    is_upload: bool,
    is_used: bool,
}

impl Recording {
    /// An upload happens at once, ahead of the commands before it, so it shares a block with none of them.
    pub fn reuse(&mut self, bytes: usize, is_upload: bool) -> Option<Arc<Block>> {
        let kept = self.blocks.iter_mut().find(|kept| {
            let is_free = Arc::strong_count(&kept.block) == 1 && !(is_upload && kept.is_used);
            is_free && (kept.block.bytes, kept.is_upload) == (bytes, is_upload)
        })?;
        kept.is_used = true;
        Some(kept.block.clone())
    }

    pub fn keep(&mut self, block: Arc<Block>, is_upload: bool) {
        self.blocks.push(Kept { block, is_upload, is_used: true });
    }
}

impl Replay {
    /// Returns what `step` does. It must read nothing back from the device.
    pub fn run(&mut self, device: Device, step: impl FnOnce() -> Result<Vec<Array>>) -> Result<Vec<Array>> {
        let Device::Gpu(gpu) = device else { return step() };
        let Recording { commands: earlier, mut blocks } = std::mem::take(&mut self.last);
        blocks.retain_mut(|kept| std::mem::take(&mut kept.is_used));
        lock(&gpu.state).recording = Some(Recording { commands: Vec::with_capacity(earlier.len()), blocks });
        let outputs = step();
        self.last = lock(&gpu.state).recording.take().unwrap_or_default();
        let outputs = outputs?;
        lock(&gpu.state).submit(&self.last.commands, self.last.commands == earlier)?;
        // The next step needs their blocks again.
        outputs.iter().map(|output| output.columns(0..output.cols())).collect()
    }
}

impl State {
    fn submit(&mut self, commands: &[Command], is_repeated: bool) -> Result<()> {
        if !is_repeated {
            return commands.iter().try_for_each(|command| self.driver.run(command));
        }
        if self.captured != commands {
            self.captured.clear();
            self.driver.capture(commands)?;
            self.captured = commands.to_vec();
        }
        self.driver.replay()
    }
}
