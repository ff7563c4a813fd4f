//! Stopping a run in every way, and going on with it.

use std::process::{Child, Command, Stdio};
use std::time::Duration;

use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64;
use rlhf_tests::{MockHub, Run, Scratch, fixture, program};
use serde_json::Value;

use crate::{METHODS, figures, on, wait_until, with_held_out};

/// Flags under which everything that a checkpoint keeps matters.
pub fn stateful(method: &str) -> String {
    let online = "--kl-target 0.01 --kl-horizon 50 --unfrozen-layers 1 --save-rollouts --ppo-epochs 3";
    let own = match method {
        "ppo" => &format!("{online} --score-scaling running --center-scores"),
        "grpo" => &format!("{online} --lora-rank 2"),
        "reward" => "--lora-rank 2",
        _ => "",
    };
    format!("{} --lr 1e-3 --warmup 5 --piece-tokens 20 {own}", on(method))
}

fn start(run: Run) -> Child {
    run.into_command().stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap()
}

fn signal(child: &Child, name: &str) {
    assert!(
        Command::new("sh")
            .args(["-c", &format!("kill -s {name} {}", child.id())])
            .status()
            .unwrap()
            .success()
    );
}

pub fn has_done(scratch: &Scratch, step: usize) -> bool {
    std::fs::read_to_string(scratch.path("run/metrics.jsonl"))
        .is_ok_and(|text| text.contains(&format!("\"step\":{step},")))
}

fn names(scratch: &Scratch, folder: &str) -> Vec<String> {
    let entries = scratch.path(folder).read_dir().into_iter().flatten().flatten();
    let mut names: Vec<_> = entries.map(|entry| entry.file_name().display().to_string()).collect();
    names.sort();
    names
}

/// Holds `run` to `whole`, which was left alone.
#[track_caller]
fn assert_same(scratch: &Scratch) {
    let metrics = |run: &str| {
        let mut lines = scratch.json_lines(&format!("{run}/metrics.jsonl"));
        lines.iter_mut().for_each(|line| line["elapsed_s"] = Value::Null);
        lines
    };
    assert_eq!(metrics("run"), metrics("whole"));
    assert!(figures(scratch, "run", "step", "elapsed_s").is_sorted());
    for name in
        ["model/model.safetensors", "adapter/adapter_model.safetensors", "samples.jsonl", "rollouts.jsonl"]
    {
        let [ours, theirs] = ["run", "whole"].map(|run| std::fs::read(scratch.path(run).join(name)).ok());
        assert!(ours == theirs, "{name}");
    }
}

#[test]
fn a_run_killed_at_fifty_random_moments_ends_as_one_left_alone() {
    let mut random = Pcg64::seed_from_u64(0);
    for method in METHODS {
        let (scratch, line) = (
            with_held_out(),
            format!("{} --steps 200 --schedule cosine --save-every 2 --eval-every 7", stateful(method)),
        );
        scratch.train(&format!("{line} --out whole")).ok();
        let mut in_a_save = 0;
        for kill in 0..50 {
            let machine = format!(
                "--threads {} --memory-gb {}",
                random.random_range(1..=3),
                random.random_range(0.25..4.0)
            );
            let line = if scratch.path("run/config.toml").exists() {
                "--resume run".into()
            } else {
                format!("{line} --out run")
            };
            let mut child = start(scratch.train(&format!("{line} {machine}")));
            // Every fifth is killed as it starts, and as many once a save is under way.
            if kill % 5 != 0 {
                wait_until(|| has_done(&scratch, 2 * kill) || child.try_wait().unwrap().is_some());
            }
            let is_saving = || names(&scratch, "run").iter().any(|name| name.starts_with(".draft-"));
            match kill % 5 {
                4 => wait_until(|| is_saving() || child.try_wait().unwrap().is_some()),
                _ => std::thread::sleep(Duration::from_micros(random.random_range(0..20_000))),
            }
            child.kill().unwrap();
            let output = child.wait_with_output().unwrap();
            assert!(
                output.status.code().is_none_or(|code| code == 0),
                "{}",
                String::from_utf8_lossy(&output.stderr)
            );
            in_a_save += usize::from(is_saving());
        }
        scratch.train("--resume run").ok();
        assert_same(&scratch);
        assert!(in_a_save > 0);
        assert_eq!(
            [names(&scratch, "run"), names(&scratch, "run/checkpoints")],
            [names(&scratch, "whole"), names(&scratch, "whole/checkpoints")]
        );
    }
}

