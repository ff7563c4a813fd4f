//! A run that is going wrong says so, once.

use candle_core::{Device, Tensor, safetensors};
use rlhf_tests::{Scratch, int_lists, write_parquet};

use crate::scratch;

/// The first words of each warning. `scores` is a shell word for eight of them.
fn warnings(scratch: &Scratch, flags: &str, scores: &str) -> Vec<String> {
    let _ = std::fs::remove_dir_all(scratch.path("run"));
    let line = format!(
        "--data ppo.parquet --model gpt2 --rollouts 8 --rounds 5 --warmup 0 --reward command --out run {flags}"
    );
    let printed = scratch
        .train(&line)
        .flag("--reward-command", format!("while read -r _; do echo [{scores}]; done"))
        .ok()
        .stderr;
    let logged = Vec::from_iter(
        scratch.events("run", "warning").iter().map(|line| line["message"].as_str().unwrap().to_owned()),
    );
    assert_eq!(printed.matches("warning: ").count(), logged.len());
    logged
        .iter()
        .map(|message| message.split([':', ';', ',', '(']).next().unwrap().trim().to_owned())
        .collect()
}

#[test]
fn each_way_of_going_wrong_is_named_and_a_sound_run_gets_no_warning() {
    let (scratch, varied, sound) = (scratch(), "1,2,3,4,5,6,7,8", "--new-tokens 6 --ignore-eos");
    assert_eq!(warnings(&scratch, sound, varied), [""; 0]);
    assert_eq!(warnings(&scratch, sound, "1,1,1,1,1,1,1,1"), ["the reward never varies"]);
    assert_eq!(warnings(&scratch, "--new-tokens 3", varied), ["most responses are cut off"]);
    assert!(
        warnings(&scratch, &format!("{sound} --lr 0.1 --kl-coef 0"), varied)
            .contains(&"the KL is running away".into())
    );

    // Greedy responses to one prompt are all the same, and empty if their first token ends a text.
    let greedy = "--top-k 1 --group-size 8 --no-shuffle --lr 0 --save-rollouts";
    assert_eq!(
        warnings(&scratch, &format!("{sound} {greedy}"), varied),
        ["the responses have collapsed to one text"]
    );
    scratch.write(
        "gpt2/generation_config.json",
        serde_json::json!({ "eos_token_id": Vec::from_iter(0..320) }).to_string(),
    );
    assert_eq!(
        warnings(&scratch, &format!("--new-tokens 6 {greedy}"), varied),
        ["the responses have collapsed to nothing"]
    );
}

#[test]
fn a_step_that_is_not_finite_leaves_no_trace_in_the_weights() {
    let scratch = scratch();
    let path = scratch.path("gpt2/model.safetensors");
    let mut tensors = safetensors::load(&path, &Device::Cpu).unwrap();
    let table = tensors.iter_mut().find(|(name, _)| name.ends_with("wte.weight")).unwrap().1;
    // Only rows with the token 0 are affected.
    *table = Tensor::cat(
        &[(table.narrow(0, 0, 1).unwrap() * f64::NAN).unwrap(), table.narrow(0, 1, 319).unwrap()],
        0,
    )
    .unwrap();
    safetensors::save(&tensors, &path).unwrap();
    let train = |name: &str, tokens: &[i64]| {
        let columns = [
            ("input_ids", int_lists(tokens.iter().map(|&id| [id]))),
            ("labels", int_lists(tokens.iter().map(|_| [1]))),
        ];
        write_parquet(scratch.path("rows.parquet"), &columns);
        let flags = "--method prm --unfrozen-layers 1 --batch-size 1 --no-shuffle --warmup 0 --lr 1e-2";
        scratch.train(&format!("--data rows.parquet --model gpt2 {flags} --out {name}"))
    };
    train("clean", &[5, 6, 7]).ok();
    train("run", &[5, 0, 0, 6, 0, 7]).fails(0, &["step 2 is skipped", "step 5 is skipped"]);
    assert!(scratch.read("run/model/model.safetensors") == scratch.read("clean/model/model.safetensors"));
    train("stopped", &[5, 0, 0, 0, 6]).fails(1, &["not finite at step 4"]);
}
