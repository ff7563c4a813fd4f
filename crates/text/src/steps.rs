//! A solution's steps as a process-reward model reads them, in training and in scoring alike.

use anyhow::{Result, ensure};

use crate::Tokenizer;

/// The beginning-of-text token if there is one, the prompt, then each step and the separator, all tokenized apart.
pub struct StepLayout {
    separator: Vec<u32>,
}

impl StepLayout {
    pub fn new(tokenizer: &Tokenizer, text: &str) -> Result<Self> {
        let separator = tokenizer.encode(text)?;
        let is_unknown = !tokenizer.unknown_characters(text, &separator)?.is_empty();
        let fault = if is_unknown { "the unknown token" } else { "nothing" };
        ensure!(!separator.is_empty() && !is_unknown, "{text:?} encodes to {fault} with this tokenizer");
        Ok(Self { separator })
    }

    pub fn opening(&self, tokenizer: &Tokenizer, prompt: &str) -> Result<Vec<u32>> {
        let mut ids = tokenizer.encode(prompt)?;
        if let Some(bos) = tokenizer.special().bos.filter(|bos| ids.first() != Some(bos)) {
            ids.insert(0, bos);
        }
        Ok(ids)
    }

    /// The step is judged at the last of the ids that this adds.
    pub fn push(&self, tokenizer: &Tokenizer, ids: &mut Vec<u32>, step: &str) -> Result<()> {
        ids.extend(tokenizer.encode(step)?);
        ids.extend(&self.separator);
        Ok(())
    }
}
