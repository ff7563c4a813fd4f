use anyhow::Result;

use super::{Draw, Filter, Vocabulary};
use crate::cuda::{Gpu, Grid, Program, RUN, View, launch, product};
use crate::{Array, Gradients, Precision, Weights};

const PROGRAM: Program = Program::new(include_str!("kernels.cu"));

/// A block for each row, and that row without the columns of the weight's padding.
fn by_row(head: Vocabulary, logits: &Array) -> (Grid, View<'_>) {
    let tokens = head.weight.rows;
    (Grid::reducing(logits.rows(), tokens.div_ceil(4 * RUN)), logits.view().with_cols(0..tokens))
}

/// In f32, because GPT-2's are near -100, where bf16's numbers are 0.5 apart.
pub fn logits(gpu: &'static Gpu, head: Vocabulary, weights: &Weights, hidden: &Array) -> Result<Array> {
    let weight = weights.view(head.weight.padded());
    let logits = Array::blank(gpu, hidden.rows(), weight.rows(), Precision::F32)?;
    product(gpu, logits.view(), (hidden.view(), weight.transposed()), None, None)?;
    Ok(logits)
}

pub fn score(
    gpu: &'static Gpu,
    head: Vocabulary,
    logits: Array,
    targets: &[u32],
    wants_errors: bool,
) -> Result<(Array, Option<Array>)> {
    let log_probs = Array::blank(gpu, logits.rows(), 1, Precision::F32)?;
    let errors =
        wants_errors.then(|| Array::blank(gpu, logits.rows(), logits.cols(), gpu.precision)).transpose()?;
    let ((grid, logits), targets) = (by_row(head, &logits), gpu.upload(targets)?);
    launch!(
        gpu,
        PROGRAM,
        score,
        grid,
        log_probs.view(),
        errors.as_ref().map(Array::view),
        logits,
        &targets,
        head.sharpness()
    )?;
    Ok((log_probs, errors))
}

pub fn backward(
    gpu: &'static Gpu,
    head: Vocabulary,
    weights: &Weights,
    arrays: [&Array; 3],
    gradients: &mut Gradients,
) -> Result<Array> {
    let [hidden, errors, d_log_probs] = arrays.map(Array::view);
    let (rows, width) = (hidden.rows(), hidden.cols());
    let scaled = |input: View| {
        let out = Array::blank(gpu, rows, width, gpu.precision)?;
        launch!(
            gpu,
            PROGRAM,
            scale_rows,
            Grid::over(rows, width),
            out.view(),
            input,
            d_log_probs,
            -head.sharpness()
        )?;
        anyhow::Ok(out)
    };
    if let Some(d_weight) = gradients.view(head.weight.padded()) {
        product(gpu, d_weight, (errors.transposed(), scaled(hidden)?.view()), Some(d_weight), None)?;
    }
    let unscaled = Array::blank(gpu, rows, width, Precision::F32)?;
    product(gpu, unscaled.view(), (errors, weights.view(head.weight.padded())), None, None)?;
    scaled(unscaled.view())
}

pub fn sample(
    gpu: &'static Gpu,
    head: Vocabulary,
    logits: Array,
    filter: Filter,
    uniforms: &[f32],
) -> Result<Vec<Option<Draw>>> {
    let (results, (grid, logits)) =
        (Array::blank(gpu, logits.rows(), 5, Precision::F32)?, by_row(head, &logits));
    let (top_k, top_p) =
        (filter.top_k.unwrap_or(usize::MAX).min(logits.cols()), filter.top_p.unwrap_or(f32::INFINITY));
    launch!(
        gpu,
        PROGRAM,
        draw,
        grid,
        results.view(),
        logits,
        &gpu.upload(uniforms)?,
        head.sharpness(),
        top_k,
        top_p
    )?;
    // A vocabulary's ids are exact in f32.
    let draw = |&[token, log_prob, filtered_log_prob, kept, entropy]: &[f32; 5]| {
        let draw = Draw { token: token as u32, log_prob, filtered_log_prob, kept: kept as usize, entropy };
        log_prob.is_finite().then_some(draw)
    };
    Ok(results.to_vec()?.as_chunks().0.iter().map(draw).collect())
}

pub fn filtered_log_probs(
    gpu: &'static Gpu,
    head: Vocabulary,
    logits: Array,
    draws: &[Draw],
) -> Result<Vec<f32>> {
    let (results, (grid, logits)) =
        (Array::blank(gpu, logits.rows(), 1, Precision::F32)?, by_row(head, &logits));
    let drawn: Vec<_> = draws.iter().map(|draw| [draw.token, draw.kept as u32]).collect();
    launch!(
        gpu,
        PROGRAM,
        score_filtered,
        grid,
        results.view(),
        logits,
        &gpu.upload(&drawn)?,
        head.sharpness()
    )?;
    results.to_vec()
}

pub fn divergence(gpu: &'static Gpu, head: Vocabulary, ours: Array, theirs: Array) -> Result<Vec<f32>> {
    let (results, (grid, ours)) = (Array::blank(gpu, ours.rows(), 1, Precision::F32)?, by_row(head, &ours));
    launch!(gpu, PROGRAM, diverge, grid, results.view(), ours, by_row(head, &theirs).1, head.sharpness())?;
    results.to_vec()
}
