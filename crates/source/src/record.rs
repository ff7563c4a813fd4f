//! One row of an input, and its columns by the roles that they play.

use std::borrow::Cow;
use std::cell::Cell;

use anyhow::{Error, Result, anyhow, bail};

use crate::selection::is_same_name;
use crate::value::{self, Members};
use crate::{Field, Role, Selection, Value};

const MOST_COLUMNS_NAMED: usize = 30;

pub struct Record<'a> {
    members: Members<'a>,
    selection: &'a Selection,
    /// A bit for each of the first columns, set once it has been asked for.
    used: Cell<u128>,
}

impl<'a> Record<'a> {
    pub(crate) fn new(members: Members<'a>, selection: &'a Selection) -> Self {
        selection.mark_seen(|name| members.iter().any(|(column, _)| is_same_name(column, name)));
        Self { members, selection, used: Cell::new(0) }
    }

    /// The column of this name, or else the one that differs from it only in letter case and spacing.
    pub fn column(&self, name: &str) -> Result<Option<Field<'_>>> {
        Ok(self.position(name)?.map(|index| self.field(index)))
    }

    /// Like [`Self::column`], without counting as a use of it.
    pub fn peek(&self, name: &str) -> Option<&Value<'a>> {
        self.position(name).ok()?.map(|index| &self.members[index].1)
    }

    /// The column that the user named for a role, unless that leaves it unfilled.
    pub fn named(&self, role: &Role) -> Option<&'a str> {
        self.selection.named(role).filter(|name| !name.is_empty())
    }

    /// Whether the user has said that no column plays a role.
    pub fn is_unfilled(&self, role: &Role) -> bool {
        self.selection.named(role) == Some("")
    }

    /// The column that plays `role`, unless its value is missing.
    pub fn find(&self, role: &Role) -> Result<Option<Field<'_>>> {
        Ok(self.find_even_null(role)?.filter(|field| !field.value.is_missing()))
    }

    pub fn find_even_null(&self, role: &Role) -> Result<Option<Field<'_>>> {
        match self.selection.named(role) {
            Some("") => return Ok(None),
            Some(name) => return self.column(name)?.map(Some).ok_or_else(|| self.missing(name, role)),
            None => {}
        }
        let (mut found, mut null) = (None, None);
        for name in [&role.name].into_iter().chain(role.other_names) {
            let Some(index) = self.position(name)?.filter(|_| !self.selection.is_taken(name)) else {
                continue;
            };
            if self.members[index].1.is_missing() {
                null = null.or(Some(index));
            } else if *name == role.name {
                return Ok(Some(self.field(index)));
            } else if let Some(earlier) = found.replace(index) {
                let [first, second] = [earlier, index].map(|index| &self.members[index].0);
                bail!("`{first}` or `{second}` could be the {0}; name one with --column {0}=NAME", role.name);
            }
        }
        Ok(found.or(null).map(|index| self.field(index)))
    }

    /// The column that plays `role`, which may be null.
    pub fn require(&self, role: &Role) -> Result<Field<'_>> {
        self.find_even_null(role)?.ok_or_else(|| self.missing(role.name, role))
    }

    pub fn text(&self, role: &Role) -> Result<Cow<'_, str>> {
        self.require(role)?.text()
    }

    /// What `--prompt-template` makes of this row, if it was given.
    pub fn templated_prompt(&self) -> Result<Option<String>> {
        self.selection.template.as_ref().map(|template| template.fill(self)).transpose()
    }

    /// Says that there is no column `name`, and how to name the right one.
    pub fn missing(&self, name: &str, role: &Role) -> Error {
        let present = self.column_names();
        anyhow!(
            "it has no column `{name}` (it has {present}); name the right one with --column {}=NAME",
            role.name
        )
    }

    pub fn column_names(&self) -> String {
        let names = self.members.iter().take(MOST_COLUMNS_NAMED).map(|(name, _)| format!("`{name}`"));
        if self.members.is_empty() { "none".into() } else { Vec::from_iter(names).join(", ") }
    }

    /// The columns that nothing has asked for.
    pub fn unused(&self) -> impl Iterator<Item = &str> {
        let is_unused = |(index, _): &(u32, _)| self.used.get() >> index & 1 == 0;
        (0..u128::BITS).zip(&self.members).filter(is_unused).map(|(_, (name, _))| name.as_ref())
    }

    pub fn to_json(&self) -> serde_json::Value {
        value::object(&self.members)
    }

    fn field(&self, index: usize) -> Field<'_> {
        self.used.update(|used| used | 1u128.unbounded_shl(index as u32));
        let (column, value) = &self.members[index];
        Field { column, value }
    }

    fn position(&self, name: &str) -> Result<Option<usize>> {
        if let Some(exact) = self.members.iter().rposition(|(column, _)| column == name) {
            return Ok(Some(exact));
        }
        let mut alike = self.members.iter().enumerate().filter(|(_, (column, _))| is_same_name(column, name));
        match (alike.next(), alike.next()) {
            (Some((_, (first, _))), Some((_, (second, _)))) => {
                bail!("`{first}` or `{second}` could be the column `{name}`; name one with --column")
            }
            (only, _) => Ok(only.map(|(index, _)| index)),
        }
    }
}
