//! Multi-head attention over a forest, in memory linear in length.

mod cpu;
pub mod reference;

use candle_core::{Result, bail};

use crate::cpu::{host, tensor};
use crate::{Forest, LayerCache, Tape, Value, flops};

#[derive(Clone, Copy, Debug)]
pub struct Attention {
    pub heads: usize,
    pub head_width: usize,
    /// Multiplies each score before the softmax.
    pub scale: f32,
    /// Whether a token sees only itself and what precedes it, or its whole segment.
    pub causal: bool,
}

impl Attention {
    fn width(self) -> usize {
        self.heads * self.head_width
    }

    /// The multiply-adds of one product over all the query-key pairs that the mask allows.
    fn multiply_adds(self, forest: &Forest) -> usize {
        let pairs = forest.segments.iter().map(|segment| {
            let own = segment.rows.len();
            let hidden = if self.causal { own * own.saturating_sub(1) / 2 } else { 0 };
            own * segment.visible_len() - hidden
        });
        pairs.sum::<usize>() * self.width()
    }

    /// Takes each token's query, key and value side by side, `[tokens, 3 × width]`, and gives
    /// `[tokens, width]`. With a cache, the keys and values are stored in it and read from it.
    pub fn forward<'a>(
        self,
        tape: &mut Tape<'a>,
        projected: &Value,
        forest: &'a Forest,
        cache: Option<&mut LayerCache>,
    ) -> Result<Value> {
        let expected = (forest.len(), 3 * self.width());
        if projected.tensor.dims2()? != expected {
            bail!("attention expected {expected:?} and was given {:?}", projected.tensor.shape());
        }
        if cache.is_some() && tape.tracks(&[projected.slot], &[]) {
            bail!("attention through a cache has no backward pass");
        }
        let multiply_adds = self.multiply_adds(forest);
        flops::count(2 * multiply_adds);
        let output = cpu::forward(self, host(&projected.tensor)?.matrix(), forest, cache);
        let projected = projected.clone();
        Ok(tape.record(tensor(output, self.width())?, &[projected.slot], &[], move |d_output, backward| {
            flops::count(4 * multiply_adds);
            let gradient =
                cpu::backward(self, host(&projected.tensor)?.matrix(), forest, host(&d_output)?.matrix());
            backward.send(projected.slot, tensor(gradient, 3 * self.width())?)
        }))
    }
}
