//! One row, as the loss sees it.

use std::fmt::Write;

use anstyle::{AnsiColor, Style};
use rlhf_format::{IGNORE, Kind, Row, printable};
use rlhf_text::Tokenizer;
use serde::Serialize;

const LEARNED: Style = AnsiColor::Green.on_default();
const WRONG: Style = AnsiColor::Red.on_default();
const MARKS: [char; 2] = ['⟦', '⟧'];

#[derive(Serialize)]
pub struct View {
    row: u64,
    kind: Kind,
    parts: Vec<Part>,
    #[serde(skip_serializing_if = "Option::is_none")]
    target: Option<String>,
}

#[derive(Serialize)]
struct Part {
    name: &'static str,
    ids: Vec<u32>,
    runs: Vec<Run>,
}

/// Tokens that follow one another and are alike. A special token or a step's label stands alone.
#[derive(Serialize)]
struct Run {
    text: String,
    tokens: usize,
    learned: bool,
    special: bool,
    /// A step's.
    #[serde(skip_serializing_if = "Option::is_none")]
    label: Option<i32>,
}

impl View {
    pub fn new(row: &Row, number: u64, kind: Kind, tokenizer: &Tokenizer) -> Self {
        let whole = |name, ids: &[u32], is_learned| {
            Part::new(name, ids, &vec![if is_learned { 1 } else { IGNORE }; ids.len()], false, tokenizer)
        };
        let (parts, target) = match row {
            Row::Prompt(row) => (vec![whole("prompt", &row.prompt_ids, false)], row.target.clone()),
            Row::Preference(row) => (
                vec![
                    whole("prompt", &row.prompt_ids, false),
                    whole("chosen", &row.chosen_ids, true),
                    whole("rejected", &row.rejected_ids, true),
                ],
                None,
            ),
            Row::Labelled(row) => (
                vec![Part::new("input", &row.input_ids, &row.labels, kind == Kind::Stepwise, tokenizer)],
                None,
            ),
        };
        Self { row: number, kind, parts, target }
    }

    pub fn show(&self, has_colour: bool) -> String {
        let legend = if has_colour {
            "learned tokens are coloured, and special ones bold"
        } else {
            "learned tokens stand between ⟦ and ⟧"
        };
        let mut out = format!("row {}; {legend}\n", self.row);
        for Part { name, ids, runs } in &self.parts {
            let _ = write!(out, "\n{name}, {} tokens:\n", ids.len());
            for together in runs.chunk_by(|a, b| a.learned == b.learned && b.label.is_none()) {
                let is_marked = together[0].learned && !has_colour;
                out.extend(is_marked.then_some(MARKS[0]));
                together.iter().for_each(|run| run.show(has_colour, &mut out));
                out.extend(is_marked.then_some(MARKS[1]));
                out.extend(together[0].label.filter(|_| together[0].text.ends_with('\n')).map(|_| '\n'));
            }
            out.push('\n');
        }
        self.target.iter().for_each(|target| out += &format!("\ntarget: {}\n", printable(target)));
        out
    }
}

impl Part {
    fn new(name: &'static str, ids: &[u32], labels: &[i32], are_steps: bool, tokenizer: &Tokenizer) -> Self {
        let tokens: Vec<_> =
            ids.iter().zip(labels).map(|(&id, &label)| (id, label, tokenizer.is_added(id))).collect();
        let is_alike = |a: &(u32, i32, bool), b: &(u32, i32, bool)| {
            !a.2 && !b.2 && (a.1 == IGNORE) == (b.1 == IGNORE) && (a.1 == IGNORE || !are_steps)
        };
        let run = |tokens: &[(u32, i32, bool)]| {
            let bytes: Vec<u8> = tokens.iter().flat_map(|token| tokenizer.piece(token.0)).copied().collect();
            let (_, label, special) = tokens[0];
            let learned = label != IGNORE;
            Run {
                text: String::from_utf8_lossy(&bytes).into(),
                tokens: tokens.len(),
                learned,
                special,
                label: (learned && are_steps).then_some(label),
            }
        };
        Self { name, ids: ids.into(), runs: tokens.chunk_by(is_alike).map(run).collect() }
    }
}

impl Run {
    fn show(&self, has_colour: bool, out: &mut String) {
        let mut style = match (self.learned, self.label) {
            (true, Some(0)) => WRONG,
            (true, _) => LEARNED,
            (false, _) => Style::new(),
        };
        style = if !has_colour {
            Style::new()
        } else if self.special {
            style.bold()
        } else {
            style
        };
        // The data's own brackets must not pass for ours.
        let line = |line| {
            MARKS
                .iter()
                .fold(printable(line), |line, mark| line.replace(*mark, &mark.escape_unicode().to_string()))
        };
        let lines: Vec<_> = self.text.split('\n').map(line).collect();
        let text = match self.label {
            Some(label) => format!("{} {}", lines.join("↵"), if label == 0 { "✗" } else { "✓" }),
            None => lines.join("↵\n"),
        };
        let _ = write!(out, "{style}{text}{style:#}");
    }
}
