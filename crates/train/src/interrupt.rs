//! Ctrl-C and SIGTERM: the first asks the run to stop after its step, and a second ends it at once.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use rlhf_format::note;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

pub struct Interrupt(Arc<AtomicBool>);

impl Interrupt {
    pub fn watch() -> Result<Self> {
        let is_asked = Arc::new(AtomicBool::new(false));
        for signal in [SIGINT, SIGTERM] {
            // In this order, so that the first signal finds the flag still unset.
            signal_hook::flag::register_conditional_default(signal, is_asked.clone())?;
            signal_hook::flag::register(signal, is_asked.clone())?;
        }
        let mut signals = Signals::new([SIGINT, SIGTERM])?;
        std::thread::spawn(move || {
            signals.forever().next();
            note("stopping after this step; a second signal stops at once, without saving");
        });
        Ok(Self(is_asked))
    }

    pub fn is_asked(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }
}
