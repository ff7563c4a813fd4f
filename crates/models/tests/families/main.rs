//! Holds each family to what `transformers` computed for its tiny model.

mod case;
mod loading;

use std::path::Path;

use rlhf_models::{Prompt, Response, Sampler, Task, Trained, Trunk};
use rlhf_ops::vocabulary::Filter;
use rlhf_ops::{Device, Forest, Tape};
use rlhf_tests::fixture;

use self::case::{Case, GREEDY, LANGUAGE};

const TOLERANCE: f32 = 2e-5;
const LANGUAGE_MODELS: [&str; 10] =
    ["gpt2", "gpt2-untied", "t5", "flan-t5", "bart", "llama", "llama-biased", "mistral", "qwen2", "qwen3"];
const CLASSIFIERS: [&str; 3] = ["distilbert", "bert", "roberta"];

/// The model in `folder`, beside what was recorded for the tiny model `name`.
fn open(folder: &str, name: &str, task: Task, trained: Trained, device: Device) -> Case {
    let suffix = if task == Task::Steps { "-steps" } else { "" };
    let expected = fixture(&format!("expected/{name}{suffix}.safetensors"));
    Case::open(folder, Path::new(&expected), (task, trained), device, TOLERANCE)
}

fn tiny(name: &str, task: Task, trained: Trained, device: Device) -> Case {
    open(&fixture(&format!("models/{name}")), name, task, trained, device)
}

