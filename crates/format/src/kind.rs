//! The kinds of prepared file and their columns.

use std::fmt;

use arrow::datatypes::{DataType, Field, Schema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// What a file's rows are, which decides its columns and the methods that can train on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    /// Prompts for a model to continue.
    Prompts,
    /// A prompt with a chosen and a rejected answer.
    Preference,
    /// Steps with a label each.
    Stepwise,
    /// Demonstrations.
    Sft,
}

impl Kind {
    pub const ALL: [Kind; 4] = [Kind::Prompts, Kind::Preference, Kind::Stepwise, Kind::Sft];

    /// Every column of this kind, in order. A nullable column is left out of a file that has no use for it.
    pub fn schema(self) -> Schema {
        let ids = |name| Field::new(name, DataType::new_list(DataType::Int32, true), false);
        let text = |name, nullable| Field::new(name, DataType::Utf8, nullable);
        Schema::new(match self {
            Kind::Prompts => vec![text("prompt", false), ids("prompt_ids"), text("target", true)],
            Kind::Preference => vec![ids("prompt_ids"), ids("chosen_ids"), ids("rejected_ids")],
            Kind::Stepwise => vec![ids("input_ids"), ids("labels"), ids("attention_mask")],
            Kind::Sft => vec![ids("input_ids"), ids("labels")],
        })
    }

    /// Whether a column is one of those that [`Self::schema`] or the reader gives a meaning.
    pub(crate) fn knows(self, column: &str) -> bool {
        self.required_columns().contains(&column) || self.optional_columns().contains(&column)
    }

    /// The columns that a file from any writer must have.
    pub(crate) fn required_columns(self) -> &'static [&'static str] {
        match self {
            Kind::Prompts => &["prompt_ids"],
            Kind::Preference => &["prompt_ids", "chosen_ids", "rejected_ids"],
            Kind::Stepwise | Kind::Sft => &["input_ids", "labels"],
        }
    }

    /// The columns that are read when they are there.
    pub(crate) fn optional_columns(self) -> &'static [&'static str] {
        match self {
            Kind::Prompts => &["prompt", "target", "attention_mask"],
            Kind::Preference => &[],
            Kind::Stepwise | Kind::Sft => &["attention_mask"],
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}
