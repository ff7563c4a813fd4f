//! A config or a checkpoint in another spelling gives the same model, or an error that names the cause.

use std::collections::HashMap;

use candle_core::Tensor;
use rlhf_hub::Repo;
use rlhf_models::{Model, Task, Trained};
use rlhf_ops::Device;
use rlhf_tests::Scratch;
use serde_json::{Map, Value, json};

use crate::case::{Case, LANGUAGE};
use crate::{CLASSIFIERS, LANGUAGE_MODELS, open};

type Tensors = HashMap<String, Tensor>;

/// A copy of a tiny model.
struct Edited {
    name: &'static str,
    scratch: Scratch,
}

impl Edited {
    /// With these settings over its own.
    fn new(name: &'static str, settings: Value) -> Self {
        let scratch = Scratch::new().with_model(name);
        scratch.edit_json(&format!("{name}/config.json"), |config| {
            config.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone())
        });
        Self { name, scratch }
    }

    fn tensors(name: &'static str, edit: impl FnOnce(&mut Tensors)) -> Self {
        let copy = Self::new(name, json!({}));
        let path = copy.scratch.path(&format!("{name}/model.safetensors"));
        let mut tensors = candle_core::safetensors::load(&path, &candle_core::Device::Cpu).unwrap();
        edit(&mut tensors);
        candle_core::safetensors::save(&tensors, path).unwrap();
        copy
    }

    fn folder(&self) -> String {
        self.scratch.path(self.name).display().to_string()
    }

    fn repo(&self) -> Repo {
        Repo::model(&self.folder()).unwrap()
    }

    fn task(&self) -> Task {
        if CLASSIFIERS.contains(&self.name) { Task::Classify } else { LANGUAGE }
    }

    fn model(&self) -> Model {
        Model::describe(&self.repo(), self.task(), Trained::All).unwrap()
    }

    fn assert_unchanged(&self) -> Case {
        let case = open(&self.folder(), self.name, self.task(), Trained::All, Device::Cpu);
        case.check_everything();
        case
    }

    #[track_caller]
    fn refuses_as(&self, task: Task, words: &[&str]) {
        let model = Model::describe(&self.repo(), task, Trained::All);
        let loaded = model.and_then(|model| model.load(&self.repo(), Device::Cpu, 0));
        let message =
            format!("{:#}", loaded.err().unwrap_or_else(|| panic!("{} loads: {words:?}", self.name)));
        for word in words {
            assert!(message.contains(word), "no {word:?} in: {message}");
        }
    }

    #[track_caller]
    fn refuses(&self, words: &[&str]) {
        self.refuses_as(self.task(), words);
    }
}

fn copy(tensors: &mut Tensors, from: &str, to: &str, offset: f64) {
    tensors.insert(to.into(), (&tensors[from] + offset).unwrap());
}

