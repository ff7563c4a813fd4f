//! Several processes under Open MPI, held to one. `make test-mpi` runs these.

use std::process::Stdio;
use std::time::Duration;

use candle_core::Device;
use rlhf_tests::{MockHub, MockServer, Run, Scratch, fixture, in_project, program};

use crate::resume::{has_done, stateful};
use crate::{METHODS, figures, on, wait_until, with_held_out};

/// Adam would make a whole step of the rounding in a gradient that is zero, such as that of the keys' bias.
const STEADY: &str = "--adam-epsilon 1e-4 --eval-every 2 --steps 7";

fn launched(run: Run) -> Run {
    run.env("OMPI_ALLOW_RUN_AS_ROOT", "1").env("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")
}

fn under_mpi(scratch: &Scratch, processes: usize, line: &str) -> Run {
    let run = scratch.run("mpirun", &format!("--oversubscribe --bind-to none --timeout 100 -n {processes}"));
    line.split_whitespace().fold(launched(run).arg(program("rlhf-train")), Run::arg)
}

/// Every figure, sample and saved number of `run` is that of `alone`, within `tolerance`.
#[track_caller]
fn assert_alike(scratch: &Scratch, run: &str, alone: &str, tolerance: f64) {
    let lines = |name| [run, alone].map(|run| scratch.json_lines(&format!("{run}/{name}")));
    for [ours, theirs] in ["metrics.jsonl", "samples.jsonl"].map(lines) {
        assert_eq!(ours.len(), theirs.len(), "{run}");
        for (ours, theirs) in ours.iter().zip(&theirs) {
            // A prompt is computed once more wherever its responses are parted.
            let is_compared =
                |name: &str| !["elapsed_s", "tokens", "flops", "gpu_bytes", "step_rewards"].contains(&name);
            for (name, expected) in theirs.as_object().unwrap().iter().filter(|(name, _)| is_compared(name)) {
                let is_near = ours[name]
                    .as_f64()
                    .zip(expected.as_f64())
                    .map(|(a, b)| (a - b).abs() <= tolerance * b.abs().max(1.0));
                assert!(is_near.unwrap_or(ours[name] == *expected), "{run}, {name}: {ours} for {theirs}");
            }
        }
    }
    for file in ["model/model.safetensors", "checkpoints/step-000007/training.safetensors"] {
        let [ours, theirs] = [run, alone]
            .map(|run| candle_core::safetensors::load(scratch.path(run).join(file), &Device::Cpu).unwrap());
        assert_eq!(ours.len(), theirs.len());
        for (name, expected) in theirs {
            let largest = |tensor: candle_core::Tensor| {
                f64::from(tensor.abs().unwrap().max_all().unwrap().to_scalar::<f32>().unwrap())
            };
            let error = largest((&ours[&name] - &expected).unwrap());
            assert!(error <= tolerance * 0.1 * largest(expected).max(1.0), "{run}, {name}: off by {error}");
        }
    }
}

#[test]
fn two_and_three_processes_give_what_one_does_in_every_method() {
    let scratch = with_held_out();
    for method in METHODS {
        // Batches of 5, and what is left of an epoch or a round, leave some processes with less or nothing.
        let plain = format!("{} --lr 1e-3 --batch-size 5", on(method));
        for (name, line) in [("plain", plain), ("stateful", stateful(method))] {
            let line = |processes| format!("{line} {STEADY} --out {method}-{name}-{processes}");
            scratch.train(&line(1)).ok();
            for processes in [2, 3] {
                let printed = under_mpi(&scratch, processes, &line(processes)).ok().stdout;
                assert!(
                    printed.matches("method:").count() == 1
                        && printed.contains(&format!("{processes} processes")),
                    "{printed}"
                );
                assert_alike(
                    &scratch,
                    &format!("{method}-{name}-{processes}"),
                    &format!("{method}-{name}-1"),
                    1e-4,
                );
            }
        }
    }
}

/// Each family lays its weights out in its own order, which decides when a gradient may be sent.
#[test]
fn so_do_they_in_every_family_and_with_layers_recomputed() {
    let cases = [
        ("t5", "dpo"),
        ("flan-t5", "ppo"),
        ("bart", "sft"),
        ("qwen3", "grpo"),
        ("llama-biased", "reward"),
        ("mistral", "ppo"),
        ("qwen2", "prm"),
    ];
    for (index, (model, method)) in cases.into_iter().enumerate() {
        let scratch = with_held_out().with_model(model);
        let command = match method {
            "dpo" | "reward" => "preference",
            "ppo" | "grpo" => "prompts",
            "sft" => "sft",
            _ => "stepwise",
        };
        scratch
            .data(&format!(
                "{command} --sample --limit 20 --eval-rows 3 --model {model} --out {method}.parquet --force"
            ))
            .ok();
        let own = ["--recompute", "--unfrozen-layers 1", ""][index % 3];
        let line = |run| format!("{} --model {model} --lr 1e-3 {STEADY} {own} --out {run}", on(method));
        scratch.train(&line("alone")).ok();
        under_mpi(&scratch, 2, &line("run")).ok();
        assert_alike(&scratch, "run", "alone", 1e-4);
    }
}

