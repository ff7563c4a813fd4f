//! The CUDA forms, run on the host through the launch code that a GPU uses.

use rayon::prelude::*;
use rlhf_ops::Precision;
use rlhf_ops::check::{CHECKS, SEEDS};
use rlhf_ops::cuda::emulator::{Emulation, kernels_in};
use rlhf_ops::cuda::nvidia::compile;

/// The runs take threads in both orders, and every variant at both precisions.
#[test]
fn every_kernel_matches_its_reference_and_compiles_for_ampere_and_hopper() {
    let base = Emulation::new(Precision::Bf16);
    let mut faults = Vec::new();
    for (precision, is_reversed) in
        [(Precision::Bf16, false), (Precision::Bf16, true), (Precision::F32, true)]
    {
        let device = Emulation { precision, is_reversed, ..base.clone() }.open();
        for check in CHECKS {
            let fault = (0..SEEDS).find_map(|seed| check.run(device, seed).err());
            faults.extend(fault.map(|fault| format!("{precision:?}, reversed {is_reversed}: {fault:#}")));
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));

    let log = base.log.lock().unwrap();
    assert!(log.replays > 0, "no decoding step was replayed");
    for folder in std::fs::read_dir(rlhf_tests::in_project("crates/ops/src")).unwrap() {
        let source = std::fs::read_to_string(folder.unwrap().path().join("kernels.cu")).unwrap_or_default();
        kernels_in(&source).for_each(|kernel| assert!(log.kernels.contains(kernel), "{kernel} never ran"));
    }
    log.sources.par_iter().for_each(|source| {
        for architecture in [80, 90] {
            compile(source, architecture).unwrap();
        }
    });
}

#[test]
fn planted_bugs_fail_the_checks() {
    let bugs = [
        ("attention", "whole.row + taken,", "whole.row,", ", not "),
        ("attention", "finish_copies();\n    __syncthreads();", "finish_copies();", ", not "),
        ("norm", "col + i < width ?", "col + i <= width ?", ", not "),
        ("activation", "if (row >= out.rows) return;", "if (row > out.rows) return;", "outside its memory"),
        ("rotary", "int turned_heads", "long long turned_heads", "wrong size"),
    ];
    for (name, right, wrong, complaint) in bugs {
        let device = Emulation { planted_bug: Some((right, wrong)), ..Emulation::new(Precision::F32) }.open();
        let check = CHECKS.iter().find(|check| check.name == name).unwrap();
        let fault = (0..SEEDS).find_map(|seed| check.run(device, seed).err());
        let fault = format!("{:#}", fault.unwrap_or_else(|| panic!("`{wrong}` was not noticed")));
        assert!(fault.contains(complaint) && !fault.contains("error:"), "{fault}");
    }
}
