//! Whole runs on the emulated GPU, and what a build says about a GPU that it cannot use.

use rlhf_tests::{Run, Scratch, assert_near, expected};

use crate::{METHODS, figures, on, scratch};

#[test]
fn asking_for_a_gpu_that_cannot_be_used_says_why() {
    let (code, words) = if cfg!(feature = "emulator") { (1, "no NVIDIA driver") } else { (2, "make cuda") };
    let scratch = scratch();
    scratch.train(&format!("{} --device cuda", on("dpo"))).fails(code, &[words]);
    scratch.train("doctor --device cuda").fails(code, &[words]);
}

#[test]
fn doctor_names_the_device_and_checks_it() {
    let printed = Scratch::new().train("doctor").ok().stdout;
    assert!(printed.starts_with("device: CPU") && printed.contains("matrix rate"), "{printed}");
    assert_eq!(printed.matches("ok, within").count(), rlhf_ops::check::CHECKS.len(), "{printed}");
}

fn emulated(scratch: &Scratch, bytes: usize, line: &str) -> Run {
    scratch.train(line).flag("--device", "cuda").env("RLHF_EMULATED_GPU_BYTES", bytes.to_string())
}

const ROOMY: usize = 1 << 30;
const ORACLE: &str = "--no-shuffle --lr 3e-3 --warmup 0 --dtype f32";

#[track_caller]
fn assert_matches_pytorch(scratch: &Scratch, run: &str, method: &str) {
    let (steps, expected) = (scratch.events(run, "step"), expected(method));
    assert_eq!(steps.len(), 3);
    for (index, step) in steps.iter().enumerate() {
        assert_near(&format!("{run} loss {index}"), &step["loss"], &expected["losses"][index]);
        assert_near(&format!("{run} norm {index}"), &step["grad_norm"], &expected["grad_norms"][index]);
    }
}

#[test]
#[cfg_attr(not(feature = "emulator"), ignore)]
fn every_method_matches_pytorch_in_f32() {
    let scratch = scratch();
    for method in ["dpo", "prm"] {
        let run = scratch.train(&format!("{} {ORACLE} --out {method}", on(method)));
        // With no --device, a GPU is used if there is one.
        let printed = run.env("RLHF_EMULATED_GPU_BYTES", ROOMY.to_string()).ok().stdout;
        assert!(printed.contains("device: emulated GPU"), "{printed}");
        assert_matches_pytorch(&scratch, method, method);
    }
    for (index, case) in expected("ppo")["cases"].as_array().unwrap().iter().enumerate() {
        let flags = case["flags"].as_str().unwrap();
        emulated(&scratch, ROOMY, &format!("{} {flags} --dtype f32 --out ppo-{index}", on("ppo"))).ok();
        scratch.assert_events(&format!("ppo-{index}"), case);
    }
}

#[test]
#[cfg_attr(not(feature = "emulator"), ignore)]
fn the_other_methods_and_adapters_match_trl_in_f32() {
    crate::methods::assert_every_case(|scratch, line| {
        emulated(scratch, ROOMY, &format!("{line} --dtype f32"))
    });
}

/// The frozen weights are on the GPU only in bf16, so they are read again to be merged.
#[test]
#[cfg_attr(not(feature = "emulator"), ignore)]
fn adapters_in_bf16_learn_as_in_f32_and_merge_into_weights_with_all_their_digits() {
    let scratch = scratch();
    let line = |run| format!("{} --lora-rank 8 --lr 1e-3 --epochs 2 --out {run}", on("sft"));
    emulated(&scratch, ROOMY, &line("gpu")).ok();
    scratch.train(&line("cpu")).ok();
    let [narrow, wide] = ["gpu", "cpu"].map(|run| figures(&scratch, run, "step", "loss"));
    assert!(
        narrow != wide && narrow.iter().zip(&wide).all(|(a, b)| (a - b).abs() <= 0.02 * b),
        "{narrow:?} {wide:?}"
    );
    scratch.train(&format!("{} --model gpu/adapter --lr 0 --out merged", on("sft"))).ok();
    assert!(scratch.read("merged/model/model.safetensors") == scratch.read("gpu/model/model.safetensors"));
}

