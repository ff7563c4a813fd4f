//! Holds each fused operation, forward and backward, to its reference in double precision.

#[cfg(feature = "emulator")]
mod emulated;
mod sampling;
mod threads;

use std::convert::identity;

use rlhf_ops::check::{CHECKS, Case, SEEDS};
use rlhf_ops::embedding::embed;
use rlhf_ops::{Device, Tape};

#[test]
fn every_operation_matches_its_reference_on_a_cpu() {
    for check in CHECKS {
        for seed in 0..6 * SEEDS {
            check.run(Device::Cpu, seed).unwrap();
        }
    }
}

#[test]
fn an_id_outside_the_table_is_an_error() {
    let case = Case::new(Device::Cpu, [(4, 3)], None, identity).unwrap();
    let error = embed(&mut Tape::inference(&case.weights), [(case.params[0], &[1, 4])]).err().unwrap();
    assert!(error.to_string().contains("index 4 is outside"), "{error}");
}