/// Makes a test of each function for each device.
macro_rules! on_every_device {
    ($($body:ident,)*) => {
        mod cpu {
            $(#[test] fn $body() { super::$body(rlhf_ops::Device::Cpu) })*
        }

        #[cfg(feature = "emulator")]
        mod emulated {
            use rlhf_ops::Precision;
            use rlhf_ops::cuda::emulator::Emulation;

            $(#[test] fn $body() { super::$body(Emulation::new(Precision::F32).open()) })*
        }
    };
}

on_every_device! {
    language_models_match_in_outputs_every_gradient_and_generation,
    classifiers_match_in_outputs_and_every_gradient,
    a_head_for_steps_starts_at_zero_and_matches_on_every_family,
    answers_share_a_prompt_and_do_not_see_each_other,
    top_layers_learn_the_same_from_a_frozen_trunk_and_only_an_untied_head_learns_with_them,
    a_sampled_response_does_not_depend_on_the_rest_of_its_batch,
    generation_leaves_the_trunk_and_the_probabilities_that_training_would_compute,
}

fn language_models_match_in_outputs_every_gradient_and_generation(device: Device) {
    for name in LANGUAGE_MODELS {
        tiny(name, LANGUAGE, Trained::All, device).check_everything();
    }
}

fn classifiers_match_in_outputs_and_every_gradient(device: Device) {
    for name in CLASSIFIERS {
        tiny(name, Task::Classify, Trained::All, device).check_everything();
    }
}

fn a_head_for_steps_starts_at_zero_and_matches_on_every_family(device: Device) {
    let with_recorded_head = |name, trained| {
        let mut case = tiny(name, Task::Steps, trained, device);
        let head = case.model.layout().entries().last_chunk::<2>().unwrap().clone();
        for (entry, recorded) in head.iter().zip(["head_weight", "head_bias"]) {
            assert!(case.weights.read(entry.param).unwrap().iter().all(|&x| x == 0.0), "{}", case.name);
            let recorded = case.floats(recorded);
            let fill = |floats: &mut [f32]| {
                floats.copy_from_slice(&recorded);
                Ok(())
            };
            case.weights.fill(entry.param, fill).unwrap();
        }
        case
    };
    for name in LANGUAGE_MODELS.into_iter().filter(|&name| name != "gpt2") {
        let case = with_recorded_head(name, Trained::All);
        assert_eq!(case.model.is_causal(), !["t5", "flan-t5", "bart"].contains(&name));
        let all = case.check_everything();
        let top = with_recorded_head(name, Trained::Top(1)).check_outputs_and_gradients(&[]);
        assert!(4 < top && top < all, "{name}: {top} of {all}");
    }
}

fn answers_share_a_prompt_and_do_not_see_each_other(device: Device) {
    for name in LANGUAGE_MODELS {
        for trained in [Trained::All, Trained::Top(1)] {
            tiny(name, LANGUAGE, trained, device).check_outputs_and_gradients(&[0.25, 0.0, 0.75]);
        }
    }
}

fn top_layers_learn_the_same_from_a_frozen_trunk_and_only_an_untied_head_learns_with_them(device: Device) {
    // The tensors in a layer, and in the final norm and an untied head.
    for (name, in_layer, above) in [
        ("gpt2", 12, 2),
        ("gpt2-untied", 12, 3),
        ("t5", 13, 1),
        ("flan-t5", 14, 2),
        ("bart", 26, 0),
        ("llama", 9, 1),
        ("llama-biased", 16, 2),
        ("mistral", 9, 2),
        ("qwen2", 12, 2),
        ("qwen3", 11, 1),
    ] {
        for top in (0..=2).filter(|top| top + above > 0) {
            let case = tiny(name, LANGUAGE, Trained::Top(top), device);
            // T5's bias for distance belongs to its lowest layer.
            let bias = usize::from(name.ends_with("t5") && top == case.model.shape().layers);
            let learning = case.check_outputs_and_gradients(&[1.0]);
            assert_eq!(learning, top * in_layer + above + bias, "{}", case.name);
            case.check_greedy_generation();
        }
    }
}

const NEW_TOKENS: usize = 24;
const GROUP: usize = 3;

/// A group of responses to each prompt. A tenth of the vocabulary ends one, so that they end at different times.
fn sample(case: &Case, prompts: &[Vec<u32>]) -> Vec<Response> {
    let stops = Vec::from_iter((0..case.model.shape().vocabulary as u32).step_by(10));
    let prompt = |tokens| Prompt { tokens, new_tokens: NEW_TOKENS, seeds: (1..=GROUP as u64).collect() };
    let prompts = Vec::from_iter(prompts.iter().map(Vec::as_slice).map(prompt));
    let sampler = Sampler { filter: Filter::NONE, stops: &stops, ..GREEDY };
    let responses = case.model.generate(&case.weights, sampler, &prompts, |response| response).unwrap();
    for response in &responses {
        let end = response.draws.iter().position(|draw| stops.contains(&draw.token));
        assert_eq!(response.finished, end.is_some(), "{}", case.name);
        assert_eq!(response.draws.len(), end.map_or(NEW_TOKENS, |end| end + 1), "{}", case.name);
    }
    responses
}

fn a_sampled_response_does_not_depend_on_the_rest_of_its_batch(device: Device) {
    for name in LANGUAGE_MODELS {
        let case = tiny(name, LANGUAGE, Trained::Nothing, device);
        let prompts = case.ids("ids");
        let tokens = |prompts| Vec::from_iter(sample(&case, prompts).iter().map(Response::tokens));
        let together = tokens(&prompts);
        assert_eq!(together, Vec::from_iter(prompts.chunks(1).flat_map(tokens)), "{name}");
        assert!(together.iter().any(|tokens| tokens.len() != together[0].len()), "{name}");
    }
}

fn generation_leaves_the_trunk_and_the_probabilities_that_training_would_compute(device: Device) {
    for name in LANGUAGE_MODELS {
        let case = tiny(name, LANGUAGE, Trained::Top(1), device);
        let prompts = case.ids("ids");
        let responses = sample(&case, &prompts);
        let (mut forest, mut rows) = (Forest::default(), Vec::new());
        for (index, response) in responses.iter().enumerate() {
            let root = forest.push_root(&prompts[index / GROUP]);
            let first = forest.len() as u32 - 1;
            forest.push_child(root, &response.tokens()[..response.draws.len() - 1]);
            rows.extend(first..forest.len() as u32);
        }
        let draws = responses.iter().flat_map(|response| &response.draws);
        let (targets, drawn): (Vec<_>, Vec<_>) = draws.map(|draw| (draw.token, draw.log_prob)).unzip();
        let trunks = Vec::from_iter(responses.iter().map(|response| response.states.trunk.clone().unwrap()));
        for trunk in [Trunk::concat(&trunks).unwrap(), None] {
            let mut tape = Tape::inference(&case.weights);
            let states = case.model.states(&mut tape, &forest, trunk.as_ref(), &rows).unwrap();
            let log_probs =
                case.model.vocabulary(1.0).unwrap().log_probs(&mut tape, &states, &targets).unwrap();
            case.assert_close("log-probabilities", &log_probs.array().to_vec().unwrap(), &drawn);
        }
    }
}
