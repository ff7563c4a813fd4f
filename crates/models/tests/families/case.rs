//! A model beside what tests/oracles/outputs.py recorded for it. The tests of real checkpoints share this.

use std::collections::HashMap;
use std::path::Path;

use candle_core::{DType, Tensor};
use rlhf_hub::Repo;
use rlhf_models::{Model, Prompt, Sampler, Task, Trained};
use rlhf_ops::vocabulary::Filter;
use rlhf_ops::{Device, Forest, Gradients, Tape, Weights};

const ROWS: usize = 3;
pub const LANGUAGE: Task = Task::Language(None);
pub const GREEDY: Sampler =
    Sampler { temperature: 1.0, filter: Filter::GREEDY, stops: &[], cache_bytes: 1 << 30, piece_tokens: 12 };

pub struct Case {
    pub name: String,
    pub task: Task,
    pub model: Model,
    pub weights: Weights,
    pub expected: HashMap<String, Tensor>,
    /// As a share of a tensor's largest number, or of 0.1 if that is more.
    pub tolerance: f32,
}

/// All rows as one forest, which `transformers` ran one at a time.
#[derive(Default)]
struct Batch {
    forest: Forest,
    rows: Vec<u32>,
    targets: Vec<u32>,
    outputs: Vec<f32>,
    seeds: Vec<f32>,
}

impl Case {
    pub fn open(
        name: &str,
        expected: &Path,
        (task, trained): (Task, Trained),
        device: Device,
        tolerance: f32,
    ) -> Self {
        let repo = Repo::model(name).unwrap();
        let model = Model::describe(&repo, task, trained).unwrap();
        let weights = model.load(&repo, device, 0).unwrap();
        let expected = candle_core::safetensors::load(expected, &candle_core::Device::Cpu).unwrap();
        Self { name: format!("{name}, {task:?}, {trained:?}"), task, model, weights, expected, tolerance }
    }

    pub fn floats(&self, name: &str) -> Vec<f32> {
        let tensor =
            self.expected.get(name).unwrap_or_else(|| panic!("{}: no {name} is recorded", self.name));
        tensor.flatten_all().unwrap().to_vec1().unwrap()
    }

    pub fn ids(&self, name: &str) -> Vec<Vec<u32>> {
        let row =
            |row| self.expected[&format!("{name}.{row}")].to_dtype(DType::U32).unwrap().to_vec1().unwrap();
        (0..ROWS).map(row).collect()
    }

    /// A language model's answer follows its prompt once for each of `shares` of the seed. With a share of
    /// zero it is reversed and not scored, so that an answer that saw its sibling would be wrong.
    fn batch(&self, shares: &[f32]) -> Batch {
        let mut batch = Batch::default();
        for (index, ids) in self.ids("ids").into_iter().enumerate() {
            let [outputs, seeds] = ["output", "seed"].map(|name| self.floats(&format!("{name}.{index}")));
            let (prompt, answer) = match (self.task, self.model.start_token()) {
                (LANGUAGE, Some(_)) => (&*ids, self.ids("answer").swap_remove(index)),
                (LANGUAGE, None) => (&ids[..ids.len() / 2], ids[ids.len() / 2..].to_vec()),
                _ => (&*ids, Vec::new()),
            };
            let root = batch.forest.push_root(prompt);
            let (rows, own) = (batch.forest.rows(root), outputs.len() - answer.len());
            let scored = match self.task {
                Task::Language(_) => own,
                Task::Steps => prompt.len(),
                Task::Classify | Task::Score => 1,
            };
            batch.rows.extend((rows.start as u32..).take(scored));
            batch.targets.extend(prompt[1..].iter().take(scored));
            batch.outputs.extend(&outputs[..own]);
            batch.seeds.extend(&seeds[..own]);
            let Some((_, fed)) = answer.split_last() else { continue };
            for &share in shares {
                if share == 0.0 {
                    batch.forest.push_child(root, &Vec::from_iter(answer.iter().rev().copied()));
                    continue;
                }
                let child = batch.forest.push_child(root, fed);
                batch
                    .rows
                    .extend([rows.end - 1].into_iter().chain(batch.forest.rows(child)).map(|row| row as u32));
                batch.targets.extend(&answer);
                batch.outputs.extend(&outputs[own..]);
                batch.seeds.extend(seeds[own..].iter().map(|seed| seed * share));
            }
        }
        batch
    }

    /// Prints the largest errors, and gives how many weights learn.
    pub fn check_outputs_and_gradients(&self, shares: &[f32]) -> usize {
        let Batch { forest, rows, targets, outputs, seeds } = self.batch(shares);
        let trunk = self.model.trunk(&self.weights, &forest).unwrap();
        let mut tape = Tape::recording(&self.weights);
        let states = self.model.states(&mut tape, &forest, trunk.as_ref(), &rows).unwrap();
        let scores = match self.model.vocabulary(1.0) {
            Ok(vocabulary) => vocabulary.log_probs(&mut tape, &states, &targets).unwrap(),
            Err(_) => self.model.head().unwrap().forward(&mut tape, &states).unwrap(),
        };
        let output = self.assert_close("output", &scores.array().to_vec().unwrap(), &outputs);

        let mut gradients = Gradients::zeros(self.model.layout(), self.weights.device()).unwrap();
        let seeds = Tensor::from_vec(seeds, (rows.len(), ()), &candle_core::Device::Cpu).unwrap();
        tape.backward([(&scores, seeds)], &mut gradients).unwrap();
        let errors = self.model.layout().entries().iter().filter_map(|entry| {
            let gradient = gradients.read(entry.param).unwrap()?;
            Some(self.assert_close(&entry.name, &gradient, &self.floats(&entry.name)))
        });
        let (count, worst) = errors.fold((0, 0.0f32), |(count, worst), error| (count + 1, worst.max(error)));
        println!("{}: outputs within {output:.1e}, {count} gradients within {worst:.1e}", self.name);
        count
    }

    pub fn check_greedy_generation(&self) {
        let (ids, expected) = (self.ids("ids"), self.ids("greedy"));
        let prompts: Vec<_> = ids
            .iter()
            .map(|tokens| Prompt { tokens, new_tokens: expected[0].len(), seeds: vec![0] })
            .collect();
        let generated = self.model.generate(&self.weights, GREEDY, &prompts, |response| response.tokens());
        assert_eq!(generated.unwrap(), expected, "{}", self.name);
    }

    /// For a model whose weights all learn.
    pub fn check_everything(&self) -> usize {
        let learning = self.check_outputs_and_gradients(&[1.0]);
        let recorded =
            self.expected.keys().filter(|name| name.ends_with(".weight") || name.ends_with(".bias"));
        assert_eq!(learning, recorded.count(), "{}", self.name);
        if self.task == LANGUAGE {
            self.check_greedy_generation();
        }
        learning
    }

    /// Gives the largest error.
    #[track_caller]
    pub fn assert_close(&self, what: &str, actual: &[f32], expected: &[f32]) -> f32 {
        assert_eq!(actual.len(), expected.len(), "{}: {what}", self.name);
        let scale = expected.iter().fold(0.1f32, |largest, x| largest.max(x.abs()));
        let errors = actual.iter().zip(expected).map(|(actual, expected)| (actual - expected).abs() / scale);
        // NaN, whose sign `abs` has cleared, is the greatest.
        let (index, error) = errors.enumerate().max_by(|a, b| a.1.total_cmp(&b.1)).unwrap();
        assert!(
            error <= self.tolerance,
            "{}: {what}[{index}] is {} for {}, off by {error:.1e}",
            self.name,
            actual[index],
            expected[index]
        );
        error
    }
}
