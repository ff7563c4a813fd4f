//! The published presets, and the settings that exist for them.

use rlhf_tests::{Scratch, fixture};

use crate::{figures, on, scratch};

/// Each preset's recipe, the flags that stand in for its hub models, and lines of its resolved settings.
#[test]
fn each_preset_resolves_to_its_published_settings() {
    const ALL: &str = "ppo-epochs = 4; lambda = 0.95; clip = 0.2; value-clip = 0.2; score-clip = 10.0; \
        kl-horizon = 10000; adam-beta1 = 0.9; adam-epsilon = 0.00000001; warmup = 0";
    const TRLX: &str = r#"optimizer = "adamw"; weight-decay = 0.000001; kl-target = 6.0; value-weight = 1.0;
        value-head = "two-layer""#;
    const BBH: &str = r#"unfrozen-layers = 2; lr = 0.0001; schedule = "cosine"; final-lr = 0.000001;
        schedule-steps = 10000; rollouts = 512; batch-size = 12; new-tokens = 100; temperature = 1.0; top-k = 50;
        top-p = 0.95; eval-temperature = 0.0; kl-coef = 0.1; gamma = 0.99; steps = 8000; seed = 1000; eval-every = 50"#;
    let t5 = r#"unfrozen-layers = "all"; lr = 0.00005; rollouts = 128; batch-size = 12; new-tokens = 50;
        ignore-eos = true; kl-coef = 0.05; gamma = 0.99; steps = 4400; eval-every = 100; reward-label = "POSITIVE""#;
    let zero_shot = r#"unfrozen-layers = 2; lr = 0.0001; adam-beta2 = 0.95; rollouts = 128; batch-size = 64;
        new-tokens = 40; kl-coef = 0.05; gamma = 1.0; steps = 800; eval-every = 50; reward-offset = -0.5;
        reward-weight = 10.0; reward-name = "prob_positive""#;
    let control = r#"optimizer = "adam"; lr = 0.00001; max-grad-norm = 0.0; rollouts = 128; batch-size = 1;
        new-tokens = 32; kl-coef = 0.2; kl-target = 0.0; gamma = 1.0; value-weight = 0.1; value-head = "linear";
        rounds = 200; eval-every = 5120; max-ratio = 10.0; reward-label = "{target}"; reward-output = "logit""#;
    let cases: [(_, _, &[&str]); 5] = [
        ("imdb --model t5", "--preset imdb-t5 --reward-model distilbert", &[TRLX, t5]),
        ("imdb --model gpt2 --words 4", "--preset imdb-zero-shot --reward-model t5", &[TRLX, zero_shot]),
        (
            "imdb --model gpt2 --tokens 5 --control",
            "--preset imdb-control --reward-model distilbert",
            &[control],
        ),
        ("bbh --model t5", "", &[TRLX, BBH, r#"preset = "bbh-answer"; reward = "match""#]),
        (
            "bbh --model t5",
            "--preset bbh-self-judge",
            &[TRLX, BBH, "reward: a verdict by the starting model"],
        ),
    ];
    let scratch = scratch().with_model("t5");
    for (recipe, flags, lines) in cases {
        scratch.data(&format!("prepare {recipe} --sample")).ok();
        let shown = scratch.train(&format!("--data out.parquet {flags} --dry-run")).ok().stdout;
        for line in lines.iter().chain([&ALL]).flat_map(|lines| lines.split(';')).map(str::trim) {
            assert!(shown.lines().any(|shown| shown == line), "no {line:?} in {shown}");
        }
    }
}

#[test]
fn a_preset_names_its_published_reward_model_until_another_reward_replaces_it() {
    let scratch = Scratch::new().with_model("gpt2");
    scratch.data("prepare imdb --model gpt2").flag("--input", fixture("data/imdb.jsonl")).ok();
    for (preset, model) in
        [("imdb-t5", "lvwerra/distilbert-imdb"), ("imdb-zero-shot", "google/flan-t5-large")]
    {
        let flags = format!("--data out.parquet --preset {preset} --dry-run");
        scratch.train(&flags).fails(1, &[model]);
        let shown = scratch.train(&format!("{flags} --reward command --reward-command cat")).ok().stdout;
        assert!(shown.contains("reward: the command `cat`\n") && !shown.contains("reward-name"), "{shown}");
    }
}

#[test]
fn evaluation_samples_by_its_own_settings_and_rollouts_by_theirs() {
    let scratch = scratch();
    scratch.write("ppo.eval.parquet", scratch.read("ppo.parquet"));
    let run = |flags: &str| {
        let run = format!("run{}", flags.replace(' ', ""));
        scratch.train(&format!("{} --steps 1 --lr 0 --save-rollouts {flags} --out {run}", on("ppo"))).ok();
        ["samples", "rollouts"].map(|name| scratch.text(&format!("{run}/{name}.jsonl")))
    };
    let ([sampled, sampled_rollouts], [greedy, greedy_rollouts]) = (run(""), run("--top-k 1"));
    assert!(sampled != greedy && sampled_rollouts != greedy_rollouts);
    for flags in ["--eval-temperature 0", "--eval-top-k 1", "--eval-top-p 1e-6"] {
        assert_eq!(run(flags), [greedy.clone(), sampled_rollouts.clone()], "{flags}");
    }
    assert_eq!(run("--top-k 1 --eval-top-k 0"), [sampled, greedy_rollouts]);
}

#[test]
fn evaluation_can_come_every_so_many_rounds_and_either_interval_replaces_the_other() {
    let scratch = scratch();
    scratch.write("ppo.eval.parquet", scratch.read("ppo.parquet"));
    scratch.write("rounds.toml", "eval-every-rounds = 2");
    for (run, flags, steps) in
        [("a", "", &[0.0, 16.0, 32.0, 40.0][..]), ("b", "--eval-every 30", &[0.0, 30.0, 40.0])]
    {
        scratch.train(&format!("{} --config rounds.toml --rounds 5 {flags} --out {run}", on("ppo"))).ok();
        assert_eq!(figures(&scratch, run, "eval", "step"), steps);
    }
}

#[test]
fn a_schedule_can_be_longer_or_shorter_than_the_run() {
    let scratch = scratch();
    for (steps, rates) in [(8, [8.0, 7.0, 6.0, 5.0]), (2, [8.0, 4.0, 0.0, 0.0])] {
        let flags = format!(
            "--steps 4 --warmup 0 --lr 8e-6 --schedule linear --schedule-steps {steps} --out {steps}"
        );
        scratch.train(&format!("{} {flags}", on("prm"))).ok();
        let logged = figures(&scratch, &steps.to_string(), "step", "lr");
        assert_eq!(Vec::from_iter(logged.iter().map(|rate| (rate * 1e9).round() / 1e3)), rates);
    }
}
