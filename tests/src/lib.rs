//! Helpers for the black-box tests in `tests/tests`, which drive the real programs.
//!
//! A test makes a [`Scratch`] folder, runs a program in it, and looks at the [`Outcome`] and the
//! files. The programs are those beside the test executable, so build them first (`make test` does).

mod hub;
mod run;
mod server;
mod table;

use std::path::{Path, PathBuf};

use proptest::test_runner::{Config, RngSeed};
use serde_json::Value;

pub use hub::MockHub;
pub use run::{Outcome, Run, Scratch, program};
pub use server::{MockServer, Received};
pub use table::{Table, int_lists, write_parquet};

/// A path from the repository's root.
pub fn in_project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("").join(path)
}

/// A path under `fixtures/`, as text for a command line.
pub fn fixture(path: &str) -> String {
    in_project("fixtures").join(path).display().to_string()
}

/// What the oracles recorded in `fixtures/expected/NAME.json`.
pub fn expected(name: &str) -> Value {
    serde_json::from_slice(&std::fs::read(fixture(&format!("expected/{name}.json"))).unwrap()).unwrap()
}

/// For property tests that try the same cases every time.
pub fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() }
}

/// Within one part in a thousand. A figure that should be zero may be off by rounding.
#[track_caller]
pub fn assert_near(what: &str, actual: &Value, expected: &Value) {
    let [actual, expected] = [actual, expected].map(|value| value.as_f64().unwrap_or(f64::NAN));
    assert!((actual - expected).abs() <= 1e-3 * expected.abs().max(1e-2), "{what}: {actual} for {expected}");
}

/// A path under `RLHF_CORPUS_DIR`. Without that variable it says that the test is skipped.
pub fn corpus(path: &str) -> Option<String> {
    let Some(folder) = std::env::var_os("RLHF_CORPUS_DIR") else {
        eprintln!("skipped: RLHF_CORPUS_DIR is not set, so there is no {path}");
        return None;
    };
    Some(Path::new(&folder).join(path).display().to_string())
}

/// The Python that has `transformers`, under `PEERS` (by default `~/.cache/rlhf-peers`).
pub fn peer_python() -> PathBuf {
    let default = || std::env::home_dir().unwrap_or_default().join(".cache/rlhf-peers");
    std::env::var_os("PEERS").map_or_else(default, PathBuf::from).join("trl/bin/python")
}
