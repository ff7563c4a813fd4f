use rlhf_tests::{Scratch, fixture};

use crate::{METHODS, figures, on, scratch};

fn with_sql() -> Scratch {
    let scratch = scratch();
    scratch.data("prepare sql --model gpt2").flag("--input", fixture("data/sql.jsonl")).ok();
    scratch
}

#[track_caller]
fn resolves(scratch: &Scratch, flags: &str, lines: &[&str]) {
    let before = scratch.names();
    let shown = scratch.train(&format!("{flags} --dry-run")).ok().stdout;
    for line in lines {
        assert!(shown.lines().any(|shown| shown == *line), "no {line:?} in {shown}");
    }
    assert!(shown.contains("memory: about"));
    assert_eq!(scratch.names(), before);
}

#[test]
fn the_preset_then_the_config_then_the_flags_override_the_methods_defaults() {
    let scratch = with_sql();
    resolves(
        &scratch,
        "--data out.parquet --preset none",
        &["lr = 0.0000005", "epochs = 1", "optimizer = \"adamw\""],
    );
    resolves(
        &scratch,
        "--data out.parquet",
        &["method: dpo (preset sql-dpo)", "lr = 0.00001", "steps = 2000"],
    );
    scratch.write(
        "run.toml",
        "\u{feff}data = 'out.parquet'\r\nlearning_rate = 0.5\r\nbeta = 2\r\nno-shuffle = true\r\n",
    );
    scratch.write("run.json", r#"{"data": "out.parquet", "lr": 0.5, "beta": 2, "no_shuffle": true}"#);
    for config in ["run.toml", "run.json"] {
        resolves(
            &scratch,
            &format!("--config {config}"),
            &["lr = 0.5", "beta = 2.0", "no-shuffle = true", "steps = 2000"],
        );
        resolves(
            &scratch,
            &format!("--config {config} --lr 0.25 --no-shuffle=false"),
            &["lr = 0.25", "no-shuffle = false"],
        );
    }
}

#[test]
fn a_length_replaces_that_of_a_weaker_layer_and_of_two_lengths_the_shorter_holds() {
    let scratch = with_sql();
    resolves(&scratch, "--data out.parquet --epochs 3e3", &["length: 3000 steps of batch 16, on 4 rows"]);
    resolves(
        &scratch,
        "--data out.parquet --epochs 3 --steps 5",
        &["length: 3 steps of batch 16, on 4 rows"],
    );
    resolves(&scratch, &on("ppo"), &["length: 24 steps of batch 4 in 3 rounds of 6 responses, on 18 rows"]);
}

#[test]
fn trls_spellings_are_aliases() {
    let flags = "--learning-rate 0.5 --max_steps 7 --max-new-tokens 3 --num-generations 2 --output-dir x";
    resolves(
        &scratch(),
        &format!("{} {flags}", on("ppo")),
        &["lr = 0.5", "steps = 7", "new-tokens = 3", "group-size = 2"],
    );
}

#[test]
fn the_imdb_preset_supplies_a_reward_and_leaves_the_files_model() {
    let scratch = scratch();
    scratch.data("prepare imdb --sample --model gpt2").ok();
    let model = format!("model = {:?}", scratch.path("gpt2").canonicalize().unwrap());
    resolves(&scratch, "--data out.parquet --reward-model distilbert", &["reward = \"classifier\"", &model]);
    scratch.train("--data out.parquet --preset none").fails(2, &["needs a reward", "--reward"]);
}

#[test]
fn a_wrong_setting_is_a_wrong_call_that_names_the_right_one() {
    let scratch = with_sql();
    let faults = [
        ("dpo", "--kl-coef 1", "dpo does not use --kl-coef; use --beta"),
        ("dpo", "--rounds 1", "use --steps"),
        ("ppo", "--beta 1", "use --kl-coef"),
        ("prm", "--top-k 1", "it belongs to ppo"),
        ("dpo", "--preset imdb", "the preset imdb is for ppo"),
        ("dpo", "--preset fast", "imdb, sql-dpo, prm"),
        ("dpo", "--method ppo", "use --method dpo"),
        ("dpo", "--lr -1", "0 or more"),
        ("dpo", "--lr nan", "--lr"),
        ("dpo", "--batch-size 0", "--batch-size"),
        ("ppo", "--temperature 0", "above 0"),
        ("ppo", "--group-size 4", "--rollouts 6 is not a multiple"),
        ("ppo", "--ignore-eos --truncated mask", "--truncated must be keep"),
        ("ppo", "--reward-label happy", "NEGATIVE, POSITIVE"),
    ];
    for (method, flags, words) in faults {
        scratch.train(&format!("{} {flags}", on(method))).fails(2, &[words]);
    }
    for (text, words) in [
        ("betta = 1", "--beta"),
        ("lr = 'fast'", "--lr"),
        ("[run]\nlr = 1", "no sections"),
        ("lr =", "line 1"),
    ] {
        scratch.write("run.toml", text);
        scratch.train("--data out.parquet --config run.toml").fails(2, &["in run.toml", words]);
    }
    assert!(!scratch.path("runs").exists());
}

#[test]
fn a_runs_config_repeats_it() {
    let scratch = scratch();
    for method in METHODS {
        scratch
            .train(&format!(
                "{} --steps 11 --lr 1e-3 --seed 5 --schedule cosine --unfrozen-layers 2",
                on(method)
            ))
            .ok();
        scratch.train(&format!("--config runs/{method}-001/config.toml")).ok();
        for file in ["config.toml", "model/model.safetensors"] {
            assert!(
                scratch.read(&format!("runs/{method}-001/{file}"))
                    == scratch.read(&format!("runs/{method}-002/{file}"))
            );
        }
    }
}

#[test]
fn the_rate_warms_up_and_then_follows_its_schedule() {
    let scratch = scratch();
    let schedules =
        [("constant", [5.0, 5.0, 5.0]), ("linear", [5.0, 4.0, 3.0]), ("cosine", [5.0, 4.25, 2.75])];
    for (schedule, after) in schedules {
        let flags =
            format!("--steps 5 --warmup 2 --lr 5e-6 --final-lr 2e-6 --schedule {schedule} --out {schedule}");
        scratch.train(&format!("{} {flags}", on("prm"))).ok();
        let rates =
            figures(&scratch, schedule, "step", "lr").into_iter().map(|rate| (rate * 1e9).round() / 1e3);
        assert_eq!(Vec::from_iter(rates), [&[2.5, 5.0][..], &after].concat());
    }
}

#[test]
fn a_schedule_never_climbs_to_its_final_rate() {
    let scratch = scratch();
    scratch
        .train(&format!("{} --steps 3 --lr 1e-7 --final-lr 1e-6 --schedule cosine --out run", on("prm")))
        .ok();
    assert_eq!(figures(&scratch, "run", "step", "lr"), [1e-7; 3]);
}

#[test]
fn another_optimizers_flag_is_a_wrong_call() {
    let scratch = scratch();
    for (flags, words) in [
        ("--rmsprop-alpha 0.5", "--optimizer rmsprop"),
        ("--optimizer rmsprop --adam-beta2 0.5", "--adam-beta2"),
    ] {
        scratch.train(&format!("{} {flags}", on("prm"))).fails(2, &[words]);
    }
}

#[test]
fn bash_completes_the_flags_of_both_programs_and_of_their_commands() {
    let scratch = scratch();
    for (line, completed) in [
        ("rlhf-train --lora-ra", "--lora-rank"),
        ("rlhf-train generate --best", "--best-of"),
        ("rlhf-data prepare imdb --wo", "--words"),
    ] {
        let name = line.split(' ').next().unwrap();
        scratch.write("script", scratch.run(rlhf_tests::program(name), "completions bash").ok().stdout);
        let ask = format!(
            "source ./script; COMP_WORDS=({line}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1)); \
             _{} {name} \"${{COMP_WORDS[-1]}}\" \"${{COMP_WORDS[-2]}}\"; echo \"${{COMPREPLY[*]}}\"",
            name.replace('-', "__")
        );
        assert_eq!(scratch.run("bash", "-c").arg(ask).ok().stdout.trim(), completed);
    }
}
