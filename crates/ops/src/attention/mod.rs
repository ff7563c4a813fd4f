//! Multi-head attention over a forest, in memory linear in length.

mod bias;
mod cpu;
mod cuda;
pub(crate) mod reference;
mod tiles;

use std::ops::Range;

use anyhow::{Result, ensure};

pub use self::bias::RelativeBias;
use crate::device::on_device;
use crate::forest::Segment;
use crate::{Array, Forest, LayerCache, Tape, Value, flops};

#[derive(Clone, Copy, Debug)]
pub struct Attention {
    pub heads: usize,
    /// Each serves an equal run of the queries' heads.
    pub key_heads: usize,
    pub head_width: usize,
    /// Multiplies each score before the bias and the softmax.
    pub scale: f32,
    /// Whether a token sees only itself and what precedes it, or its whole segment.
    pub causal: bool,
    pub bias: Option<RelativeBias>,
}

/// One use of attention.
struct Call {
    attention: Attention,
    forest: Forest,
    /// Whether the keys are an encoder's.
    is_across: bool,
    /// Starts with the queries.
    input: Array,
    /// The keys and values, unless they follow the queries.
    memory: Option<Array>,
}

/// The gradients of a call's input and memory.
type Slopes = (Array, Option<Array>);

impl Call {
    /// The key rows that a segment attends to, in position order.
    fn keys<'a>(&self, segment: &'a Segment) -> &'a [Range<usize>] {
        if self.is_across { std::slice::from_ref(&segment.source) } else { &segment.visible }
    }

    /// The array that holds the keys and then the values, and their columns in it.
    fn keys_values(&self) -> (&Array, Range<usize>) {
        let array = self.memory.as_ref().unwrap_or(&self.input);
        (array, array.cols() - 2 * self.attention.key_width()..array.cols())
    }

    /// The multiply-adds of one product over all the query-key pairs that the mask allows.
    fn multiply_adds(&self) -> usize {
        let pairs = self.forest.segments().iter().map(|segment| {
            let own = segment.rows.len();
            let hidden = if self.attention.causal { own * own.saturating_sub(1) / 2 } else { 0 };
            own * self.keys(segment).iter().map(Range::len).sum::<usize>() - hidden
        });
        pairs.sum::<usize>() * self.attention.width()
    }

    fn run(self, tape: &mut Tape, slots: [Option<usize>; 2]) -> Result<Value> {
        let (weights, device, multiply_adds) = (tape.weights(), tape.device(), self.multiply_adds());
        flops::count(2 * multiply_adds);
        let table = self.attention.bias.map(|bias| bias.table);
        let (output, saved) = on_device!(device, forward(&self, weights));
        Ok(tape.record(output, &slots, table.as_slice(), move |d_output, backward| {
            flops::count(4 * multiply_adds);
            let (d_input, d_memory) =
                on_device!(device, backward(&self, weights, &saved, &d_output, backward.gradients));
            backward.send(slots[0], d_input)?;
            d_memory.map_or(Ok(()), |d_memory| backward.send(slots[1], d_memory))
        }))
    }
}

impl Attention {
    /// One key head for each query head, scaled by the root of their width, with no bias.
    pub fn new(heads: usize, head_width: usize, causal: bool) -> Self {
        Self {
            heads,
            key_heads: heads,
            head_width,
            scale: (head_width as f32).sqrt().recip(),
            causal,
            bias: None,
        }
    }

    pub fn width(self) -> usize {
        self.heads * self.head_width
    }

    pub fn key_width(self) -> usize {
        self.key_heads * self.head_width
    }

    fn group(self) -> usize {
        self.heads / self.key_heads
    }

    /// Takes each token's queries, keys and values side by side and gives `[tokens, width]`. With a cache,
    /// the keys and values are stored in it and read from it.
    pub fn forward(
        self,
        tape: &mut Tape,
        projected: &Value,
        forest: &Forest,
        cache: Option<&mut LayerCache>,
    ) -> Result<Value> {
        let input = shaped(projected, forest.len(), self.width() + 2 * self.key_width())?;
        let mut call =
            Call { attention: self, forest: forest.clone(), is_across: false, input, memory: None };
        if let Some(cache) = cache {
            ensure!(!tape.tracks(&[projected.slot], &[]), "attention through a cache has no backward pass");
            let rows = match &mut cache.rows {
                Some(rows) => rows,
                empty => empty.insert(Array::zeros(tape.device(), cache.slots, 2 * self.key_width())?),
            };
            on_device!(tape.device(), store(&call, rows));
            call.memory = Some(rows.clone());
        }
        call.run(tape, [projected.slot, None])
    }

    /// Attends from the answers of a [`crate::Split`] to all of their prompts' `keys_values`, with no bias.
    pub fn across(
        self,
        tape: &mut Tape,
        queries: &Value,
        keys_values: &Value,
        answers: &Forest,
    ) -> Result<Value> {
        let (attention, input) =
            (Self { causal: false, bias: None, ..self }, shaped(queries, answers.len(), self.width())?);
        let read = answers.segments().iter().map(|segment| segment.source.end).max().unwrap_or(0);
        let memory = Some(shaped(keys_values, read.max(keys_values.array.rows()), 2 * self.key_width())?);
        Call { attention, forest: answers.clone(), is_across: true, input, memory }
            .run(tape, [queries.slot, keys_values.slot])
    }
}

fn shaped(value: &Value, rows: usize, cols: usize) -> Result<Array> {
    let (expected, found) = ((rows, cols), (value.array.rows(), value.array.cols()));
    ensure!(found == expected, "attention expected {expected:?} and was given {found:?}");
    value.array.narrowed()
}

/// The cache's row for each token.
fn cache_slots(forest: &Forest) -> impl Iterator<Item = usize> {
    forest.segments().iter().flat_map(|segment| {
        let end = segment.visible.last().map_or(0, |own| own.end);
        end - segment.rows.len()..end
    })
}