/// A reward that waits, in its second call, until the file `go` exists.
fn waiting(scratch: &Scratch, out: &str) -> Run {
    let script = "read -r _; echo '[1, 2]'; read -r _; touch waiting; until [ -e go ]; do sleep 0.01; done; echo '[1, 2]'; \
        while read -r _; do echo '[1, 2]'; done";
    let flags = "--data ppo.parquet --model gpt2 --rollouts 2 --new-tokens 5 --rounds 3 --lr 1e-2 --eval-every 0 --save-every 0";
    scratch.train(&format!("{flags} --reward command --out {out}")).flag("--reward-command", script)
}

#[test]
fn a_signal_lets_the_step_finish_and_prints_the_command_to_go_on() {
    for name in ["INT", "TERM"] {
        let scratch = with_held_out();
        let child = start(waiting(&scratch, "run"));
        wait_until(|| scratch.path("waiting").exists());
        scratch.train("--resume run").fails(1, &["another process is running in run"]);
        signal(&child, name);
        scratch.write("go", "");
        let output = child.wait_with_output().unwrap();
        let message = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(1) && message.contains("after step 5 of 12"), "{message}");
        assert!(message.contains("rlhf-train --resume run"), "{message}");
        scratch.train("--resume run").ok();
        waiting(&scratch, "whole").ok();
        assert_same(&scratch);
    }
}

#[test]
fn a_second_signal_ends_the_run_at_once() {
    let scratch = with_held_out();
    let mut child = start(waiting(&scratch, "run"));
    wait_until(|| scratch.path("waiting").exists());
    wait_until(|| {
        signal(&child, "INT");
        child.try_wait().unwrap().is_some()
    });
    assert!(!child.wait().unwrap().success() && !scratch.path("run/model").exists());
}

#[test]
fn a_run_whose_reward_failed_goes_on_as_if_it_had_not() {
    let scratch = with_held_out();
    let script = "while read -r _; do [ -e ok ] || [ $((n += 1)) -lt 3 ] || exit; echo '[1, 2]'; done";
    let flags = "--data ppo.parquet --model gpt2 --rollouts 2 --new-tokens 5 --rounds 4 --lr 1e-2 --eval-every 0 --reward command";
    let train = |out| scratch.train(&format!("{flags} --out {out}")).flag("--reward-command", script);
    train("run").fails(1, &["the reward failed", "--resume run"]);
    scratch.write("ok", "");
    scratch.train("--resume run").ok();
    train("whole").ok();
    assert_same(&scratch);
}

#[test]
fn raising_the_steps_gives_the_longer_run_whose_reference_is_still_the_starting_model() {
    for method in METHODS {
        let (scratch, line) = (with_held_out(), stateful(method));
        scratch.train(&format!("{line} --steps 16 --out whole")).ok();
        scratch.train(&format!("{line} --steps 7 --out run")).ok();
        scratch.train("--resume run --steps 6").fails(2, &["has done 7 steps"]);
        scratch.train("--resume run --steps 16").ok();
        assert!(scratch.read("run/model/model.safetensors") == scratch.read("whole/model/model.safetensors"));
        assert_eq!(figures(&scratch, "run", "eval", "rows").len(), 3);
        assert_eq!(figures(&scratch, "run", "step", "loss"), figures(&scratch, "whole", "step", "loss"));
    }
}

