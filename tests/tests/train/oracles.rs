//! Whole runs against PyTorch. The rows have ragged lengths and hold id 0 and the end token; the oracle
//! takes them one at a time.

use std::f64::consts::LN_2;

use rlhf_tests::{assert_near, expected};
use serde_json::json;

use crate::{METHODS, figures, on, scratch, write_columns};

/// The last of the three batches is short.
#[test]
fn dpo_and_prm_match_pytorch_however_a_batch_is_cut_into_pieces() {
    let scratch = scratch();
    for (method, piece) in
        ["dpo", "prm"].into_iter().flat_map(|method| [1, 90, 9999].map(|piece| (method, piece)))
    {
        let (run, expected) = (format!("{method}-{piece}"), expected(method));
        scratch
            .train(&format!(
                "{} --no-shuffle --lr 3e-3 --warmup 0 --piece-tokens {piece} --out {run}",
                on(method)
            ))
            .ok();
        let steps = scratch.events(&run, "step");
        assert_eq!(steps.len(), 3);
        assert!((steps[0]["loss"].as_f64().unwrap() - LN_2).abs() < 1e-12, "the first loss is ln 2");
        for (index, step) in steps.iter().enumerate() {
            assert_near(&format!("{run} loss {index}"), &step["loss"], &expected["losses"][index]);
            assert_near(&format!("{run} norm {index}"), &step["grad_norm"], &expected["grad_norms"][index]);
        }
    }
}

/// The cases cover the temperature in both models, a reference that shares frozen layers, the controller's
/// per-sequence KL, top-k, each penalty, scaling and truncation rule, and a reward input that is cut.
#[test]
fn ppo_matches_pytorch_replaying_its_rollouts() {
    let scratch = scratch();
    for (index, case) in expected("ppo")["cases"].as_array().unwrap().iter().enumerate() {
        for piece in [40, 9999] {
            let (run, flags) = (format!("run-{index}-{piece}"), case["flags"].as_str().unwrap());
            scratch.train(&format!("{} {flags} --piece-tokens {piece} --out {run}", on("ppo"))).ok();
            scratch.assert_replay(&run, case);
        }
    }
}

#[test]
fn the_first_ppo_ratio_is_one_and_the_first_kl_zero_under_any_sampling() {
    let scratch = scratch();
    let samplings = [
        "",
        "--temperature 0.5",
        "--top-k 3",
        "--top-p 0.6 --ignore-eos",
        "--value-head two-layer --unfrozen-layers 2",
    ];
    for (run, sampling) in samplings.iter().enumerate() {
        // Whitened advantages sum to zero, so the loss is zero when every ratio is 1.
        let whole_round = "--batch-size 6 --steps 1 --value-weight 0 --clip 1e-4";
        scratch.train(&format!("{} {sampling} {whole_round} --out {run}", on("ppo"))).ok();
        let figure = |event, name| figures(&scratch, &run.to_string(), event, name)[0].abs();
        assert!(figure("round", "kl") < 1e-4 && figure("step", "loss") < 1e-5, "{sampling}");
        assert_eq!(figure("round", "clip_fraction"), 0.0);
    }
}

#[test]
fn a_filter_cannot_be_exploited_for_a_negative_kl() {
    let scratch = scratch();
    for filter in ["--top-k=2", "--top-p=0.2"] {
        let flags = "--rollouts 64 --batch-size 64 --rounds 12 --kl-coef 5 --lr 3e-3 --ignore-eos";
        scratch.train(&format!("{} {filter} {flags} --out run{filter}", on("ppo"))).ok();
        let kls = figures(&scratch, &format!("run{filter}"), "round", "kl");
        assert!(kls[1..].iter().sum::<f64>() > 0.0 && kls[11] > 0.0, "{kls:?}");
    }
}

#[test]
fn padding_under_an_attention_mask_changes_nothing() {
    let scratch = scratch();
    let padded = json!({
        "input_ids": [[319, 319, 5, 319, 7], [8, 9, 0, 0, 0]],
        "labels": [[-100, -100, -100, 1, 0], [-100, 1, -100, -100, -100]],
        "attention_mask": [[0, 0, 1, 1, 1], [1, 1, 0, 0, 0]],
    });
    let plain = json!({ "input_ids": [[5, 319, 7], [8, 9]], "labels": [[-100, 1, 0], [-100, 1]] });
    let [padded, plain] = [("padded", padded), ("plain", plain)].map(|(run, columns)| {
        write_columns(&scratch, "prm.parquet", &columns);
        scratch.train(&format!("{} --steps 2 --out {run}", on("prm"))).ok();
        figures(&scratch, run, "step", "grad_norm")
    });
    assert_eq!(padded, plain);
}

#[test]
fn a_seed_gives_the_same_weights_on_any_number_of_threads() {
    let scratch = scratch();
    for method in METHODS {
        let weights = |seed, threads| {
            let run = format!("{method}-{seed}-{threads}");
            scratch
                .train(&format!(
                    "{} --steps 12 --lr 1e-3 --seed {seed} --threads {threads} --out {run}",
                    on(method)
                ))
                .ok();
            scratch.read(&format!("{run}/model/model.safetensors"))
        };
        let first = weights(1, 1);
        assert!(first == weights(1, 3) && first != weights(2, 1), "{method}");
    }
}
