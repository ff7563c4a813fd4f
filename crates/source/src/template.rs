//! `--prompt-template`: text with columns in braces.

use anyhow::{Context, Result, bail};
use rlhf_format::UsageError;

use crate::Record;

pub struct Template {
    /// Each column with the text before it.
    pub parts: Vec<(String, String)>,
    ending: String,
}

impl Template {
    pub fn new(source: &str) -> Result<Self> {
        let (mut parts, mut text, mut rest) = (Vec::new(), String::new(), source);
        while let Some(at) = rest.find(['{', '}']) {
            text.push_str(&rest[..at]);
            rest = &rest[at..];
            if rest.starts_with("{{") || rest.starts_with("}}") {
                text.push_str(&rest[..1]);
                rest = &rest[2..];
                continue;
            }
            match rest.strip_prefix('{').and_then(|inside| inside.split_once('}')) {
                Some((column, after)) if !column.is_empty() && !column.contains('{') => {
                    parts.push((std::mem::take(&mut text), column.to_owned()));
                    rest = after;
                }
                _ => bail!(UsageError(
                    "--prompt-template has a brace without a column; write {{ or }} for a brace itself"
                        .into()
                )),
            }
        }
        if parts.is_empty() {
            bail!(UsageError(
                "--prompt-template names no column; put one in single braces, as in {question}".into()
            ));
        }
        Ok(Self { parts, ending: text + rest })
    }

    pub fn fill(&self, record: &Record) -> Result<String> {
        let mut filled = String::new();
        for (before, name) in &self.parts {
            let field = record.column(name)?.with_context(|| {
                format!(
                    "it has no column `{name}`, which --prompt-template names (it has {})",
                    record.column_names()
                )
            })?;
            filled.extend([before.as_str(), &field.text()?]);
        }
        Ok(filled + &self.ending)
    }
}