#[test]
fn another_setting_or_model_or_other_data_is_refused_by_name_and_preparing_again_is_harmless() {
    let scratch = with_held_out();
    let prepare = |limit| scratch.data(&format!("preference --model gpt2 --sample --limit {limit}")).ok();
    prepare(50);
    scratch.train("--data out.parquet --steps 2 --eval-new-tokens 0 --out run").ok();
    let metrics = scratch.read("run/metrics.jsonl");
    for flag in ["--lr 0.5", "--seed 3", "--beta 2", "--piece-tokens 7", "--eval-rows 1", "--out other"] {
        scratch.train(&format!("--resume run --steps 3 {flag}")).fails(2, &[flag.split(' ').next().unwrap()]);
    }
    let config = scratch.text("run/config.toml");
    scratch.write("run/config.toml", config.replace("batch-size = 16", "batch-size = 8"));
    scratch.train("--resume run").fails(2, &["--batch-size was 16, and 8 would"]);
    scratch.write("run/config.toml", config);
    prepare(60);
    scratch
        .train("--resume run --steps 3 --data out.parquet")
        .fails(1, &["out.parquet is not what this run trained on"]);
    let weights = scratch.read("gpt2/model.safetensors");
    scratch.write("gpt2/model.safetensors", scratch.read("run/model/model.safetensors"));
    scratch.train("--resume run --steps 3").fails(1, &["no longer has the weights"]);
    scratch.write("gpt2/model.safetensors", weights);
    assert_eq!(scratch.read("run/metrics.jsonl"), metrics);
    assert!(scratch.train("--resume run --steps 3").ok().stdout.contains("on 49 rows"));
    scratch.train("--resume gpt2").fails(1, &["not a run's folder"]);
}

#[test]
fn a_damaged_newest_checkpoint_gives_way_to_the_one_before_and_a_newer_format_is_refused() {
    let (scratch, line) = (with_held_out(), format!("{} --steps 6 --save-every 2", stateful("dpo")));
    scratch.train(&format!("{line} --out whole")).ok();
    scratch.train(&format!("{line} --out run")).ok();
    let file = |step, name| format!("run/checkpoints/step-00000{step}/{name}");
    let damage = |name: &str| {
        let mut bytes = scratch.read(name);
        let place = bytes.len() - 30;
        bytes[place] ^= 1;
        scratch.write(name, bytes);
    };
    for name in ["model.safetensors", "training.safetensors", "state.json", "tokenizer.json"] {
        damage(&file(6, name));
        let outcome = scratch.train("--resume run").fails(0, &["step-000006 is damaged", name]);
        assert!(outcome.stdout.contains("after step 4"));
        assert_same(&scratch);
    }
    scratch.edit_json(&file(6, "state.json"), |state| state["format_version"] = 2.into());
    scratch.train("--resume run").fails(1, &["newer format"]);
    [4, 6]
        .into_iter()
        .for_each(|step| std::fs::remove_file(scratch.path(&file(step, "state.json"))).unwrap());
    scratch.train("--resume run").fails(1, &["no checkpoint in run/checkpoints is whole"]);
    assert_same(&scratch);
}

#[test]
fn the_last_checkpoints_are_kept_with_the_best_which_is_a_model() {
    let scratch = with_held_out();
    // Held-out labels that are the opposite of those trained on make the first evaluation the best.
    let mut columns = rlhf_tests::expected("prm")["columns"].clone();
    for label in
        columns["labels"].as_array_mut().unwrap().iter_mut().flat_map(|row| row.as_array_mut().unwrap())
    {
        *label = label.as_i64().map(|label| if label < 0 { label } else { 1 - label }).into();
    }
    crate::write_columns(&scratch, "prm.eval.parquet", &columns);
    scratch
        .train(&format!("{} --lr 1e-2 --steps 20 --eval-every 3 --save-every 4 --out run", on("prm")))
        .ok();
    let kept = ["best", "data.eval.parquet", "data.parquet", "step-000003", "step-000016", "step-000020"];
    assert_eq!(names(&scratch, "run/checkpoints"), kept);
    let printed =
        scratch.train("eval --data prm.parquet --method prm --model run/checkpoints/best --json").ok().stdout;
    assert_eq!(
        serde_json::from_str::<Value>(&printed).unwrap()["loss"],
        figures(&scratch, "run", "eval", "loss")[1]
    );
}

