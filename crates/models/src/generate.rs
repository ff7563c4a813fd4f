//! Generation: the model's own forward pass with the tape off and a key-value cache.

use anyhow::{Result, ensure};
use candle_core::{Device, Tensor};
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64;
use rlhf_ops::vocabulary::{Draw, Filter};
use rlhf_ops::{Cache, Forest, Tape, Weights};

use crate::{Model, Shape};

/// Prompts are generated in waves whose cache stays under this size.
const CACHE_BYTES: usize = 1 << 30;

#[derive(Clone, Copy, Debug)]
pub struct Sampler {
    pub temperature: f32,
    pub filter: Filter,
    /// The token that finishes a response.
    pub stop: Option<u32>,
}

pub struct Prompt<'a> {
    pub tokens: &'a [u32],
    /// The most tokens in a response.
    pub new_tokens: usize,
    /// One response is drawn from each, so none depends on what else is in the batch.
    pub seeds: Vec<u64>,
}

pub struct Response {
    /// Ends with the stop token if `finished`.
    pub draws: Vec<Draw>,
    pub finished: bool,
    pub states: States,
}

/// What generation computed that training would otherwise compute again.
pub struct States {
    /// The final hidden state that each token was drawn from.
    pub last: Tensor,
    /// [`Model::trunk`] of the prompt and of every token but the last.
    pub trunk: Option<Tensor>,
}

impl Response {
    pub fn tokens(&self) -> Vec<u32> {
        self.draws.iter().map(|draw| draw.token).collect()
    }
}

/// A response in progress.
struct Sequence {
    random: Pcg64,
    limit: usize,
    draws: Vec<Draw>,
    /// Rows in all passes' outputs, laid end to end.
    last_rows: Vec<u32>,
    trunk_rows: Vec<u32>,
}

impl Shape {
    /// The memory that generation's cache takes to hold this many tokens, a wave at a time.
    pub fn cache_bytes(self, tokens: usize) -> usize {
        tokens.saturating_mul(self.cache_bytes_per_token()).min(CACHE_BYTES)
    }

    fn cache_bytes_per_token(self) -> usize {
        2 * self.layers * self.width * size_of::<f32>()
    }
}

impl Model {
    /// What `keep` makes of the responses to each prompt in turn.
    pub fn generate<T>(
        &self,
        weights: &Weights,
        sampler: Sampler,
        mut prompts: &[Prompt],
        mut keep: impl FnMut(Response) -> T,
    ) -> Result<Vec<T>> {
        let shape = self.shape();
        for Prompt { tokens, new_tokens, .. } in prompts {
            let (length, context) = (tokens.len(), shape.context);
            ensure!(
                length > 0 && *new_tokens > 0 && length + new_tokens <= context,
                "cannot generate {new_tokens} tokens after a prompt of {length} in a context of {context}"
            );
        }
        let mut responses = Vec::new();
        while !prompts.is_empty() {
            let mut slots = 0;
            let fitting = prompts.iter().take_while(|prompt| {
                slots += prompt.tokens.len() + prompt.seeds.len() * prompt.new_tokens;
                slots * shape.cache_bytes_per_token() <= CACHE_BYTES
            });
            let (wave, rest) = prompts.split_at(fitting.count().max(1));
            responses.extend(self.generate_wave(weights, sampler, wave)?.into_iter().map(&mut keep));
            prompts = rest;
        }
        Ok(responses)
    }

    fn generate_wave(
        &self,
        weights: &Weights,
        sampler: Sampler,
        prompts: &[Prompt],
    ) -> Result<Vec<Response>> {
        let vocabulary = self.vocabulary(sampler.temperature)?;
        let mut forest = Forest::default();
        let (mut sequences, mut parents, mut rows) = (Vec::new(), Vec::new(), Vec::new());
        for prompt in prompts {
            let root = forest.push_root(prompt.tokens);
            for &seed in &prompt.seeds {
                parents.push(root);
                rows.push(forest.len() as u32 - 1);
                sequences.push(Sequence {
                    random: Pcg64::seed_from_u64(seed),
                    limit: prompt.new_tokens,
                    draws: Vec::new(),
                    last_rows: Vec::new(),
                    trunk_rows: forest.rows(root).map(|row| row as u32).collect(),
                });
            }
        }
        let room = prompts.iter().map(|prompt| prompt.new_tokens - 1).max().unwrap_or(0);
        let mut cache = Cache::new(self.shape().layers, &forest, &parents, room);

        let (mut lasts, mut trunks) = (Vec::new(), Vec::new());
        let (mut drawn, mut fed) = (0, 0);
        let mut live: Vec<usize> = (0..sequences.len()).collect();
        while !live.is_empty() {
            let trunk = self.cached_trunk(weights, &forest, Some(&mut cache))?;
            let mut tape = Tape::inference(weights);
            let last = self
                .cached_states(&mut tape, &forest, trunk.as_ref(), &rows, Some(&mut cache))?
                .into_tensor();
            drop(tape);
            let uniforms: Vec<f32> = live.iter().map(|&index| sequences[index].random.random()).collect();
            let draws = vocabulary.sample(weights, &last, sampler.filter, &uniforms)?;
            lasts.push(last);
            trunks.extend(trunk);
            fed += forest.len() as u32;

            let mut next = Vec::new();
            for (index, draw) in live.into_iter().zip(draws) {
                let sequence = &mut sequences[index];
                sequence.draws.push(draw);
                sequence.last_rows.push(drawn);
                drawn += 1;
                if Some(draw.token) != sampler.stop && sequence.draws.len() < sequence.limit {
                    sequence.trunk_rows.push(fed + next.len() as u32);
                    next.push((index, draw.token));
                }
            }
            live = next.iter().map(|&(index, _)| index).collect();
            rows = (0..live.len() as u32).collect();
            forest = cache.advance(next);
        }
        drop(cache);

        let join = |passes: Vec<Tensor>| (!passes.is_empty()).then(|| Tensor::cat(&passes, 0)).transpose();
        let (Some(lasts), trunks) = (join(lasts)?, join(trunks)?) else { return Ok(Vec::new()) };
        let pick = |all: &Tensor, rows: &[u32]| all.index_select(&Tensor::new(rows, &Device::Cpu)?, 0);
        let respond = |sequence: Sequence| {
            let states = States {
                last: pick(&lasts, &sequence.last_rows)?,
                trunk: trunks.as_ref().map(|trunks| pick(trunks, &sequence.trunk_rows)).transpose()?,
            };
            let finished = sequence.draws.last().map(|draw| draw.token) == sampler.stop;
            Ok(Response { draws: sequence.draws, finished, states })
        };
        sequences.into_iter().map(respond).collect()
    }
}
