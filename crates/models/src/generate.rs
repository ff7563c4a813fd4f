//! Generation: the model's own forward pass with the tape off and a key-value cache.

use std::ops::Range;

use anyhow::{Result, ensure};
use rand::{RngExt, SeedableRng};
use rand_pcg::Pcg64;
use rlhf_ops::cuda::Replay;
use rlhf_ops::vocabulary::{Draw, Filter};
use rlhf_ops::{Array, Cache, Forest, Precision, Tape, Weights};

use crate::stack::Input;
use crate::{Model, Trunk};

#[derive(Clone, Copy, Debug)]
pub struct Sampler<'a> {
    pub temperature: f32,
    pub filter: Filter,
    /// The tokens that finish a response.
    pub stops: &'a [u32],
    /// Prompts are generated in waves whose cache stays under this size.
    pub cache_bytes: usize,
    /// A wave's prompts are read so many tokens at a time.
    pub piece_tokens: usize,
}

#[derive(Clone)]
pub struct Prompt<'a> {
    pub tokens: &'a [u32],
    /// The most tokens in a response.
    pub new_tokens: usize,
    /// One response is drawn from each, so none depends on what else is in the batch.
    pub seeds: Vec<u64>,
}

pub struct Response {
    /// Ends with a stop token if `finished`.
    pub draws: Vec<Draw>,
    pub finished: bool,
    pub states: States,
}

/// What generation computed that training would otherwise compute again.
pub struct States {
    /// The final hidden state that each token was drawn from.
    pub last: Array,
    /// [`Model::trunk`] of the prompt and of every token but the last.
    pub trunk: Option<Trunk>,
}

impl Prompt<'_> {
    /// With all its responses.
    pub fn most_tokens(&self) -> usize {
        self.tokens.len() + self.seeds.len() * self.new_tokens
    }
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
    prompt_rows: Range<usize>,
}

impl Model {
    /// What a token takes in generation's cache.
    pub fn cache_bytes_per_token(&self, precision: Precision) -> usize {
        let shape = self.shape();
        2 * shape.layers * shape.key_heads * shape.head_width * precision.bytes()
    }

    /// What `keep` makes of the responses to each prompt in turn.
    pub fn generate<T>(
        &self,
        weights: &Weights,
        sampler: Sampler,
        mut prompts: &[Prompt],
        mut keep: impl FnMut(Response) -> T,
    ) -> Result<Vec<T>> {
        for Prompt { tokens, new_tokens, .. } in prompts {
            let (length, context) = (tokens.len(), self.shape().context);
            ensure!(
                length > 0 && *new_tokens > 0 && *new_tokens <= self.room_after(length),
                "cannot generate {new_tokens} tokens after a prompt of {length} in a context of {context}"
            );
        }
        let mut responses = Vec::new();
        while !prompts.is_empty() {
            let mut slots = 0;
            let fitting = prompts.iter().take_while(|prompt| {
                slots += prompt.most_tokens();
                slots * self.cache_bytes_per_token(weights.device().precision()) <= sampler.cache_bytes
            });
            let (wave, rest) = prompts.split_at(fitting.count().max(1));
            responses.extend(self.generate_wave(weights, sampler, wave)?.into_iter().map(&mut keep));
            prompts = rest;
        }
        Ok(responses)
    }

    /// The final states at `rows`, and then the frozen layers' output if there is a trunk.
    fn pass(&self, weights: &Weights, input: &Input, rows: &[u32], cache: &mut Cache) -> Result<Vec<Array>> {
        let stream = self.frozen_stream(weights, input, Some(cache))?;
        let last =
            self.body_states(&mut Tape::inference(weights), input, stream.as_ref(), rows, Some(cache))?;
        Ok([last.into_array()].into_iter().chain(stream).collect())
    }

    /// Likewise for the prompts, in pieces whose activations are small.
    fn first_pass(
        &self,
        weights: &Weights,
        (input, rows): (&Input, &[u32]),
        cache: &mut Cache,
        piece_tokens: usize,
    ) -> Result<Vec<Array>> {
        let (mut outputs, mut places) = ([Vec::new(), Vec::new()], 0..0);
        for forest in input.forest.pieces(piece_tokens) {
            places = places.end..places.end + forest.len() as u32;
            let own =
                Vec::from_iter(rows.iter().filter(|row| places.contains(row)).map(|row| row - places.start));
            let piece = self.pass(weights, &Input { forest, source: input.source.clone() }, &own, cache)?;
            outputs.iter_mut().zip(piece).for_each(|(all, output)| all.push(output));
        }
        outputs.iter().filter_map(|all| Array::concat(all).transpose()).collect()
    }