#[test]
fn so_do_two_hosts() {
    let scratch = with_held_out();
    if scratch.run("id", "-u").ok().stdout.trim() != "0" {
        return eprintln!("skipped: only root can make network namespaces");
    }
    let line = |run| format!("{} {STEADY} --out {run}", stateful("dpo"));
    scratch.train(&line("alone")).ok();
    let run =
        launched(scratch.run(in_project("tests/two-hosts"), "--timeout 100")).arg(program("rlhf-train"));
    let printed = line("run").split_whitespace().fold(run, Run::arg).ok().stdout;
    assert_alike(&scratch, "run", "alone", 1e-4);
    // In each step it sends half of the gradient and half of the weights.
    let sent: usize = printed.lines().last().unwrap().parse().unwrap();
    assert!(sent > 7 * scratch.read("run/model/model.safetensors").len(), "{sent}");
}

#[test]
fn a_checkpoint_resumes_on_any_number_of_processes_and_exactly_on_the_same() {
    let scratch = with_held_out();
    for method in ["dpo", "ppo", "grpo"] {
        // The last evaluation of each part is one that the whole run has too, and a round is under way.
        let line = |run| format!("{} {STEADY} --out {method}-{run}", stateful(method));
        under_mpi(&scratch, 2, &line("whole")).ok();
        for (run, counts) in [("same", [2, 2, 2]), ("other", [3, 1, 2])] {
            under_mpi(&scratch, counts[0], &format!("{} --steps 2", line(run))).ok();
            under_mpi(&scratch, counts[1], &format!("--resume {method}-{run} --steps 4")).ok();
            under_mpi(&scratch, counts[2], &format!("--resume {method}-{run} --steps 7")).ok();
            let losses = |run| figures(&scratch, &format!("{method}-{run}"), "step", "loss");
            let gaps = Vec::from_iter(losses(run).iter().zip(losses("whole")).map(|(a, b)| (a - b).abs()));
            assert!(
                gaps.len() == 7 && gaps.iter().all(|&gap| gap <= if run == "same" { 0.0 } else { 1e-4 }),
                "{gaps:?}"
            );
        }
        let saved = |run| scratch.read(&format!("{method}-{run}/model/model.safetensors"));
        assert!(saved("same") == saved("whole"), "{method}");
    }
}

#[test]
#[cfg_attr(not(feature = "emulator"), ignore)]
fn emulated_gpus_give_what_one_does_and_each_holds_only_its_share_of_the_state() {
    let scratch = with_held_out();
    let on_gpus = |processes, bytes: f64, line: &str| {
        under_mpi(&scratch, processes, &format!("{line} --device cuda"))
            .env("RLHF_EMULATED_GPU_BYTES", (bytes as usize).to_string())
    };
    let peak = |run: &str| figures(&scratch, run, "step", "gpu_bytes")[0];
    let weights = scratch.read("gpt2/model.safetensors").len() as f64 / 4.0;
    for (dtype, shared_bytes, tolerance) in [("f32", 8.0, 1e-4), ("bf16", 12.0, 2e-2)] {
        // With one row in a step, the leader's activations are the same.
        let line = |processes| {
            format!(
                "{} --batch-size 1 --lr 1e-3 {STEADY} --eval-every 0 --dtype {dtype} --out {dtype}-{processes}",
                on("sft")
            )
        };
        [1, 2].into_iter().for_each(|processes| drop(on_gpus(processes, 1e9, &line(processes)).ok()));
        assert_alike(&scratch, &format!("{dtype}-2"), &format!("{dtype}-1"), tolerance);
        let saved = (peak(&format!("{dtype}-1")) - peak(&format!("{dtype}-2"))) / (weights * shared_bytes);
        assert!((0.45..0.55).contains(&saved), "{dtype}: {saved}");
    }

    let line = |run| {
        format!(
            "{} --batch-size 8 --lora-rank 2 --lr 1e-3 {STEADY} --eval-every 0 --dtype f32 --memory-gb 1 --out {run}",
            on("dpo")
        )
    };
    on_gpus(2, 1e9, &line("roomy")).ok();
    on_gpus(2, 0.85 * peak("roomy"), &line("tight")).fails(0, &["ran out of memory"]);
    assert_alike(&scratch, "tight", "roomy", 1e-4);
}

