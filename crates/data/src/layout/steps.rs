//! A prompt and its steps, with each step's verdict.

use anyhow::{Context, Result, bail, ensure};
use rlhf_format::IGNORE;
use rlhf_source::{Field, Record, Role, Value};

use super::Layout;
use super::doubt::Doubt;

const PROMPT: Role = Role::new("prompt", &["problem", "question", "input"]);
const COMPLETIONS: Role = Role::new("completions", &["steps"]);
const LABELS: Role = Role::new("labels", &["label", "step_labels"]);
const FIRST_ERROR: Role = Role::new("first_error", &["mistake_index", "first_error_index", "error_index"]);
pub const ROLES: &[Role] = &[PROMPT, COMPLETIONS, LABELS, FIRST_ERROR];
/// Where Math-Shepherd's `input` has this, its `label` has + or -.
const SHEPHERD_MARK: &str = "ки";

pub struct Solution {
    pub layout: Layout,
    pub prompt: String,
    /// Each with 1, 0 or [`IGNORE`].
    pub steps: Vec<(String, i32)>,
}

#[derive(Default)]
pub struct Steps {
    /// One number in `label` is the first wrong step's index, unless it says whether the whole is right.
    index: Doubt,
}

impl Steps {
    pub fn read(&self, record: &Record) -> Result<Solution> {
        let first_error = record.find_even_null(&FIRST_ERROR)?.filter(|_| record.named(&LABELS).is_none());
        let labels = record.find(&LABELS)?.filter(|_| record.named(&FIRST_ERROR).is_none());
        let prompt =
            || record.templated_prompt()?.map_or_else(|| anyhow::Ok(record.text(&PROMPT)?.into()), Ok);
        if let (None, Some(labels)) = (record.find_even_null(&COMPLETIONS)?, labels) {
            if let Some(steps) = labels.value.get("steps") {
                let question = record.require(&PROMPT)?;
                let prompt = match question.value.get("problem") {
                    Some(value) => Field { value, ..question }.text()?.into(),
                    None => prompt()?,
                };
                return Ok(Solution { layout: Layout("PRM800K", None), prompt, steps: rated_path(steps)? });
            }
            if let Some(marked) = record
                .find(&PROMPT)?
                .and_then(|field| field.value.as_str())
                .filter(|text| text.contains(SHEPHERD_MARK))
            {
                return shepherd(marked, &labels.text()?);
            }
        }
        let field = record.require(&COMPLETIONS)?;
        let texts = field.list("text", |step| step.as_text().map(String::from))?;
        let is_number = |field: &Field| field.value.as_number().is_some();
        let (kind, verdicts) = match (labels, first_error) {
            (Some(labels), Some(index)) if !index.value.is_null() || is_number(&labels) => bail!(
                "`{}` or `{}` could label the steps; say which with --column labels=NAME or --column first_error=NAME",
                labels.column,
                index.column
            ),
            (Some(index), None) if is_number(&index) => {
                if matches!(index.value.as_number(), Some(0.0 | 1.0)) {
                    self.index.raise()
                } else {
                    self.index.settle()
                }
                ("the first wrong step's index", up_to_error(index, texts.len())?)
            }
            (None, Some(index)) => ("the first wrong step's index", up_to_error(index, texts.len())?),
            _ => {
                let labels = record.require(&LABELS)?;
                let verdicts = labels.list("true or false (or 1 or 0, + or -)", label)?;
                let (steps, count) = (texts.len(), verdicts.len());
                ensure!(
                    steps == count,
                    "`{}` has {steps} steps and `{}` has {count} labels; they must match",
                    field.column,
                    labels.column
                );
                ("a list of labels", verdicts)
            }
        };
        Ok(Solution {
            layout: Layout("steps", Some(kind)),
            prompt: prompt()?,
            steps: texts.into_iter().zip(verdicts).collect(),
        })
    }

    pub fn end_input(&self) -> Result<()> {
        ensure!(
            !self.index.remains(),
            "each row has one label, always 0 or 1, which may judge the whole solution; if it is the first wrong step's index, say so with --column first_error=NAME"
        );
        Ok(())
    }
}

fn label(value: &Value) -> Option<i32> {
    value.as_verdict().map(i32::from).or((value.as_number() == Some(IGNORE.into())).then_some(IGNORE))
}

/// What follows the first wrong step has not been judged, and gets no verdict.
fn up_to_error(index: Field, steps: usize) -> Result<Vec<i32>> {
    match index.value.as_number() {
        None if index.value.is_blank() => Ok(vec![1; steps]),
        Some(-1.0) => Ok(vec![1; steps]),
        Some(at) if at.fract() == 0.0 && (0.0..steps as f64).contains(&at) => {
            Ok([vec![1; at as usize], vec![0]].concat())
        }
        _ => {
            Err(index.mismatch(&format!("the index from 0 of one of {steps} steps, or -1 or null for none")))
        }
    }
}

/// The steps that PRM800K's labeller went on from, and the wrong one at which they stopped.
fn rated_path(steps: &Value) -> Result<Vec<(String, i32)>> {
    let Value::List(steps) = steps else {
        bail!("`label.steps` is {}, and must be a list", steps.describe())
    };
    let rating = |candidate: &Value| candidate.get("rating").and_then(Value::as_number);
    let mut path = Vec::new();
    for step in steps {
        let candidates = if let Some(Value::List(all)) = step.get("completions") { &all[..] } else { &[] };
        let chosen = step.get("chosen_completion").map(|index| {
            let at = index.as_number().filter(|at| *at >= 0.0);
            at.and_then(|at| candidates.get(at as usize))
                .context("a step's `chosen_completion` is none of its `completions`")
        });
        let (chosen, written) = (chosen.transpose()?, step.get("human_completion"));
        let last =
            || candidates.iter().find(|candidate| rating(candidate) == Some(-1.0)).or(candidates.first());
        let Some(taken) = chosen.or(written).or_else(last) else { break };
        let text = taken.get("text").unwrap_or(taken).as_text().context("a step has no `text`")?;
        // A neutral step is not wrong.
        let verdict = if chosen.is_none() && written.is_some() {
            1
        } else {
            rating(taken).map_or(IGNORE, |rating| (rating >= 0.0).into())
        };
        path.push((text.into(), verdict));
        if chosen.or(written).is_none() {
            break;
        }
    }
    Ok(path)
}

fn shepherd(marked: &str, labelled: &str) -> Result<Solution> {
    let start = marked.find("Step 1:").context("it has Math-Shepherd's step marks and no `Step 1:`")?;
    let prompt = marked[..start].trim_end();
    let mut labelled = labelled.get(prompt.len()..).unwrap_or_default().split('\n');
    let (mut steps, mut step) = (Vec::new(), String::new());
    for line in marked[prompt.len()..].split('\n') {
        let sign = labelled.next().and_then(|line| line.trim_end().chars().last());
        let Some(text) = line.trim_end().strip_suffix(SHEPHERD_MARK) else {
            step.extend([line, "\n"]);
            continue;
        };
        ensure!(
            matches!(sign, Some('+' | '-')),
            "its label has no + or - where step {} ends",
            steps.len() + 1
        );
        steps.push((std::mem::take(&mut step) + text.trim_end(), (sign == Some('+')).into()));
    }
    Ok(Solution { layout: Layout("Math-Shepherd", None), prompt: prompt.into(), steps })
}