    fn generate_wave(
        &self,
        weights: &Weights,
        sampler: Sampler,
        prompts: &[Prompt],
    ) -> Result<Vec<Response>> {
        let vocabulary = self.vocabulary(sampler.temperature)?;
        let mut forest = Forest::default();
        let (mut branches, mut rows) = (Vec::new(), Vec::new());
        for prompt in prompts {
            let root = forest.push_root(prompt.tokens);
            branches.extend(prompt.seeds.iter().map(|&seed| (root, seed, prompt.new_tokens)));
            rows.resize(branches.len(), forest.len() as u32 - 1);
        }
        let (mut input, mut rows) = self.input(&mut Tape::inference(weights), &forest, None, &rows)?;
        let start = |&(root, seed, limit)| Sequence {
            random: Pcg64::seed_from_u64(seed),
            limit,
            draws: Vec::new(),
            last_rows: Vec::new(),
            trunk_rows: input.forest.rows(root).map(|row| row as u32).collect(),
            prompt_rows: forest.rows(root),
        };
        let mut sequences: Vec<_> = branches.iter().map(start).collect();
        let parents: Vec<_> = branches.iter().map(|&(root, ..)| root).collect();
        let room = prompts.iter().map(|prompt| prompt.new_tokens - 1).max().unwrap_or(0);
        let (mut cache, mut replay) =
            (Cache::new(self.shape().layers, &input.forest, &parents, room), Replay::default());

        let (mut lasts, mut streams) = (Vec::new(), Vec::new());
        let (mut drawn, mut fed) = (0, 0);
        let mut live: Vec<usize> = (0..sequences.len()).collect();
        while !live.is_empty() {
            let mut outputs = if lasts.is_empty() {
                self.first_pass(weights, (&input, &rows), &mut cache, sampler.piece_tokens)?
            } else {
                replay.run(weights.device(), || self.pass(weights, &input, &rows, &mut cache))?
            };
            let uniforms: Vec<f32> = live.iter().map(|&index| sequences[index].random.random()).collect();
            let draws = vocabulary.sample(weights, &outputs[0], sampler.filter, &uniforms)?;
            streams.extend(outputs.drain(1..));
            lasts.extend(outputs);
            fed += input.forest.len() as u32;

            let mut next = Vec::new();
            for (index, draw) in live.into_iter().zip(draws) {
                let sequence = &mut sequences[index];
                sequence.draws.push(draw);
                sequence.last_rows.push(drawn);
                drawn += 1;
                if !sampler.stops.contains(&draw.token) && sequence.draws.len() < sequence.limit {
                    sequence.trunk_rows.push(fed + next.len() as u32);
                    next.push((index, draw.token));
                }
            }
            live = next.iter().map(|&(index, _)| index).collect();
            rows = (0..live.len() as u32).collect();
            input.forest = cache.advance(next);
        }
        drop(cache);

        let lasts = regrouped(lasts, sequences.iter().map(|sequence| &*sequence.last_rows))?;
        let mut streams =
            regrouped(streams, sequences.iter().map(|sequence| &*sequence.trunk_rows))?.into_iter();
        let respond = |(sequence, last): (Sequence, Array)| {
            let source = input.source.as_ref().map(|source| source.array().slice(sequence.prompt_rows));
            let states = States { last, trunk: streams.next().map(|stream| Trunk { stream, source }) };
            let finished = sequence.draws.last().is_some_and(|draw| sampler.stops.contains(&draw.token));
            Response { draws: sequence.draws, finished, states }
        };
        Ok(sequences.into_iter().zip(lasts).map(respond).collect())
    }
}

/// Each group of rows of the passes' outputs laid end to end. Nothing for no passes.
fn regrouped<'a>(passes: Vec<Array>, groups: impl Iterator<Item = &'a [u32]>) -> Result<Vec<Array>> {
    let Some(all) = Array::concat(&passes)? else { return Ok(Vec::new()) };
    drop(passes);
    let groups: Vec<_> = groups.collect();
    let (picked, mut end) = (all.pick(&groups.concat())?, 0);
    let slice = |group: &&[u32]| {
        end += group.len();
        picked.slice(end - group.len()..end)
    };
    Ok(groups.iter().map(slice).collect())
}
