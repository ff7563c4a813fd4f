//! Adapters: what is saved, and what can be done with it.

use candle_core::{DType, Device, safetensors};
use rlhf_tests::assert_near;
use serde_json::{Value, json};

use crate::{METHODS, figures, on, scratch, with_held_out, write_columns};

#[test]
fn every_methods_adapter_merged_model_and_checkpoint_give_the_runs_last_figures() {
    let scratch = with_held_out();
    for method in METHODS {
        scratch.train(&format!("{} --lora-rank 4 --lr 1e-2 --steps 4 --out {method}", on(method))).ok();
        let [first, last] = <[_; 2]>::try_from(scratch.events(method, "eval")).unwrap();
        let name = if first["reward"].is_null() { "loss" } else { "reward" };
        assert_ne!(first[name], last[name], "{method}");
        for saved in ["model", "adapter", "checkpoints/step-000004"] {
            let line = format!("eval --config {method}/config.toml --model {method}/{saved} --json");
            let ours: Value = serde_json::from_str(&scratch.train(&line).ok().stdout).unwrap();
            assert_near(&line, &ours[name], &last[name]);
        }
        assert!(!scratch.path(&format!("{method}/checkpoints/step-000004/model.safetensors")).exists());
    }
    assert!((figures(&scratch, "dpo", "step", "loss")[0] - std::f64::consts::LN_2).abs() < 1e-12);
}

#[test]
fn only_the_targets_change() {
    let scratch = scratch().with_model("llama");
    let line = format!("{} --model llama --lr 1e-2 --lora-rank 2", on("dpo"));
    scratch.write("run.toml", "lora_target_modules = ['k_proj', 'mlp.down_proj']");
    scratch.train(&format!("{line} --config run.toml --unfrozen-layers 1 --out run")).ok();
    let [before, after] = ["llama", "run/model"]
        .map(|model| safetensors::load(scratch.path(model).join("model.safetensors"), &Device::Cpu).unwrap());
    let floats = |tensor: &candle_core::Tensor| {
        tensor.flatten_all().unwrap().to_dtype(DType::F32).unwrap().to_vec1::<f32>().unwrap()
    };
    let mut changed =
        Vec::from_iter(after.keys().filter(|&name| floats(&before[name]) != floats(&after[name])));
    changed.sort();
    assert_eq!(changed, ["model.layers.1.mlp.down_proj.weight", "model.layers.1.self_attn.k_proj.weight"]);
    scratch
        .train(&format!("{line} --lora-targets proj"))
        .fails(2, &["names proj", "down_proj, gate_proj, k_proj"]);
}

#[test]
fn an_adapter_that_would_give_another_model_is_refused() {
    let scratch = with_held_out();
    let line = format!("{} --lr 1e-2", on("sft"));
    scratch.train(&format!("{line} --steps 1 --warmup 0 --out base")).ok();
    scratch.train(&format!("{line} --model base/model --lora-rank 2 --out run")).ok();
    let further = |flags| scratch.train(&format!("{line} --model run/adapter {flags}"));
    further("--out whole").ok();
    assert_near(
        "its start",
        &scratch.events("whole", "eval")[0]["loss"],
        &scratch.events("run", "eval")[1]["loss"],
    );
    further("--lora-rank 2").fails(2, &["is an adapter", "RUN/model"]);
    scratch.train("--resume base --steps 2").ok();
    further("").fails(1, &["has changed since"]);
    for (key, value, words) in [
        ("r", json!(3), "does not fit"),
        ("base_model_name_or_path", json!("./gone"), "needs the model that it was trained on"),
    ] {
        scratch.edit_json("run/adapter/adapter_config.json", |config| config[key] = value);
        further("").fails(1, &[words]);
    }
    std::fs::remove_file(scratch.path("run/adapter/merged_config.json")).unwrap();
    further("").fails(1, &["another program", "merge_and_unload"]);
}

#[test]
fn the_default_rate_is_ten_times_higher() {
    let scratch = scratch();
    for (method, rate) in [("dpo", 5e-6), ("grpo", 1e-5), ("sft", 1e-4)] {
        scratch.train(&format!("{} --lora-rank 2 --steps 1 --out {method}", on(method))).ok();
        assert_eq!(figures(&scratch, method, "step", "lr"), [rate]);
    }
    scratch.data("stepwise --sample --model gpt2 --limit 9").ok();
    assert!(
        scratch.train("--data out.parquet --lora-rank 2 --dry-run").ok().stdout.contains("\nlr = 0.0001\n")
    );
}

#[test]
fn a_dry_run_plans_lora_dpo_of_an_8b_llama_at_2048_tokens_within_40_gb_and_no_full_training() {
    let scratch = scratch().with_model("llama");
    let sizes = json!({
        "vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "head_dim": 128,
        "num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192, "tie_word_embeddings": false,
    });
    scratch.edit_json("llama/config.json", |config| {
        config.as_object_mut().unwrap().extend(sizes.as_object().unwrap().clone())
    });
    let rows = |tokens| vec![vec![5; tokens]; 16];
    write_columns(
        &scratch,
        "long.parquet",
        &json!({ "prompt_ids": rows(48), "chosen_ids": rows(2000), "rejected_ids": rows(2000) }),
    );
    let line = "--data long.parquet --model llama --device cuda --dry-run";
    let printed = scratch.train(&format!("{line} --lora-rank 16")).ok().stdout;
    println!("{printed}");
    assert!(printed.contains("training 41,943,040 of 8,072,204,288 weights"), "{printed}");
    let gigabytes: f64 =
        printed.split_once("memory: about ").unwrap().1.split(' ').next().unwrap().parse().unwrap();
    assert!((16.0..40.0).contains(&gigabytes), "{printed}");
    scratch.train(line).fails(1, &["40.00 GB is free", "--lora-rank"]);
}
