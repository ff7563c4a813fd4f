//! The plan for memory, and what is really taken.

use std::sync::Arc;

use arrow::array::{ArrayRef, Int32Array, ListArray};
use arrow::buffer::OffsetBuffer;
use arrow::datatypes::{DataType, Field};
use candle_core::{Device, safetensors};
use rlhf_tests::{Scratch, int_lists, write_parquet};

use crate::{METHODS, figures, on, scratch};

#[test]
fn less_memory_splits_the_batch_then_recomputes_and_then_is_refused_with_the_figure() {
    let scratch = scratch();
    // A dry run reads no weights, so the config alone makes it a large model.
    scratch.edit_json("gpt2/config.json", |config| {
        (config["n_embd"], config["n_layer"], config["n_positions"]) = (1024.into(), 24.into(), 512.into());
    });
    write_parquet(
        scratch.path("long.parquet"),
        &[("input_ids", int_lists([[1; 500]; 8])), ("labels", int_lists([[1; 500]; 8]))],
    );
    let plan = |gigabytes: f64| {
        scratch.train(&format!(
            "--data long.parquet --model gpt2 --method prm --dry-run --memory-gb {gigabytes}"
        ))
    };
    for (gigabytes, tokens, recomputes) in [(9.0, 1280, false), (7.5, 640, false), (6.3, 1280, true)] {
        let printed = plan(gigabytes).ok().stdout;
        assert!(
            printed.contains(&format!("piece-tokens = {tokens}\nrecompute = {recomputes}\n")),
            "{printed}"
        );
    }
    plan(4.0).fails(1, &["needs about 5.", "4.00 GB is free", "--unfrozen-layers"]);
}

#[test]
fn recomputing_gives_the_same_gradient() {
    let scratch = scratch().with_model("t5").with_model("bart").with_model("qwen3");
    let ids = |rows: [&[i64]; 2]| int_lists(rows);
    let columns = [
        ("prompt_ids", ids([&[5, 6, 7], &[8]])),
        ("chosen_ids", ids([&[9, 1], &[4, 4, 1]])),
        ("rejected_ids", ids([&[1], &[7, 1]])),
    ];
    write_parquet(scratch.path("pairs.parquet"), &columns);
    let cases = METHODS.map(on).into_iter().chain(
        ["t5", "bart", "qwen3", "gpt2 --unfrozen-layers 1"]
            .map(|model| format!("--data pairs.parquet --model {model}")),
    );
    for (number, line) in cases.enumerate() {
        let [kept, again] = [false, true].map(|recomputes| {
            let run = format!("{number}-{recomputes}");
            scratch.train(&format!("{line} --steps 3 --lr 1e-3 --recompute={recomputes} --out {run}")).ok();
            ["grad_norm", "flops"].map(|name| figures(&scratch, &run, "step", name))
        });
        assert!(
            kept[0].iter().zip(&again[0]).all(|(a, b)| (a - b).abs() <= 1e-5 * a),
            "{line}: {kept:?} {again:?}"
        );
        assert!(again[1][2] > kept[1][2], "{line}");
    }
}

#[test]
fn full_vocabulary_logits_are_never_held_for_a_whole_batch() {
    const VOCABULARY: usize = 320 * 640;
    let scratch = scratch();
    let path = scratch.path("gpt2/model.safetensors");
    let mut tensors = safetensors::load(&path, &Device::Cpu).unwrap();
    let table = tensors.iter_mut().find(|(name, _)| name.ends_with("wte.weight")).unwrap().1;
    *table = table.repeat((VOCABULARY / 320, 1)).unwrap();
    safetensors::save(&tensors, &path).unwrap();
    scratch.edit_json("gpt2/config.json", |config| config["vocab_size"] = VOCABULARY.into());
    let columns = [
        ("prompt_ids", int_lists([[1]; 12])),
        ("chosen_ids", int_lists([[2; 50]; 12])),
        ("rejected_ids", int_lists([[3; 50]; 12])),
    ];
    write_parquet(scratch.path("long.parquet"), &columns);
    let peak = scratch.train("--data long.parquet --model gpt2 --steps 1 --save-every 0").peak_bytes();
    assert!(peak < (12 * 100 * VOCABULARY * size_of::<f32>()) as f64 * 0.7, "{peak}");
}

/// Rows of two tokens, the first half labelled wrong and the second right.
fn write_sorted(scratch: &Scratch, name: &str, rows: usize) {
    let lists = |row: &dyn Fn(usize) -> [i32; 2]| {
        let (item, values) = (
            Field::new_list_field(DataType::Int32, true),
            Int32Array::from_iter_values((0..rows).flat_map(row)),
        );
        Arc::new(ListArray::new(
            item.into(),
            OffsetBuffer::from_repeated_length(2, rows),
            Arc::new(values),
            None,
        )) as ArrayRef
    };
    write_parquet(
        scratch.path(name),
        &[("input_ids", lists(&|_| [1, 2])), ("labels", lists(&|row| [-100, (2 * row / rows) as i32]))],
    );
}

#[test]
fn memory_grows_neither_with_the_rows_nor_with_the_steps_and_a_sorted_file_is_mixed() {
    let scratch = scratch();
    write_sorted(&scratch, "small.parquet", 50_000);
    write_sorted(&scratch, "large.parquet", 10_000_000);
    let peak = |file: &str, steps: usize| {
        scratch.train(&format!("--data {file}.parquet --model gpt2 --method prm --lr 1e-2 --threads 1 --steps {steps} --out {file}-{steps}")).peak_bytes()
    };
    let (small, large, long) = (peak("small", 100), peak("large", 100), peak("small", 1000));
    assert!(large < small + 16e6 && long < small + 16e6, "{small} {large} {long}");
    // All rows look alike, so only batches with both labels keep the loss near ln 2.
    assert!(
        figures(&scratch, "large-100", "step", "loss")[50..].iter().all(|loss| (0.55..0.9).contains(loss))
    );
}