#[test]
fn an_option_that_is_not_implemented_is_named() {
    let nested = json!({ "full_attention": { "rope_type": "default", "rope_theta": 5.0 } });
    for (name, settings, named) in [
        ("gpt2", json!({ "add_cross_attention": true }), "add_cross_attention"),
        ("gpt2", json!({ "activation_function": "mish" }), "mish"),
        ("gpt2", json!({ "quantization_config": { "bits": 4 } }), "quantization_config"),
        ("t5", json!({ "dense_act_fn": "relu2" }), "relu2"),
        ("t5", json!({ "relative_attention_max_distance": 5000 }), "relative_attention_max_distance"),
        ("t5", json!({ "is_causal": true }), "is_causal"),
        ("flan-t5", json!({ "feed_forward_proj": "gated-mish" }), "mish"),
        ("bart", json!({ "scale_embedding": true }), "scale_embedding"),
        ("bart", json!({ "tie_word_embeddings": false }), "tie_word_embeddings"),
        ("llama", json!({ "rope_scaling": { "type": "dynamic", "factor": 2.0 } }), "dynamic"),
        ("llama", json!({ "partial_rotary_factor": 0.5 }), "partial_rotary_factor"),
        ("llama", json!({ "rope_interleaved": true }), "rope_interleaved"),
        ("llama", json!({ "is_causal": false }), "is_causal"),
        ("mistral", json!({ "per_layer_config": { "0": { "sliding_window": 4 } } }), "per_layer_config"),
        ("qwen2", json!({ "rope_parameters": nested }), "rope_parameters"),
        ("qwen3", json!({ "rope_parameters": { "rope_type": "yarn", "factor": 4.0 } }), "yarn"),
        ("bert", json!({ "position_embedding_type": "relative_key" }), "position_embedding_type"),
        ("bert", json!({ "pruned_heads": { "0": [1] } }), "pruned_heads"),
        ("roberta", json!({ "is_decoder": true }), "is_decoder"),
    ] {
        Edited::new(name, settings).refuses(&[named, "not implemented"]);
    }
    Edited::new("qwen2", json!({ "token_classification_bias": false }))
        .refuses_as(Task::Steps, &["token_classification_bias"]);
    Edited::new("llama", json!({ "model_type": "gemma" })).refuses(&["gemma", "qwen3"]);
    Edited::new("bert", json!({})).refuses_as(LANGUAGE, &["only be a reward classifier"]);
    Edited::new("t5", json!({})).refuses_as(Task::Classify, &["cannot be a text classifier"]);
}

