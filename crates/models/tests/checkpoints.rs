//! Every form of checkpoint gives the weights that plain safetensors gives, or says what is wrong with it.

use std::fs;

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use rlhf_hub::Repo;
use rlhf_models::{Model, Task, Trained, Unwritten, write_tensors};
use rlhf_ops::{Param, Weights};
use rlhf_tests::{Scratch, fixture};
use safetensors::tensor::TensorView;

const SAFETENSORS: &str = "model.safetensors";
const BIN: &str = "pytorch_model.bin";
const INDEX: &str = "model.safetensors.index.json";
const SHARD: &str = "model-00001-of-00003.safetensors";
const EMBEDDINGS: &str = "distilbert.embeddings.word_embeddings.weight";

fn numbers(weights: &Weights, param: Param) -> Vec<f32> {
    weights.read(param).unwrap().to_vec()
}

/// Every weight of the model in `scratch`, with its name.
fn load(scratch: &Scratch) -> Result<Vec<(String, Vec<f32>)>> {
    let repo = Repo::model(scratch.root().to_str().unwrap())?;
    let model = Model::describe(&repo, Task::Classify, Trained::All)?;
    let weights = model.load(&repo, rlhf_ops::Device::Cpu, 0)?;
    Ok(model
        .layout()
        .entries()
        .iter()
        .map(|entry| (entry.name.clone(), numbers(&weights, entry.param)))
        .collect())
}

/// A model with the files of these folders of `fixtures/checkpoints`.
fn model(cases: &[&str]) -> Scratch {
    let scratch = Scratch::new();
    scratch.write("config.json", fs::read(fixture("checkpoints/config.json")).unwrap());
    for file in cases.iter().flat_map(|case| fs::read_dir(fixture(&format!("checkpoints/{case}"))).unwrap()) {
        let file = file.unwrap();
        scratch.write(file.file_name().to_str().unwrap(), fs::read(file.path()).unwrap());
    }
    scratch
}

#[track_caller]
fn assert_plain(cases: &[&str]) {
    let plain = load(&model(&["plain"])).unwrap();
    for case in cases {
        assert_eq!(load(&model(&[case])).unwrap(), plain, "{case}");
    }
}

#[track_caller]
fn refuses(scratch: &Scratch, words: &[&str]) {
    let message = format!("{:#}", load(scratch).map(drop).unwrap_err());
    for word in words {
        assert!(message.contains(word), "no {word:?} in: {message}");
    }
}

#[test]
fn both_formats_of_pytorch_are_read() {
    assert_plain(&["zip", "zip-protocol-5", "zip-no-checksums", "old", "old-python-2"]);
}

#[test]
fn shards_are_read() {
    assert_plain(&["shards", "bin-shards"]);
}

#[test]
fn views_of_a_shared_storage_are_read_beside_entries_that_are_not_weights() {
    assert_plain(&["zip-views", "old-f16-views"]);
}

#[test]
fn gamma_and_beta_are_a_norms_weight_and_bias() {
    assert_plain(&["old-names"]);
}

#[test]
fn half_precision_is_widened_exactly_at_any_size() {
    assert_plain(&["f16", "zip-bf16"]);
    const ROWS: usize = 40_000;
    let expected: Vec<f32> = (0..ROWS * 4).map(|index| (index % 251) as f32).collect();
    let embeddings = Tensor::from_slice(&expected, (ROWS, 4), &Device::Cpu).unwrap();
    let scratch = model(&["plain"]);
    scratch.edit_json("config.json", |config| config["vocab_size"] = ROWS.into());
    let mut tensors = candle_core::safetensors::load(scratch.path(SAFETENSORS), &Device::Cpu).unwrap();
    for dtype in [DType::F16, DType::BF16] {
        tensors.insert(EMBEDDINGS.into(), embeddings.to_dtype(dtype).unwrap());
        candle_core::safetensors::save(&tensors, scratch.path(SAFETENSORS)).unwrap();
        assert!(load(&scratch).unwrap().contains(&(EMBEDDINGS.into(), expected.clone())));
    }
}

#[test]
fn safetensors_is_preferred() {
    for case in ["plain", "shards"] {
        load(&model(&[case, "integers"])).unwrap();
    }
}

#[test]
fn what_is_no_set_of_weights_is_named() {
    refuses(&model(&[]), &["found no weights", SAFETENSORS, BIN]);
    refuses(&model(&["integers"]), &[BIN, EMBEDDINGS, "LongStorage", "F32, F16 or BF16"]);
    refuses(&model(&["wrapped"]), &[BIN, "no tensors by name", "state_dict()"]);
    for (name, cause) in
        [(SAFETENSORS, "not a safetensors file"), (BIN, "not a PyTorch"), (INDEX, "not a whole index")]
    {
        let scratch = model(&[]);
        let pointer = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n";
        for (content, cause) in [(pointer, "git lfs pull"), ("", "empty"), ("<html>Not found</html>", cause)]
        {
            scratch.write(name, content);
            refuses(&scratch, &[name, cause]);
        }
    }
}