#[test]
fn a_reward_that_fails_in_one_process_stops_all_with_a_checkpoint() {
    for rank in ["0", "1"] {
        let scratch = with_held_out();
        let script = format!(
            "read -r _; echo '[1]'; [ $OMPI_COMM_WORLD_RANK = {rank} ] && exit 3; while read -r _; do echo '[2]'; done"
        );
        let flags = "--data ppo.parquet --model gpt2 --rollouts 2 --new-tokens 5 --rounds 3 --eval-every 0 --out run --reward command";
        let outcome = under_mpi(&scratch, 2, flags)
            .flag("--reward-command", script)
            .fails(1, &["the reward failed", "--resume run"]);
        assert_eq!(outcome.stderr.matches("error:").count(), 1, "{}", outcome.stderr);
        assert!(scratch.path("run/checkpoints/step-000004/state.json").exists());
    }
}

#[test]
fn a_signal_to_any_process_stops_all_after_a_step_and_killing_one_ends_the_job() {
    for (signal, rank) in [("TERM", 1), ("KILL", 1), ("KILL", 0)] {
        let scratch = with_held_out();
        let line = format!("{} --steps 1000000 --save-every 3 --eval-every 0 --out run", on("dpo"));
        let run = launched(scratch.run("mpirun", "--oversubscribe -n 2 sh -c"))
            .arg("echo $$ > pid-$OMPI_COMM_WORLD_RANK; exec \"$0\" \"$@\"");
        let run = line.split_whitespace().fold(run.arg(program("rlhf-train")), Run::arg);
        let mut job = run.into_command().stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        wait_until(|| has_done(&scratch, 10));
        scratch.run("sh", "-c").arg(format!("kill -s {signal} $(cat pid-{rank})")).ok();
        wait_until(|| job.try_wait().unwrap().is_some());
        assert!(!job.wait().unwrap().success());
        // mpirun may return just before the last process has gone.
        std::thread::sleep(Duration::from_millis(200));
        let done = scratch.events("run", "step").len();
        let outcome = scratch.train(&format!("--resume run --steps {}", done + 1)).ok();
        assert!(
            !outcome.stderr.contains("damaged") && outcome.stdout.contains("resume: after step"),
            "{outcome:?}"
        );
        assert!(signal != "TERM" || outcome.stdout.contains(&format!("after step {done}\n")), "{outcome:?}");
    }
}

#[test]
fn a_mistake_is_reported_once_and_a_model_downloaded_once() {
    let scratch = with_held_out();
    let outcome =
        under_mpi(&scratch, 3, &format!("{} --beta 0.1", on("prm"))).fails(2, &["prm does not use --beta"]);
    assert_eq!(outcome.stderr.matches("error:").count(), 1, "{}", outcome.stderr);
    assert_eq!(
        under_mpi(&scratch, 2, &format!("{} --dry-run", on("prm"))).ok().stdout.matches("memory:").count(),
        1
    );

    let requests = [1, 3].map(|processes| {
        let hub = MockHub::start();
        hub.add_model("owner/model", fixture("models/gpt2"));
        let run = under_mpi(&scratch, processes, &format!("{} --model owner/model --steps 1", on("prm")));
        run.hub(&hub.url()).env("HF_HUB_CACHE", scratch.path(&format!("cache-{processes}"))).ok();
        hub.requests()
    });
    assert_eq!(requests[0], requests[1]);
}

#[test]
fn shards_are_read_in_shares_and_give_the_same_batches() {
    let scratch = with_held_out();
    (0..4).for_each(|shard| drop(scratch.data(&format!("sft --sample --model gpt2 --shard {shard}/4")).ok()));
    let line = |run| format!("--data shards --lr 1e-3 --eval-new-tokens 3 {STEADY} --out {run}");
    scratch.train(&line("alone")).ok();
    under_mpi(&scratch, 3, &line("run")).ok();
    assert_alike(&scratch, "run", "alone", 1e-4);
}

#[test]
fn every_process_reaches_a_rewards_whole_url_and_numbers_its_groups_from_zero() {
    let scratch = with_held_out();
    let server = MockServer::start(|_, _| (200, "[1, 2]".into()));
    let flags =
        "--data ppo.parquet --model gpt2 --rollouts 4 --group-size 2 --new-tokens 5 --steps 1 --eval-every 0";
    under_mpi(
        &scratch,
        2,
        &format!("{flags} --reward http --reward-url http://{}/score?key=k", server.address()),
    )
    .ok();
    let calls =
        Vec::from_iter(server.received().into_iter().map(|call| (call.path, call.body[1]["group"].as_u64())));
    assert_eq!(calls, vec![("/score?key=k".to_owned(), Some(0)); 2]);
}

#[test]
fn processes_with_different_settings_are_refused() {
    let scratch = with_held_out();
    let second = format!(": -n 1 {} {} --lr 0.5", program("rlhf-train").display(), on("dpo"));
    under_mpi(&scratch, 1, &format!("{} {second}", on("dpo"))).fails(1, &["in process 1", "its --lr"]);
}