#[test]
#[cfg_attr(not(feature = "emulator"), ignore)]
fn bf16_is_the_default_and_stays_near_f32() {
    let scratch = scratch();
    for method in ["dpo", "prm"] {
        let [narrow, wide] = [("narrow", ""), ("wide", "--dtype f32")].map(|(run, flag)| {
            let run = format!("{method}-{run}");
            emulated(&scratch, ROOMY, &format!("{} --epochs 4 --lr 1e-4 {flag} --out {run}", on(method)))
                .ok();
            figures(&scratch, &run, "step", "loss")
        });
        assert!(scratch.text(&format!("{method}-narrow/config.toml")).contains("dtype = \"bf16\""));
        assert!((narrow[0] - std::f64::consts::LN_2).abs() < 1e-12, "the first loss is ln 2");
        assert!(
            narrow != wide && narrow.iter().zip(&wide).all(|(a, b)| (a - b).abs() <= (0.02 * b).max(0.01)),
            "{narrow:?} {wide:?}"
        );
    }
}

/// Frozen weights are on the GPU only in bf16, and trained ones in f32 too.
#[test]
#[cfg_attr(not(feature = "emulator"), ignore)]
fn bf16_saves_weights_with_all_their_digits() {
    let scratch = scratch();
    for method in METHODS {
        let line = |run| format!("{} --steps 2 --lr 0 --unfrozen-layers 1 --out {method}-{run}", on(method));
        emulated(&scratch, ROOMY, &line("gpu")).ok();
        scratch.train(&line("cpu")).ok();
        let saved = |run| scratch.read(&format!("{method}-{run}/model/model.safetensors"));
        assert!(saved("gpu") == saved("cpu"), "{method}");
    }
}

/// The plan is told that there is room. Each size runs out at another point of a step, in its backward pass too.
#[test]
#[cfg_attr(not(feature = "emulator"), ignore)]
fn too_little_memory_gives_smaller_pieces_and_the_same_gradient_or_else_advice() {
    let scratch = scratch();
    for method in METHODS {
        let line = |run: &str| format!("{} {ORACLE} --steps 3 --memory-gb 1 --out {run}", on(method));
        emulated(&scratch, ROOMY, &line(method)).ok();
        let peak = figures(&scratch, method, "step", "gpu_bytes")[2] as usize;
        let (mut split, mut refused) = (0, 0);
        for percent in [99, 95, 90, 80, 60, 30] {
            let run = format!("{method}-{percent}");
            let outcome = emulated(&scratch, peak * percent / 100, &line(&run)).outcome();
            if outcome.code == Some(0) {
                split += usize::from(outcome.stderr.contains("ran out of memory"));
                for (ours, roomy) in scratch.events(&run, "step").iter().zip(scratch.events(method, "step")) {
                    assert_near(&run, &ours["grad_norm"], &roomy["grad_norm"]);
                }
            } else {
                refused += 1;
                assert!(
                    ["needs about", "--unfrozen-layers"].iter().all(|words| outcome.stderr.contains(words)),
                    "{outcome:?}"
                );
            }
        }
        assert!(split > 0 && refused > 0, "{method}: {split} split and {refused} refused");
    }
}

#[test]
#[cfg_attr(not(feature = "emulator"), ignore)]
fn a_run_in_bf16_resumes_exactly_in_the_middle_of_a_round() {
    let scratch = scratch().with_model("t5");
    crate::write_prompts(&scratch, &[("a", "b"); 4], &[]);
    let line = "--data ppo.parquet --model t5 --unfrozen-layers 1 --recompute --reward match --new-tokens 3 --rollouts 2 \
        --eval-every 0 --warmup 0 --lr 1e-2";
    emulated(&scratch, ROOMY, &format!("{line} --steps 3 --out whole")).ok();
    emulated(&scratch, ROOMY, &format!("{line} --steps 1 --out parts")).ok();
    emulated(&scratch, ROOMY, "--resume parts --steps 3").ok();
    let saved = |run| scratch.read(&format!("{run}/checkpoints/step-000003/training.safetensors"));
    assert!(saved("whole") == saved("parts"));
}
