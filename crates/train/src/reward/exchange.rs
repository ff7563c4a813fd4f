//! A prompt with its response, as the text that rewards read.

use anyhow::{Context, Result};
use rlhf_format::PromptRow;

use crate::job::Job;

#[derive(Clone)]
pub struct Exchange<'a> {
    pub row: &'a PromptRow,
    /// The row's own text if it has any, which a tokenizer may not be able to give back.
    pub prompt: String,
    /// The response as it was drawn or stored.
    pub ids: Vec<u32>,
    /// Without its end token.
    pub response: String,
    /// Both as the model saw and wrote them, without a control token.
    pub text: String,
    pub finished: bool,
    /// The prompt's place in the batch.
    pub group: usize,
}

impl<'a> Exchange<'a> {
    /// Each row in turn has `group_size` of the `responses`, which are ids and whether they finished.
    pub fn all<'b>(
        job: &Job,
        (rows, group_size): (&'a [PromptRow], usize),
        responses: impl Iterator<Item = (&'b [u32], bool)>,
    ) -> Result<Vec<Self>> {
        let decode = |ids: &[u32]| job.tokenizer.decode(ids);
        let exchange = |(place, (ids, finished)): (usize, (&[u32], bool))| {
            let (group, row) = (place / group_size, &rows[place / group_size]);
            let opening = &row.prompt_ids[usize::from(job.data.has_control())..];
            // A chat template may write more after the end of an answer.
            let end = ids.iter().rposition(|id| finished && job.stops.contains(id));
            let (whole, ids) = (ids, &ids[..end.unwrap_or(ids.len())]);
            let response = decode(ids)?;
            let text = match job.model.start_token() {
                Some(_) => spaced(decode(opening)?, &response),
                // Decoded together, because one character may span the seam.
                None => decode(&[opening, ids].concat())?,
            };
            let prompt = row.prompt.clone().map_or_else(|| decode(&row.prompt_ids), Ok)?;
            Ok(Self { row, prompt, ids: whole.into(), response, text, finished, group })
        };
        responses.enumerate().map(exchange).collect()
    }

    /// The token that completes so many bytes of the response, or the last if it has fewer.
    pub(super) fn token_ending(&self, job: &Job, bytes: usize) -> usize {
        let last = self.ids.len() - 1;
        let Some(start) = self.response.get(..bytes) else { return last };
        let has_it =
            |token| job.tokenizer.decode(&self.ids[..=token]).is_ok_and(|text| text.starts_with(start));
        Vec::from_iter(0..last).partition_point(|&token| !has_it(token))
    }

    pub(super) fn target(&self) -> Result<&'a str> {
        let target = self.row.target.as_deref().filter(|target| !target.trim().is_empty());
        target.with_context(|| format!("the row whose prompt is \"{}\" has no target", excerpt(&self.prompt)))
    }
}

/// An encoder-decoder's response is a text of its own, whose tokenizer drops a leading space.
fn spaced(first: String, second: &str) -> String {
    let is_word = |character: char| !character.is_whitespace();
    let space = if first.ends_with(is_word) && second.starts_with(is_word) { " " } else { "" };
    first + space + second
}

/// The start of a text, for a message.
pub fn excerpt(text: &str) -> String {
    rlhf_format::printable(&crate::progress::shortened(text.trim()))
}