#[test]
fn settings_count_under_the_names_and_in_the_order_that_transformers_gives_them() {
    let stretch = json!({ "type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4 });
    for (name, settings) in [
        ("gpt2", json!({ "n_head": 4, "num_attention_heads": 2, "pruned_heads": {}, "is_causal": true })),
        ("t5", json!({ "feed_forward_proj": "gated-silu", "is_gated_act": false, "dense_act_fn": "relu" })),
        ("t5", json!({ "num_layers": 1, "num_hidden_layers": 2 })),
        ("bart", json!({ "encoder_attention_heads": 4, "num_attention_heads": 2 })),
        ("llama", json!({ "rope_scaling": stretch, "original_max_position_embeddings": 32 })),
        ("qwen3", json!({ "rope_scaling": {}, "rope_theta": 7.0 })),
        (
            "distilbert",
            json!({ "hidden_act": "relu", "layer_norm_eps": 0.1, "n_heads": 4, "num_attention_heads": 2 }),
        ),
        ("roberta", json!({ "id2label": null, "num_labels": 3, "n_heads": 4 })),
    ] {
        Edited::new(name, settings).assert_unchanged();
    }
}

#[test]
fn a_sliding_window_that_is_in_use_ends_the_context() {
    for (name, settings, context) in [
        ("mistral", json!({}), 128),
        ("mistral", json!({ "sliding_window": null }), 256),
        ("qwen2", json!({ "sliding_window": 60 }), 128),
        ("qwen2", json!({ "sliding_window": 60, "use_sliding_window": true }), 60),
    ] {
        assert_eq!(Edited::new(name, settings).assert_unchanged().model.shape().context, context);
    }
}

#[test]
fn any_missing_weight_is_named() {
    for name in LANGUAGE_MODELS.into_iter().chain(CLASSIFIERS) {
        for entry in Edited::new(name, json!({})).model().layout().entries() {
            Edited::tensors(name, |tensors| drop(tensors.remove(&entry.name).unwrap()))
                .refuses(&[&format!("no weight named {}", entry.name)]);
        }
    }
}

#[test]
fn a_shared_table_may_be_stored_under_any_of_its_names_but_must_be_one_table() {
    let t5 = ["encoder.embed_tokens", "decoder.embed_tokens", "lm_head"];
    let bart = ["model.encoder.embed_tokens", "model.decoder.embed_tokens", "lm_head"];
    for (name, own, twins) in [
        ("gpt2", "transformer.wte", &["lm_head"][..]),
        ("llama", "model.embed_tokens", &["lm_head"]),
        ("t5", "shared", &t5),
        ("flan-t5", "shared", &t5[..2]),
        ("bart", "model.shared", &bart),
    ] {
        let own = &format!("{own}.weight");
        for twin in twins.iter().map(|twin| format!("{twin}.weight")) {
            let rename = |tensors: &mut Tensors| {
                copy(tensors, own, &twin, 0.0);
                tensors.remove(own);
            };
            Edited::tensors(name, rename).assert_unchanged();
            Edited::tensors(name, |tensors| copy(tensors, own, &twin, 0.0)).assert_unchanged();
            Edited::tensors(name, |tensors| copy(tensors, own, &twin, 0.5)).refuses(&[own, &twin, "differ"]);
        }
    }
    Edited::new("qwen2", json!({ "tie_word_embeddings": true }))
        .refuses(&["set tie_word_embeddings to false"]);
}

#[test]
fn a_body_that_was_saved_without_its_head_lacks_a_prefix() {
    for (name, prefix) in [("gpt2", "transformer."), ("bart", "model."), ("qwen3", "model.")] {
        let strip = |(name, tensor): (String, Tensor)| Some((name.strip_prefix(prefix)?.to_owned(), tensor));
        Edited::tensors(name, |tensors| *tensors = tensors.drain().filter_map(strip).collect())
            .assert_unchanged();
    }
}

#[test]
fn barts_bias_for_logits_must_be_zero() {
    const BIAS: &str = "final_logits_bias";
    Edited::tensors("bart", |tensors| copy(tensors, BIAS, BIAS, 0.5)).refuses(&[BIAS, "not zero"]);
}

#[test]
fn buffers_and_other_heads_are_skipped() {
    let extras = ["transformer.h.0.attn.bias", "transformer.h.0.attn.masked_bias", "v_head.summary.weight"];
    Edited::tensors("gpt2", |tensors| {
        let mask = Tensor::tril2(8, candle_core::DType::U8, &candle_core::Device::Cpu).unwrap();
        tensors.extend(extras.map(|name| (name.into(), mask.clone())));
    })
    .assert_unchanged();
}

#[test]
fn a_layer_or_a_bias_that_the_config_leaves_out_is_named() {
    for (name, settings, named) in [
        ("gpt2", json!({ "n_layer": 1 }), "transformer.h.1."),
        ("t5", json!({ "num_decoder_layers": 1 }), "decoder.block.1."),
        ("llama-biased", json!({ "attention_bias": false }), "layers.0.self_attn.k_proj.bias"),
    ] {
        Edited::new(name, settings).refuses(&[named, "no place"]);
    }
}

#[test]
fn an_untied_t5_that_transformers_5_calls_tied_keeps_its_head_and_is_saved_as_untied() {
    let copy = Edited::new("flan-t5", json!({ "tie_word_embeddings": true, "scale_decoder_outputs": false }));
    let case = copy.assert_unchanged();
    case.model.save(&case.weights, &Map::new(), &copy.scratch.path("flan-t5")).unwrap();
    assert!(copy.scratch.text("flan-t5/config.json").contains(r#""tie_word_embeddings": false"#));
    copy.assert_unchanged();
}

#[test]
fn every_end_token_is_found_and_the_generation_config_comes_first() {
    let copy = Edited::new("llama", json!({ "eos_token_id": [319, 7] }));
    let ends = || copy.model().end_tokens(&copy.repo()).unwrap();
    assert_eq!(ends(), [319, 7]);
    for (named, expected) in [(json!([3, 4, 5]), &[3, 4, 5][..]), (json!(9), &[9]), (json!(null), &[319, 7])]
    {
        copy.scratch.write("llama/generation_config.json", json!({ "eos_token_id": named }).to_string());
        assert_eq!(ends(), expected);
    }
}
