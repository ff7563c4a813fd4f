//! A model's sizes.

use anyhow::{Result, ensure};

/// Of an encoder-decoder, the decoder's.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub layers: usize,
    pub width: usize,
    pub heads: usize,
    pub key_heads: usize,
    pub head_width: usize,
    /// The width inside a layer's feed-forward part.
    pub inner_width: usize,
    pub vocabulary: usize,
    /// The longest sequence, in tokens.
    pub context: usize,
}

impl Shape {
    pub(crate) fn checked(self) -> Result<Self> {
        let Self { layers, width, heads, key_heads, head_width, inner_width, vocabulary, context } = self;
        ensure!((1..=1024).contains(&layers), "it gives {layers} layers; the limit is 1 to 1,024");
        let sizes = [
            width,
            heads,
            key_heads,
            head_width,
            heads.saturating_mul(head_width),
            inner_width,
            vocabulary,
            context,
        ];
        ensure!(
            sizes.iter().all(|size| (1..=1 << 24).contains(size)),
            "a size is 0 or over 16 million: {self:?}"
        );
        ensure!(heads % key_heads == 0, "{heads} heads do not divide among {key_heads} key heads");
        Ok(self)
    }
}

/// For a family whose heads share the model's width.
pub(crate) fn head_width(width: usize, heads: usize) -> Result<usize> {
    ensure!(
        heads > 0 && width.is_multiple_of(heads),
        "a width of {width} does not divide among {heads} heads"
    );
    Ok(width / heads)
}
