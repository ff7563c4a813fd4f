//! What a run shows while it works and when it ends.

use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressStyle};
use rlhf_format::{note, say};

use crate::method::{Evaluation, Figures};
use crate::report::{History, Shown};

/// How often a log, which has no bar, gets a line.
const LOG_INTERVAL: Duration = Duration::from_secs(30);
const SAMPLES_SHOWN: usize = 5;
const SAMPLE_CHARACTERS: usize = 200;

pub struct Progress {
    bar: ProgressBar,
    steps: usize,
    /// This process's first step, and when it ended.
    first: Option<(usize, Instant)>,
    logged: Instant,
}

impl Progress {
    pub fn new(done: usize, steps: usize) -> Self {
        let style =
            ProgressStyle::with_template("step {pos}/{len} {bar:20} {wide_msg}").expect("it is valid");
        let bar = ProgressBar::new(steps as u64).with_style(style).with_position(done as u64);
        bar.tick();
        Self { bar, steps, first: None, logged: Instant::now() }
    }

    pub fn step(&mut self, step: usize, figures: &Figures) {
        // PPO's steps come in bursts, so the whole run's pace predicts better than the recent one. The
        // first step says nothing of it: that holds an evaluation and a whole round's generation.
        let (first, since) = *self.first.get_or_insert((step, Instant::now()));
        let left = Duration::try_from_secs_f64(
            since.elapsed().as_secs_f64() * (self.steps - step) as f64 / (step - first) as f64,
        );
        let status = left.map_or_else(
            |_| list(figures),
            |left| format!("{:#} left, {}", HumanDuration(left), list(figures)),
        );
        if self.bar.is_hidden() && self.logged.elapsed() >= LOG_INTERVAL {
            note(&format!("step {step}/{}: {status}", self.steps));
            self.logged = Instant::now();
        }
        self.bar.set_position(step as u64);
        self.bar.set_message(status);
    }

    pub fn evaluating(&self) {
        self.bar.set_message("evaluating");
    }

    pub fn evaluation(&self, step: usize, evaluation: &Evaluation) {
        self.bar.suspend(|| {
            evaluation_lines(&format!("held out, step {step}"), evaluation).iter().for_each(|line| say(line))
        });
    }

    pub fn warn(&self, message: &str) {
        self.bar.suspend(|| note(&format!("warning: {message}")));
    }

    pub fn clear(&self) {
        self.bar.finish_and_clear();
    }

    /// Sets the first evaluation beside the last.
    pub fn sum_up(history: &History) {
        // With no answers generated there is nothing to show.
        let is_shown = |(before, after): &&(Shown, Shown)| {
            before.prompt.is_some()
                && (before.reward.is_some() || !before.completion.is_empty() || !after.completion.is_empty())
        };
        for (before, after) in history.samples.iter().filter(is_shown).take(SAMPLES_SHOWN) {
            say("");
            say(&format!("prompt  {}", shortened(after.prompt.as_deref().unwrap_or_default())));
            say(&format!("before  {}", completion(before)));
            say(&format!("after   {}", completion(after)));
            after.target.iter().for_each(|target| say(&format!("target  {}", shortened(target))));
        }
        history.samples.iter().take(1).for_each(|_| say(""));
        for (name, before, after) in history.before_and_after() {
            say(&format!("held-out {name}: {} before, {} after", number(before), number(after)));
        }
    }
}

pub fn evaluation_lines(title: &str, evaluation: &Evaluation) -> Vec<String> {
    // A source's last figure is its number of rows.
    let sources = evaluation
        .by_source
        .iter()
        .map(|(source, figures)| format!("  {source}: {}", list(&figures[..figures.len() - 1])));
    [format!("{title}: {}", list(&evaluation.figures))].into_iter().chain(sources).collect()
}

fn completion(sample: &Shown) -> String {
    let reward = sample.reward.map(|reward| format!("[{reward:.2}] "));
    reward.unwrap_or_default() + &shortened(&sample.completion)
}

pub fn shortened(text: &str) -> String {
    text.char_indices()
        .nth(SAMPLE_CHARACTERS)
        .map_or_else(|| text.into(), |(end, _)| format!("{}…", &text[..end]))
}

fn list(figures: &[(&str, f64)]) -> String {
    figures.iter().map(|(name, value)| format!("{name} {}", number(*value))).collect::<Vec<_>>().join(", ")
}

pub fn number(value: f64) -> String {
    match value.abs() {
        size if size.is_nan() => "undefined".into(),
        size if size > 0.0 && size < 1e-3 => format!("{value:.1e}"),
        _ => format!("{value:.3}"),
    }
}
