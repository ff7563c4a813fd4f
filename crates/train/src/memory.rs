//! The memory that a run will need, worked out from shapes.

use rlhf_ops::vocabulary::Vocabulary;

use crate::job::Job;

const FLOAT: usize = size_of::<f32>();
/// The program, its tokenizers and the shuffle's pool.
const BASE_BYTES: usize = 150 << 20;

/// What a method adds to the weights and the optimizer.
pub struct Needs {
    /// The most tokens in one row of a batch.
    pub row_tokens: usize,
    /// Whether it scores tokens over the vocabulary, against a reference model.
    pub has_reference: bool,
    /// Held throughout, such as a reward model.
    pub other_bytes: usize,
    /// Held between steps, such as generation's cache.
    pub passing_bytes: usize,
}

pub fn estimate(job: &Job, needs: &Needs) -> usize {
    let (shape, layout, optimizer) = (job.model.shape(), job.model.layout(), &job.settings.optimizer);
    // The weights, their gradient and Adam's two moments.
    let copies = 4 + usize::from(needs.has_reference);
    let weights = copies * layout.trained_len() + layout.frozen_len();
    let batch_tokens = optimizer.batch_size.saturating_mul(needs.row_tokens);
    let tokens = batch_tokens.min(optimizer.piece_tokens).max(needs.row_tokens);
    // Each trained layer keeps its activations, and one more layer's worth is in flight.
    let activations = tokens * (job.model.trained_layers() + 1) * (8 * shape.width + 2 * shape.inner_width);
    let logits = if needs.has_reference { (tokens * shape.vocabulary).min(Vocabulary::CHUNK) } else { 0 };
    BASE_BYTES
        + needs.other_bytes
        + weights * FLOAT
        + ((activations + logits) * FLOAT).max(needs.passing_bytes)
}
