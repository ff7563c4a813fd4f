//! One row of each kind.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// The label of a position that the loss does not see.
pub const IGNORE: i32 = -100;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Row {
    Prompt(PromptRow),
    Preference(PreferenceRow),
    /// A stepwise or an sft row.
    Labelled(LabelledRow),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PromptRow {
    pub prompt: Option<String>,
    pub prompt_ids: Vec<u32>,
    pub target: Option<String>,
    /// Empty unless the file is read [with its other columns](crate::PreparedFile::with_other_columns).
    pub other_columns: Map<String, Value>,
}

/// The answers do not repeat the prompt.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PreferenceRow {
    pub prompt_ids: Vec<u32>,
    pub chosen_ids: Vec<u32>,
    pub rejected_ids: Vec<u32>,
}

/// One label for each id, not shifted.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LabelledRow {
    pub input_ids: Vec<u32>,
    pub labels: Vec<i32>,
}

impl LabelledRow {
    /// Each label with its place.
    pub fn labelled(&self) -> impl DoubleEndedIterator<Item = (usize, u32)> {
        let labelled = self.labels.iter().enumerate().filter(|(_, label)| **label != IGNORE);
        labelled.map(|(place, label)| (place, label.cast_unsigned()))
    }

    /// A demonstration's prompt, of at least one token, and its answer: the last stretch of it that is learned.
    pub fn last_exchange(&self) -> (&[u32], &[u32]) {
        let end = self.labelled().next_back().map_or(1, |(last, _)| last + 1);
        let start =
            self.labels[..end].iter().rposition(|&label| label == IGNORE).map_or(1, |before| before + 1);
        self.input_ids[..end].split_at(start)
    }
}

impl Row {
    /// The positions that a model needs for this row: for a preference, the prompt and the longer answer.
    pub fn length(&self) -> usize {
        let [first, chosen, rejected] = self.ids();
        first.len() + chosen.len().max(rejected.len())
    }

    /// The row's lists of ids in column order, with empty ones to make up three.
    pub fn ids(&self) -> [&[u32]; 3] {
        match self {
            Row::Prompt(row) => [&row.prompt_ids, &[], &[]],
            Row::Preference(row) => [&row.prompt_ids, &row.chosen_ids, &row.rejected_ids],
            Row::Labelled(row) => [&row.input_ids, &[], &[]],
        }
    }
}

macro_rules! from_row {
    ($variant:ident, $inner:ty) => {
        impl TryFrom<Row> for $inner {
            type Error = Row;

            fn try_from(row: Row) -> Result<Self, Row> {
                if let Row::$variant(inner) = row { Ok(inner) } else { Err(row) }
            }
        }
    };
}
from_row!(Prompt, PromptRow);
from_row!(Preference, PreferenceRow);
from_row!(Labelled, LabelledRow);

/// What a model must offer to take every row of a file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Survey {
    /// The greatest [`Row::length`].
    pub longest_row: usize,
    /// The first row of that length, from 0. Messages count rows from 1.
    pub longest_row_index: u64,
    pub largest_id: u32,
}

impl Survey {
    pub(crate) fn of(row: &Row) -> Self {
        let largest = |ids: &[u32]| ids.iter().fold(0, |largest, &id| largest.max(id));
        let mut largest_id = largest(&row.ids().map(largest));
        if let Row::Labelled(row) = row {
            // An sft label is a token id too.
            largest_id = largest_id.max(row.labels.iter().fold(0, |a, &b| a.max(b)).cast_unsigned());
        }
        Self { longest_row: row.length(), longest_row_index: 0, largest_id }
    }

    /// Takes in the survey of the rows that start at `first_row`.
    pub(crate) fn include(&mut self, first_row: u64, later: Self) {
        if later.longest_row > self.longest_row {
            self.longest_row = later.longest_row;
            self.longest_row_index = first_row + later.longest_row_index;
        }
        self.largest_id = self.largest_id.max(later.largest_id);
    }
}
