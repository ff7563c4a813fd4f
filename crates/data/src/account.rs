//! What became of each row, and the closing account of it.

use std::collections::{BTreeMap, BTreeSet};

use rlhf_format::{Counts, shell_word};

use crate::destination::Destination;
use crate::recipe::Outcome;

const UNKNOWN: &str = "answer needs the unknown token";
const MOST_CHARACTERS_NAMED: usize = 20;

#[derive(Default)]
pub struct Account {
    pub counts: Counts,
    /// Held-out rows whose prompt is also trained on.
    pub overlap: u64,
    unknown_characters: BTreeSet<char>,
    notes: BTreeMap<&'static str, u64>,
}

impl Account {
    /// `None` is a row that `--where` rejected.
    pub fn count(&mut self, outcome: Option<Outcome>) {
        self.counts.read += 1;
        let (tally, reason) = match outcome {
            None => (&mut self.counts.dropped, "rejected by --where"),
            Some(Outcome::Dropped(reason)) => (&mut self.counts.dropped, reason),
            Some(Outcome::Unknown(characters)) => {
                self.unknown_characters.extend(characters);
                (&mut self.counts.dropped, UNKNOWN)
            }
            Some(Outcome::Kept(kept)) => {
                if let Some((note, count)) = kept.noted {
                    *self.notes.entry(note).or_default() += count;
                }
                let Some(flag) = kept.shortened else { return };
                (&mut self.counts.shortened, flag)
            }
        };
        *tally.entry(reason.into()).or_default() += 1;
    }

    /// Why there is no row to write.
    pub fn explain_emptiness(&self) -> String {
        let dropped: Vec<_> =
            self.dropped().map(|(count, reason)| format!("{count} dropped: {reason}")).collect();
        if dropped.is_empty() { "it is empty".into() } else { dropped.join("; ") }
    }

    pub fn lines(&self, destination: &Destination) -> Vec<String> {
        let Counts { read, written, held_out, shortened, .. } = &self.counts;
        let path = destination.path.display().to_string();
        let mut entries = vec![(*read, "rows read".into()), (*written, format!("written to {path}"))];
        entries.push(match held_out {
            0 => (0, "held out".into()),
            _ => (*held_out, format!("held out in {}", destination.sibling.display())),
        });
        entries.extend(
            (self.overlap > 0)
                .then(|| (self.overlap, "of those overlap: their prompt is in training too".into())),
        );
        entries.extend(self.dropped().map(|(count, reason)| (count, format!("dropped: {reason}"))));
        entries.extend(shortened.iter().map(|(flag, count)| (*count, format!("shortened: cut by {flag}"))));
        entries.extend(self.notes.iter().map(|(note, count)| (*count, note.to_string())));

        let width = entries.iter().map(|(count, _)| count.to_string().len()).max().unwrap_or(0);
        let lines = entries.iter().map(|(count, what)| format!("{count:>width$} {what}"));
        lines.chain([format!("next: rlhf-train --data {}", shell_word(&path))]).collect()
    }

    fn dropped(&self) -> impl Iterator<Item = (u64, String)> {
        self.counts.dropped.iter().map(|(reason, &count)| {
            let named = self.unknown_characters.iter().take(MOST_CHARACTERS_NAMED).map(|c| format!(" {c}"));
            (
                count,
                if reason == UNKNOWN {
                    format!("{reason}, for{}", String::from_iter(named))
                } else {
                    reason.clone()
                },
            )
        })
    }
}