#[test]
fn a_shard_must_be_beside_its_index_and_hold_what_that_says() {
    let (scratch, elsewhere) = (model(&["shards"]), model(&["plain"]));
    let absolute = elsewhere.path(SAFETENSORS).display().to_string();
    let relative = format!("../{}/{SAFETENSORS}", elsewhere.root().file_name().unwrap().display());
    let point =
        |name: &str, shard: &str| scratch.edit_json(INDEX, |index| index["weight_map"][name] = shard.into());
    for shard in [&absolute, &relative, r"..\other", "%2e%2e", ".."] {
        point(EMBEDDINGS, shard);
        refuses(&scratch, &[INDEX, "must be a file beside it"]);
    }
    point(EMBEDDINGS, "absent.safetensors");
    refuses(&scratch, &[INDEX, "has no absent.safetensors"]);
    point(EMBEDDINGS, SHARD);
    point("pooler.weight", SHARD);
    refuses(&scratch, &[SHARD, "has no pooler.weight"]);
}

#[test]
fn a_file_that_is_cut_off_anywhere_says_so() {
    for (case, name) in [("plain", SAFETENSORS), ("shards", SHARD), ("zip", BIN), ("old", BIN)] {
        let scratch = model(&[case]);
        let whole = scratch.read(name);
        for length in (32..whole.len()).rev().step_by(13) {
            scratch.write(name, &whole[..length]);
            refuses(&scratch, &[name, "cut off"]);
        }
    }
}

#[test]
fn a_damaged_byte_anywhere_is_named_or_only_changes_numbers() {
    for (case, name) in [("plain", SAFETENSORS), ("zip-views", BIN), ("old-f16-views", BIN)] {
        let scratch = model(&[case]);
        let whole = scratch.read(name);
        for position in 0..whole.len() {
            let mut damaged = whole.clone();
            damaged[position] ^= [0x01, 0x7f, 0xff][position % 3];
            scratch.write(name, damaged);
            // A damaged name or shape is noticed only by the model.
            if let Err(error) = load(&scratch) {
                let message = format!("{error:#}");
                assert!(
                    [name, "no weight named", "has the shape"].iter().any(|word| message.contains(word)),
                    "{message}"
                );
            }
        }
    }
}

#[test]
fn a_pickle_cannot_exhaust_the_memory_or_the_stack() {
    let scratch = model(&["old"]);
    let whole = scratch.read(BIN);
    // The magic number's pickle and the version's.
    let start = &whole[..21];
    let huge_text = b"\x8d\xff\xff\xff\xff\xff\xff\xff\x7f".to_vec();
    let doubling = [&b"N"[..], &b"q\x00h\x00\x86".repeat(200)].concat();
    let deep = [&b"N"[..], &b"\x85".repeat(1 << 20)].concat();
    for (pickle, cause) in
        [(huge_text, "no end"), (doubling, "no end"), (deep, "no end"), (b"N".repeat(5 << 20), "too many")]
    {
        scratch.write(BIN, [start, &pickle].concat());
        refuses(&scratch, &[BIN, cause]);
    }
}

#[test]
fn a_file_that_is_synced_as_it_grows_has_the_library_s_bytes() {
    let (scratch, floats) = (Scratch::new(), Vec::from_iter((0..15_000_000).map(|index| index as f32)));
    let path = scratch.root().join(SAFETENSORS);
    let parts = [
        ("wide", vec![3000, 5000], &floats[..]),
        ("empty", vec![0, 4], &[]),
        ("odd", vec![3], &floats[7..10]),
    ];
    let unwritten =
        parts.iter().map(|&(name, ref shape, floats)| Unwritten::new(name, shape, move || Ok(floats.into())));
    let hash = write_tensors(&path, unwritten.collect()).unwrap().hash;

    let views = parts.map(|(name, shape, floats)| {
        (name, TensorView::new(safetensors::Dtype::F32, shape, bytemuck::cast_slice(floats)).unwrap())
    });
    let expected = safetensors::serialize(views, Some([("format".into(), "pt".into())].into())).unwrap();
    assert!(fs::read(&path).unwrap() == expected);
    assert_eq!(hash, xxhash_rust::xxh3::xxh3_128(&expected));

    let lost = Unwritten::new("zero", &[1], || anyhow::bail!("the device is gone"));
    let tensors = vec![Unwritten::new("wide", &[floats.len()], || Ok((&floats).into())), lost];
    assert_eq!(write_tensors(&path, tensors).unwrap_err().to_string(), "the device is gone");
}
