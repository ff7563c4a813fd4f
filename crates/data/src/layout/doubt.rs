//! A reading that no one row can confirm or refute, but a whole input can.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

#[derive(Default)]
pub struct Doubt {
    is_raised: AtomicBool,
    is_settled: AtomicBool,
}

impl Doubt {
    /// A row would mean something else under the other reading.
    pub fn raise(&self) {
        self.is_raised.store(true, Relaxed);
    }

    /// A row makes no sense under the other reading.
    pub fn settle(&self) {
        self.is_settled.store(true, Relaxed);
    }

    /// Also forgets what it has seen, for the next input.
    pub fn remains(&self) -> bool {
        self.is_raised.swap(false, Relaxed) & !self.is_settled.swap(false, Relaxed)
    }
}
