//! How long a command's work took once its models were loaded.

use std::time::Instant;

use rlhf_format::note;
use rlhf_ops::flops;

pub struct Stopwatch(Instant);

impl Stopwatch {
    pub fn start() -> Self {
        Self(Instant::now())
    }

    pub fn report(self) {
        note(&format!(
            "took {:.3} s after loading, for {:.1} GFLOP",
            self.0.elapsed().as_secs_f64(),
            flops::total() as f64 / 1e9
        ));
    }
}
