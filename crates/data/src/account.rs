//! What became of each row, and the closing account of it.

use std::collections::{BTreeMap, BTreeSet};

use rlhf_format::Counts;

use crate::destination::Destination;
use crate::layout::Layout;
use crate::recipe::Outcome;

const UNKNOWN: &str = "answer needs the unknown token";
const MOST_NAMED: usize = 20;

/// Of one source, or of all.
#[derive(Default)]
pub struct Account {
    pub counts: Counts,
    /// Held-out rows whose prompt is also trained on.
    pub overlap: u64,
    /// Columns of an input's first row that played no part.
    pub unused: BTreeSet<String>,
    layouts: BTreeMap<Layout, u64>,
    unknown_characters: BTreeSet<char>,
    /// Of the first row that was skipped for each reason.
    errors: BTreeMap<String, String>,
    notes: BTreeMap<&'static str, u64>,
}

impl Outcome {
    /// Why the row is not kept.
    pub fn reason(&self) -> Option<&'static str> {
        match self {
            Outcome::Kept(_) => None,
            Outcome::Dropped(reason) | Outcome::Skipped { reason, .. } => Some(reason),
            Outcome::Unknown(_) => Some(UNKNOWN),
        }
    }
}

impl Account {
    pub fn count(&mut self, outcome: Outcome) {
        self.counts.read += 1;
        if let Some(reason) = outcome.reason() {
            self.drop(reason, 1);
        }
        match outcome {
            Outcome::Dropped(_) => {}
            Outcome::Unknown(characters) => self.unknown_characters.extend(characters),
            Outcome::Skipped { reason, error } => _ = self.errors.entry(reason.into()).or_insert(error),
            Outcome::Kept(kept) => {
                add(&mut self.notes, kept.notes.into_iter().filter(|&(_, count)| count > 0));
                add(&mut self.layouts, kept.layout.map(|layout| (layout, 1)));
                add(&mut self.counts.shortened, kept.shortened.map(|flag| (flag.into(), 1)));
            }
        }
    }

    pub fn drop(&mut self, reason: &str, rows: u64) {
        add(&mut self.counts.dropped, (rows > 0).then(|| (reason.into(), rows)));
    }

    pub fn total<'a>(parts: impl IntoIterator<Item = &'a Self>) -> Self {
        let mut all = Self::default();
        for Self { counts, unused, layouts, unknown_characters, errors, notes, .. } in parts {
            all.counts.add(counts);
            add(&mut all.layouts, layouts.clone());
            add(&mut all.notes, notes.clone());
            all.unused.extend(unused.iter().cloned());
            all.unknown_characters.extend(unknown_characters);
            all.errors = errors.clone().into_iter().chain(all.errors).collect();
        }
        all
    }

    pub fn has_note(&self, note: &str) -> bool {
        self.notes.contains_key(note)
    }

    /// Why there is no row to write.
    pub fn explain_emptiness(&self) -> String {
        let dropped: Vec<_> =
            self.dropped().map(|(count, reason)| format!("{count} dropped: {reason}")).collect();
        if dropped.is_empty() { "it is empty".into() } else { dropped.join("; ") }
    }

    pub fn lines(&self, destination: &Destination) -> Vec<String> {
        let Counts { read, written, held_out, shortened, repeated, .. } = &self.counts;
        let mut entries = vec![
            (*read, "rows read".into()),
            (*written, format!("written to {}", destination.path.display())),
        ];
        entries
            .extend((*repeated > 0).then(|| (*repeated, "of those are copies, for a weight over 1".into())));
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
        let mut lines: Vec<_> =
            entries.iter().map(|(count, what)| format!("{count:>width$} {what}")).collect();
        lines.extend(self.layouts.iter().map(|(layout, rows)| match self.layouts.len() {
            1 => format!("layout: {layout}"),
            _ => format!("layout of {rows} rows: {layout}"),
        }));
        let unused = Vec::from_iter(self.unused.iter().take(MOST_NAMED).map(String::as_str));
        lines.extend((!unused.is_empty()).then(|| format!("columns not used: {}", unused.join(", "))));
        lines
    }

    fn dropped(&self) -> impl Iterator<Item = (u64, String)> {
        self.counts.dropped.iter().map(|(reason, &count)| {
            let named = self.unknown_characters.iter().take(MOST_NAMED).map(|c| format!(" {c}"));
            let told = match self.errors.get(reason) {
                Some(error) => format!("{reason}; the first is {error}"),
                None if reason == UNKNOWN => format!("{reason}, for{}", String::from_iter(named)),
                None => reason.clone(),
            };
            (count, told)
        })
    }
}

fn add<K: Ord>(counts: &mut BTreeMap<K, u64>, more: impl IntoIterator<Item = (K, u64)>) {
    more.into_iter().for_each(|(key, count)| *counts.entry(key).or_default() += count);
}
