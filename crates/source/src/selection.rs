//! The columns to read from an input, and the rows to keep.

use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Result, bail};
use rlhf_format::UsageError;

use crate::filter::Filter;
use crate::template::Template;

/// A part that a column can play.
#[derive(Clone, Copy)]
pub struct Role {
    /// What `--column` calls it. A column of this name outranks those of the other names.
    pub name: &'static str,
    pub other_names: &'static [&'static str],
}

impl Role {
    pub const fn new(name: &'static str, other_names: &'static [&'static str]) -> Self {
        Self { name, other_names }
    }
}

#[derive(Clone, Default)]
pub struct Request<'a> {
    pub roles: &'a [Role],
    /// Roles with the columns that the user named for them. An empty name leaves the role unfilled.
    pub named: &'a [(String, String)],
    /// SQL.
    pub condition: Option<&'a str>,
    pub prompt_template: Option<&'a str>,
    /// Further columns, each with the flag that names it. A row may lack one, but some row must have it.
    pub others: Vec<(String, &'static str)>,
    /// Also the columns that nothing names.
    pub reads_all: bool,
}

pub struct Selection {
    named: Vec<(&'static str, String)>,
    /// Every name that a column of use may have.
    wanted: Vec<String>,
    pub(crate) reads_all: bool,
    pub(crate) filter: Option<Filter>,
    pub(crate) template: Option<Template>,
    /// Each with its flag, and whether a row has had it.
    others: Vec<(String, &'static str, AtomicBool)>,
}

impl Selection {
    pub fn new(request: Request) -> Result<Self> {
        let Request { roles, condition, mut others, reads_all, .. } = request;
        let mut named = Vec::new();
        for (typed, column) in request.named {
            let Some(role) = roles.iter().find(|role| is_same_name(role.name, typed)) else {
                let names = Vec::from_iter(roles.iter().map(|role| role.name)).join(", ");
                bail!(UsageError(format!("--column {typed}: this command's roles are {names}")));
            };
            named.push((role.name, column.clone()));
        }
        let filter = condition.map(Filter::new).transpose()?;
        others.extend(filter.iter().flat_map(|filter| &filter.columns).map(|name| (name.clone(), "--where")));
        let template = request.prompt_template.map(Template::new).transpose()?;
        let in_template = template.iter().flat_map(|template| &template.parts);
        others.extend(in_template.map(|(_, name)| (name.clone(), "--prompt-template")));
        let usual = roles.iter().flat_map(|role| role.other_names.iter().chain([&role.name]).copied());
        let given = named.iter().flat_map(|(_, name)| name.split(',').chain([name.as_str()]));
        let wanted = usual.chain(given).chain(others.iter().map(|(name, _)| name.as_str()));
        let wanted = wanted.filter(|name| !name.is_empty()).map(String::from).collect();
        let others = others.into_iter().map(|(name, flag)| (name, flag, AtomicBool::new(false))).collect();
        Ok(Self { named, wanted, reads_all, filter, template, others })
    }

    /// Fails if no row visited so far had a column that a flag names.
    pub fn check_named_columns(&self) -> Result<()> {
        match self.others.iter().find(|(_, _, seen)| !seen.load(Ordering::Relaxed)) {
            Some((column, flag, _)) => bail!("no row has the column `{column}`, which {flag} names"),
            None => Ok(()),
        }
    }

    pub(crate) fn named(&self, role: &Role) -> Option<&str> {
        self.named.iter().rfind(|(name, _)| *name == role.name).map(|(_, column)| column.as_str())
    }

    /// Whether the user gave this column a role.
    pub(crate) fn is_taken(&self, column: &str) -> bool {
        self.named.iter().any(|(_, name)| is_same_name(name, column))
    }

    pub(crate) fn wants(&self, column: &str) -> bool {
        self.wanted.iter().any(|name| is_same_name(name, column))
    }

    pub(crate) fn mark_seen(&self, has: impl Fn(&str) -> bool) {
        for (name, _, seen) in &self.others {
            // Writing only once keeps the threads from fighting over a cache line.
            if !seen.load(Ordering::Relaxed) && has(name) {
                seen.store(true, Ordering::Relaxed);
            }
        }
    }
}

/// Letter case, spaces, hyphens and underscores aside.
pub(crate) fn is_same_name(first: &str, second: &str) -> bool {
    fn plain(name: &str) -> impl Iterator<Item = char> {
        let letters = name.chars().filter(|&c| !(c.is_whitespace() || matches!(c, '_' | '-' | '\u{feff}')));
        letters.flat_map(char::to_lowercase)
    }
    // Most names differ in their first letter, which is quick to see.
    match (first.bytes().next(), second.bytes().next()) {
        (Some(a), Some(b)) if a.is_ascii_alphabetic() && b.is_ascii_alphabetic() && (a ^ b) & 31 != 0 => {
            false
        }
        _ => plain(first).eq(plain(second)),
    }
}
