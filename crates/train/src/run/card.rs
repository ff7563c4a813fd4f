//! The model card. It gets published with the model, so it names no folder, command or server.

use std::path::Path;

use anyhow::Result;
use serde_json::json;

use crate::job::Job;
use crate::settings::{last_name, make_public};

pub fn text(job: &Job, step: usize, library: &str) -> Result<String> {
    let (method, base) = (job.settings.method(), job.repo.name());
    let base_line =
        if Path::new(base).is_absolute() { String::new() } else { format!("base_model: {}\n", json!(base)) };
    let data = match job.data.file.manifest() {
        Some(manifest) => {
            let source = Vec::from_iter(
                manifest
                    .source
                    .split(", ")
                    .map(|name| if name.starts_with("hf://") { name } else { last_name(name) }),
            )
            .join(", ");
            let mut options = manifest.recipe.options.clone();
            options.retain(|name, _| {
                !["eval_input", "decontaminate", "system", "where"].contains(&name.as_str())
            });
            json!({ "kind": manifest.kind, "source": source, "recipe": manifest.recipe.name, "options": options, "counts": manifest.counts })
        }
        None => json!({ "rows": job.data.rows() }),
    };
    let mut settings = job.settings.to_table()?;
    make_public(&mut settings);
    Ok(format!(
        "---\nlibrary_name: {library}\n{base_line}tags:\n- rlhf-kit\n- {method}\n---\n\n\
         # Model card\n\nTrained by `{method}` for {step} steps with rlhf-kit {}.\n\n## Data\n\n{}\n## Settings\n\n{}",
        env!("CARGO_PKG_VERSION"),
        verbatim(&format!("{data:#}")),
        verbatim(&toml::to_string(&settings)?),
    ))
}

/// An indented block, which no text inside it can end.
fn verbatim(text: &str) -> String {
    text.split(['\n', '\r']).map(|line| format!("    {line}").trim_end().to_owned() + "\n").collect()
}
