//! Holds each family to what `transformers` computed for its tiny model.

use std::collections::HashMap;

use candle_core::{DType, Device, Tensor};
use rlhf_hub::Repo;
use rlhf_models::{Model, Prompt, Sampler, Task, Trained};
use rlhf_ops::vocabulary::Filter;
use rlhf_ops::{Forest, Gradients, Tape, Weights};
use rlhf_tests::fixture;

const ROWS: usize = 3;
const LANGUAGE: Task = Task::Language(None);

struct Case {
    model: Model,
    weights: Weights,
    expected: HashMap<String, Tensor>,
}

impl Case {
    fn new(name: &str, task: Task, trained: Trained) -> Self {
        let repo = Repo::model(&fixture(&format!("models/{name}"))).unwrap();
        let model = Model::describe(&repo, task, trained).unwrap();
        let expected =
            candle_core::safetensors::load(fixture(&format!("expected/{name}.safetensors")), &Device::Cpu);
        Self { weights: model.load(&repo, 0).unwrap(), model, expected: expected.unwrap() }
    }

    fn ids(&self, name: &str) -> Vec<Vec<u32>> {
        let row =
            |row| self.expected[&format!("{name}.{row}")].to_dtype(DType::U32).unwrap().to_vec1().unwrap();
        (0..ROWS).map(row).collect()
    }

    fn joined(&self, name: &str) -> Tensor {
        Tensor::cat(&(0..ROWS).map(|row| &self.expected[&format!("{name}.{row}")]).collect::<Vec<_>>(), 0)
            .unwrap()
    }

    /// Runs all rows as one batch, which `transformers` ran one at a time. Returns how many weights learn.
    fn check_outputs_and_gradients(&self) -> usize {
        let vocabulary = self.model.vocabulary(1.0).ok();
        let (mut forest, mut rows, mut targets) = (Forest::default(), Vec::new(), Vec::new());
        for ids in self.ids("ids") {
            let scored = if vocabulary.is_some() { ids.len() - 1 } else { 1 };
            rows.extend((forest.len() as u32..).take(scored));
            targets.extend_from_slice(&ids[1..]);
            forest.push_root(&ids);
        }
        let trunk = self.model.trunk(&self.weights, &forest).unwrap();
        let mut tape = Tape::recording(&self.weights);
        let states = self.model.states(&mut tape, &forest, trunk.as_ref(), &rows).unwrap();
        let output = match vocabulary {
            Some(vocabulary) => vocabulary.log_probs(&mut tape, &states, &targets).unwrap(),
            None => self.model.head().unwrap().forward(&mut tape, &states).unwrap(),
        };
        assert_close("output", &floats(output.tensor()), &self.joined("output"));

        let mut gradients = Gradients::zeros(self.model.layout());
        tape.backward([(&output, self.joined("seed"))], &mut gradients).unwrap();
        let learning = self.model.layout().entries().iter().filter(|entry| entry.param.trained);
        learning
            .inspect(|entry| {
                assert_close(&entry.name, gradients.get(entry.param).unwrap(), &self.expected[&entry.name])
            })
            .count()
    }

    fn weights_in_checkpoint(&self) -> usize {
        self.expected.keys().filter(|name| name.ends_with(".weight") || name.ends_with(".bias")).count()
    }

    fn check_greedy_generation(&self) {
        let (ids, expected) = (self.ids("ids"), self.ids("greedy"));
        let prompts: Vec<_> = ids
            .iter()
            .map(|tokens| Prompt { tokens, new_tokens: expected[0].len(), seeds: vec![0] })
            .collect();
        let sampler = Sampler { temperature: 1.0, filter: Filter::GREEDY, stop: None };
        assert_eq!(
            self.model.generate(&self.weights, sampler, &prompts, |response| response.tokens()).unwrap(),
            expected
        );
    }
}

fn floats(tensor: &Tensor) -> Vec<f32> {
    tensor.flatten_all().unwrap().to_vec1().unwrap()
}

#[track_caller]
fn assert_close(what: &str, actual: &[f32], expected: &Tensor) {
    let expected = floats(expected);
    assert_eq!(actual.len(), expected.len(), "{what}");
    let scale = expected.iter().fold(0.1f32, |largest, x| largest.max(x.abs()));
    for (index, (actual, expected)) in actual.iter().zip(expected).enumerate() {
        assert!((actual - expected).abs() <= 2e-5 * scale, "{what}[{index}]: {actual} for {expected}");
    }
}

#[test]
fn gpt2_matches_in_outputs_every_gradient_and_generation() {
    for name in ["gpt2", "gpt2-untied"] {
        let case = Case::new(name, LANGUAGE, Trained::All);
        assert_eq!(case.check_outputs_and_gradients(), case.weights_in_checkpoint());
        case.check_greedy_generation();
    }
}

#[test]
fn distilbert_matches_in_outputs_and_every_gradient() {
    let case = Case::new("distilbert", Task::Classify, Trained::All);
    assert_eq!(case.check_outputs_and_gradients(), case.weights_in_checkpoint());
}

#[test]
fn top_layers_learn_the_same_from_a_frozen_trunk_and_only_an_untied_head_learns_with_them() {
    // A layer has 12 tensors, and the final norm 2.
    for (name, top, learning) in [("gpt2", 0, 2), ("gpt2", 1, 14), ("gpt2", 3, 38), ("gpt2-untied", 1, 15)] {
        let case = Case::new(name, LANGUAGE, Trained::Top(top));
        assert_eq!(case.check_outputs_and_gradients(), learning);
        case.check_greedy_generation();
    }
}

#[test]
fn a_sampled_response_does_not_depend_on_the_rest_of_its_batch() {
    let case = Case::new("gpt2", LANGUAGE, Trained::Nothing);
    let ids = case.ids("ids");
    let prompts: Vec<_> =
        ids.iter().map(|tokens| Prompt { tokens, new_tokens: 30, seeds: vec![1, 2, 3] }).collect();
    let sampler = Sampler { temperature: 1.0, filter: Filter::NONE, stop: Some(319) };
    let generate =
        |prompts| case.model.generate(&case.weights, sampler, prompts, |response| response.tokens()).unwrap();
    let together = generate(&prompts);
    assert_eq!(together, prompts.chunks(1).flat_map(generate).collect::<Vec<_>>());
    assert!(together.iter().any(|tokens| tokens.len() < 30 && tokens.ends_with(&[319])));
    assert!(together.iter().all(|tokens| !tokens[..tokens.len() - 1].contains(&319)));
}
