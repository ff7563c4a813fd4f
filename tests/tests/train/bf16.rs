//! `--dtype bf16` on a CPU, with the real instruction if this one has it.

use rlhf_ops::Bf16Instruction;
use rlhf_tests::{Run, Scratch};

use crate::{METHODS, figures, on, scratch};

fn in_bf16(scratch: &Scratch, line: &str) -> Run {
    let run = scratch.train(line).flag("--dtype", "bf16");
    if Bf16Instruction::native().is_some() { run } else { run.env("RLHF_EMULATED_BF16", "1") }
}

#[test]
fn losses_stay_near_those_of_f32_and_repeat_on_any_number_of_threads() {
    let scratch = scratch();
    for method in METHODS {
        // Once a sampled token differs, so does everything after it.
        let length = if ["ppo", "grpo"].contains(&method) { "--steps 1" } else { "--epochs 8" };
        let line = |run| format!("{} {length} --lr 1e-4 --out {method}-{run}", on(method));
        scratch.train(&line("wide")).ok();
        assert!(
            in_bf16(&scratch, &line("narrow"))
                .flag("--threads", "1")
                .ok()
                .stdout
                .contains("products in bf16")
        );
        in_bf16(&scratch, &line("again")).flag("--threads", "5").ok();
        let [narrow, wide] =
            ["narrow", "wide"].map(|run| figures(&scratch, &format!("{method}-{run}"), "step", "loss"));
        assert!(
            narrow.iter().zip(&wide).all(|(a, b)| (a - b).abs() <= (0.02 * b).max(0.01)),
            "{method}: {narrow:?} {wide:?}"
        );
        let saved = |run| scratch.read(&format!("{method}-{run}/model/model.safetensors"));
        assert!(saved("narrow") == saved("again") && saved("narrow") != saved("wide"), "{method}");
    }
}

#[test]
fn a_cpu_without_the_instruction_says_so() {
    let (code, words): (_, &[_]) =
        if Bf16Instruction::native().is_some() { (0, &[]) } else { (2, &["AVX512-BF16"]) };
    scratch().train(&format!("{} --dtype bf16 --dry-run", on("dpo"))).fails(code, words);
}
