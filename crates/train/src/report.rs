//! What a run shows while it works and when it ends.

use std::time::{Duration, Instant};

use indicatif::{HumanDuration, ProgressBar, ProgressStyle};
use rlhf_format::{note, say};

use crate::method::{Evaluation, Figures, Sample};

/// How often a log, which has no bar, gets a line.
const LOG_INTERVAL: Duration = Duration::from_secs(30);
const SAMPLES_SHOWN: usize = 5;
const SAMPLE_CHARACTERS: usize = 200;

pub struct Report {
    bar: ProgressBar,
    steps: usize,
    started: Instant,
    logged: Instant,
    first: Option<Evaluation>,
    latest: Option<Evaluation>,
}

impl Report {
    pub fn new(steps: usize) -> Self {
        let style =
            ProgressStyle::with_template("step {pos}/{len} {bar:20} {wide_msg}").expect("it is valid");
        let bar = ProgressBar::new(steps as u64).with_style(style);
        bar.tick();
        Self { bar, steps, started: Instant::now(), logged: Instant::now(), first: None, latest: None }
    }

    pub fn step(&mut self, step: usize, figures: &Figures) {
        // PPO's steps come in bursts, so the whole run's pace predicts better than the recent one.
        let left = self.started.elapsed().as_secs_f64() * (self.steps - step) as f64 / step as f64;
        let left = HumanDuration(Duration::from_secs(left as u64));
        let status = format!("{left:#} left, {}", list(figures));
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

    pub fn evaluation(&mut self, step: usize, evaluation: Evaluation) {
        self.bar.suspend(|| say(&format!("held out, step {step}: {}", list(&evaluation.figures))));
        let slot = if self.first.is_none() { &mut self.first } else { &mut self.latest };
        *slot = Some(evaluation);
    }

    pub fn warn(&self, message: &str) {
        self.bar.suspend(|| note(&format!("warning: {message}")));
    }

    /// Sets the first evaluation beside the last.
    pub fn finish(self) {
        self.bar.finish_and_clear();
        let (Some(first), Some(last)) = (self.first, self.latest) else { return };
        let pairs = first.samples.iter().zip(&last.samples);
        for (before, after) in pairs.filter(|(before, _)| before.prompt.is_some()).take(SAMPLES_SHOWN) {
            say("");
            say(&format!("prompt  {}", shortened(after.prompt.as_deref().unwrap_or_default())));
            say(&format!("before  {}", completion(before)));
            say(&format!("after   {}", completion(after)));
            after.target.iter().for_each(|target| say(&format!("target  {}", shortened(target))));
        }
        say("");
        for ((name, before), (_, after)) in first.figures.iter().zip(&last.figures) {
            say(&format!("held-out {name}: {} before, {} after", number(*before), number(*after)));
        }
    }
}

fn completion(sample: &Sample) -> String {
    let reward = sample.reward.map(|reward| format!("[{reward:.2}] "));
    reward.unwrap_or_default() + &shortened(&sample.completion)
}

fn shortened(text: &str) -> String {
    text.char_indices()
        .nth(SAMPLE_CHARACTERS)
        .map_or_else(|| text.into(), |(end, _)| format!("{}…", &text[..end]))
}

fn list(figures: &Figures) -> String {
    figures.iter().map(|(name, value)| format!("{name} {}", number(*value))).collect::<Vec<_>>().join(", ")
}

fn number(value: f64) -> String {
    match value.abs() {
        size if size.is_nan() => "undefined".into(),
        size if size > 0.0 && size < 1e-3 => format!("{value:.1e}"),
        _ => format!("{value:.3}"),
    }
}