#[test]
fn a_full_disk_or_an_unwritable_folder_leaves_the_last_checkpoint_whole() {
    let (scratch, line) = (with_held_out(), format!("{} --save-every 2 --eval-every 0", stateful("dpo")));
    scratch.train(&format!("{line} --steps 6 --out whole")).ok();
    scratch.train(&format!("{line} --steps 2 --out run")).ok();
    let (before, model) = (names(&scratch, "run"), scratch.read("run/model/model.safetensors"));
    // A limit on a file's size, in blocks of 512 bytes, stops a write part way as a full disk does.
    for bytes in [model.len() / 2, model.len() * 3 / 2] {
        let limited = format!("trap '' XFSZ; ulimit -f {}; exec \"$0\" --resume run --steps 6", bytes / 512);
        scratch
            .run("sh", "-c")
            .arg(limited)
            .arg(program("rlhf-train"))
            .fails(1, &["cannot write run/checkpoints/step-000004", "too large", "--resume run"]);
        assert!(names(&scratch, "run") == before && scratch.read("run/model/model.safetensors") == model);
    }
    scratch.train("--resume run").ok();
    assert_same(&scratch);
    // Permissions do not stop root, and a file in a folder's place stops anyone.
    scratch
        .train(&format!("{line} --out dpo.parquet/run"))
        .fails(1, &["cannot make the folder dpo.parquet/run"]);
}

#[test]
fn a_cut_off_download_is_never_taken_for_the_model() {
    let (scratch, hub) = (with_held_out(), MockHub::start());
    hub.add_model("a/b", fixture("models/gpt2"));
    let train = || {
        scratch
            .train("--data dpo.parquet --model a/b --steps 1 --out run")
            .hub(&hub.url())
            .env("HF_HUB_DOWNLOAD_TIMEOUT", "1")
    };
    hub.cut_off(Some(scratch.read("gpt2/model.safetensors").len() - 100));
    train().fails(1, &["model.safetensors", "cannot reach the hub"]);
    assert!(!scratch.path("run").exists());
    hub.cut_off(None);
    train().ok();
}

#[test]
fn resuming_never_replaces_a_model_with_an_earlier_one() {
    let scratch = with_held_out();
    scratch.train(&format!("{} --steps 4 --save-every 0 --out bare", stateful("dpo"))).ok();
    scratch.train("--resume bare --steps 3").fails(1, &["no checkpoint", "--model bare/model"]);
    scratch.train(&format!("{} --steps 2 --out run", stateful("dpo"))).ok();
    scratch.train("--resume run --steps 4 --save-every 0").ok();
    scratch.train("--resume run --steps 3").fails(2, &["has done 4 steps"]);
    assert!(scratch.read("run/model/model.safetensors") == scratch.read("bare/model/model.safetensors"));
}

#[test]
fn a_copied_run_goes_on_with_its_models_in_new_places_but_not_with_another_reward_model() {
    let (scratch, elsewhere) = (with_held_out(), Scratch::new());
    let line = format!("{} --eval-every 2", stateful("ppo"));
    scratch.train(&format!("{line} --steps 8 --out whole")).ok();
    scratch.train(&format!("{line} --steps 4 --out run")).ok();
    scratch.run("cp", "-rL .").arg(elsewhere.root()).ok();
    drop(scratch);
    let resume =
        |reward| elsewhere.train(&format!("--resume run --steps 8 --model gpt2 --reward-model {reward}"));
    elsewhere.run("cp", "-r distilbert other").ok();
    let mut weights = elsewhere.read("other/model.safetensors");
    let place = weights.len() - 4;
    weights[place] ^= 1;
    elsewhere.write("other/model.safetensors", weights);
    resume("other").fails(1, &["--reward-model is not the one"]);
    resume("distilbert").ok();
    assert!(elsewhere.read("run/model/model.safetensors") == elsewhere.read("whole/model/model.safetensors"));
}
