//! report.html: one page that needs nothing beside it, of one run or of several side by side.

mod chart;
mod history;

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::Parser;
use indicatif::HumanDuration;
use minijinja::value::Serde;
use minijinja::{Environment, context};
use rlhf_format::say;
use serde_json::json;

pub use self::history::{History, Shown, curve_points, json_lines};
use crate::progress::number;
use crate::run::replace;
use crate::settings::make_public;

const NAME: &str = "report.html";
/// How every page begins, by which an earlier one is known.
const OPENING: &str = "<!doctype html>\n<html lang=\"en\" data-by=\"rlhf-train\">";
const REFRESH: Duration = Duration::from_secs(15);

/// Writes one page that compares runs
#[derive(Parser)]
#[command(name = "report")]
pub struct Compare {
    /// The runs' folders
    #[arg(required = true, value_name = "RUN")]
    runs: Vec<PathBuf>,
    /// The page to write
    #[arg(long, value_name = "FILE", default_value = NAME)]
    out: PathBuf,
    /// Overwrite a file that is not a report
    #[arg(long)]
    force: bool,
}

impl Compare {
    pub fn run(self) -> Result<()> {
        let is_free = !self.out.exists()
            || std::fs::read(&self.out).is_ok_and(|page| page.starts_with(OPENING.as_bytes()));
        ensure!(
            is_free || self.force,
            "{} is not a report; choose another --out, or add --force to replace it",
            self.out.display()
        );
        replace(&self.out, page(&self.runs, false)?.as_bytes())?;
        say(&format!("report: {}", self.out.display()));
        Ok(())
    }
}

/// The page of a run that is under way.
pub struct Live {
    run: PathBuf,
    due: Instant,
    has_failed: bool,
}

impl Live {
    pub fn new(run: &Path) -> Self {
        Self { run: run.into(), due: Instant::now(), has_failed: false }
    }

    pub fn path(&self) -> PathBuf {
        self.run.join(NAME)
    }

    /// Writes it now and then, and so seldom that it takes no more than a hundredth of the time.
    pub fn refresh(&mut self) {
        let started = Instant::now();
        if started >= self.due {
            self.write(true);
            self.due = Instant::now() + REFRESH.max(100 * started.elapsed());
        }
    }

    pub fn finish(&mut self) {
        self.write(false);
    }

    /// A failure is no reason to stop training.
    fn write(&mut self, is_live: bool) {
        let page = page(std::slice::from_ref(&self.run), is_live);
        if let Err(error) = page.and_then(|page| replace(&self.path(), page.as_bytes()))
            && !std::mem::replace(&mut self.has_failed, true)
        {
            rlhf_format::note(&format!("warning: the report is not up to date: {error:#}"));
        }
    }
}

fn page(folders: &[PathBuf], is_live: bool) -> Result<String> {
    let mut histories: Vec<_> = folders.iter().map(|folder| History::read(folder)).collect::<Result<_>>()?;
    histories.iter_mut().for_each(|history| make_public(&mut history.settings));
    let run = |(index, (folder, history)): (usize, (&PathBuf, &History))| {
        let figures = history
            .before_and_after()
            .map(|(name, before, after)| [name.into(), number(before), number(after)]);
        json!({
            "name": folder.display().to_string(),
            "colour": chart::css_colour(index),
            "method": history.settings.get("method"),
            "step": history.step,
            "time": HumanDuration(Duration::try_from_secs_f64(history.seconds).unwrap_or_default()).to_string(),
            "figures": Vec::from_iter(figures),
            "warnings": history.warnings,
            "samples": history.samples,
        })
    };
    let runs: Vec<_> = folders.iter().zip(&histories).enumerate().map(run).collect();

    let mut names = distinct(histories.iter().flat_map(|history| &history.curves).map(|(name, _)| name));
    names.sort_by_key(|name| {
        ["eval/", "round/", "train/", ""].iter().position(|group| name.starts_with(group))
    });
    let chart = |name: &String| {
        let points = |history| History::curve(history, name);
        Ok(json!({ "name": name, "svg": chart::svg(&Vec::from_iter(histories.iter().map(points)))? }))
    };
    let charts: Vec<_> = names.into_iter().map(chart).collect::<Result<_>>()?;
    let setting = |name: &String| {
        let shown = |value: &toml::Value| value.as_str().map_or_else(|| value.to_string(), String::from);
        let values: Vec<_> = histories
            .iter()
            .map(|history| history.settings.get(name).map(shown).unwrap_or_default())
            .collect();
        json!({ "name": name, "differs": values.iter().any(|value| *value != values[0]), "texts": values })
    };
    let settings = Vec::from_iter(
        distinct(histories.iter().flat_map(|history| history.settings.keys())).into_iter().map(setting),
    );

    let mut environment = Environment::new();
    environment.add_filter("number", |value: Option<f64>| number(value.unwrap_or(f64::NAN)));
    // The name's ending turns on the escaping of every value.
    environment.add_template(NAME, include_str!("page.html"))?;
    let refresh = is_live.then_some(REFRESH.as_secs());
    let body = environment.get_template(NAME)?.render(
        context! { runs => Serde(runs), charts => Serde(charts), settings => Serde(settings), refresh },
    )?;
    Ok([OPENING, &body].join("\n"))
}

/// In the order in which they first appear.
fn distinct<'a>(names: impl Iterator<Item = &'a String>) -> Vec<&'a String> {
    let mut seen = std::collections::HashSet::new();
    names.filter(|name| seen.insert(*name)).collect()
}
