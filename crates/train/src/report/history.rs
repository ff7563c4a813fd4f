//! What a run's folder says of it, also while the run is writing there.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::Path;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::run::{CONFIG, METRICS, SAMPLES};

const SAMPLES_KEPT: usize = 10;
/// Members of a line of metrics.jsonl that make no curve.
const NOT_CURVES: [&str; 5] = ["step", "elapsed_s", "round", "rows", "flops"];

pub struct History {
    pub settings: toml::Table,
    pub step: usize,
    pub seconds: f64,
    /// Each by its name, such as `eval/loss`, in the order in which they first appear.
    pub curves: Vec<(String, Vec<(f64, f64)>)>,
    pub warnings: Vec<(usize, String)>,
    /// The first few held-out rows, at the first evaluation and at the last.
    pub samples: Vec<(Shown, Shown)>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Shown {
    pub step: usize,
    pub prompt: Option<String>,
    pub completion: String,
    pub reward: Option<f64>,
    pub target: Option<String>,
    pub labels: Vec<u32>,
    pub step_rewards: Vec<Option<f64>>,
}

impl History {
    pub fn read(run: &Path) -> Result<Self> {
        let config = run.join(CONFIG);
        let settings = fs::read_to_string(&config)
            .with_context(|| format!("{} is not a run's folder: cannot read its {CONFIG}", run.display()))?;
        let settings =
            toml::from_str(&settings).ok().with_context(|| format!("{} is not TOML", config.display()))?;
        let mut history = Self {
            settings,
            step: 0,
            seconds: 0.0,
            curves: Vec::new(),
            warnings: Vec::new(),
            samples: Vec::new(),
        };
        json_lines(&run.join(METRICS))?.for_each(|line| history.add(&line));

        let (mut first, mut last) = (Vec::<Shown>::new(), Vec::<Shown>::new());
        for sample in json_lines(&run.join(SAMPLES))?.filter_map(|line| Shown::deserialize(line).ok()) {
            if last.first().is_some_and(|other| other.step != sample.step) {
                last.clear();
            }
            if first.len() < SAMPLES_KEPT && first.first().is_none_or(|other| other.step == sample.step) {
                first.push(sample.clone());
            }
            last.extend((last.len() < SAMPLES_KEPT).then_some(sample));
        }
        history.samples = first.into_iter().zip(last).collect();
        Ok(history)
    }

    fn add(&mut self, line: &Value) {
        self.step = line["step"].as_u64().unwrap_or(0) as usize;
        self.seconds = line["elapsed_s"].as_f64().unwrap_or(self.seconds);
        self.warnings.extend(line["message"].as_str().map(|message| (self.step, message.into())));
        for (name, value) in curve_points(line) {
            match self.curves.iter_mut().find(|(known, _)| *known == name) {
                Some((_, points)) => points.push((self.step as f64, value)),
                None => self.curves.push((name, vec![(self.step as f64, value)])),
            }
        }
    }

    /// Empty if the run has none of this name.
    pub fn curve(&self, name: &str) -> &[(f64, f64)] {
        self.curves.iter().find(|(known, _)| known == name).map_or(&[], |(_, points)| points)
    }

    /// Each held-out figure, at its first evaluation and at its last.
    pub fn before_and_after(&self) -> impl Iterator<Item = (&str, f64, f64)> {
        self.curves.iter().filter_map(|(name, points)| {
            Some((name.strip_prefix("eval/")?, points.first()?.1, points.last()?.1))
        })
    }
}

/// The numbers in a line of metrics.jsonl, each with the name of its curve.
pub fn curve_points(line: &Value) -> impl Iterator<Item = (String, f64)> {
    let group = match (line["event"].as_str().unwrap_or_default(), line["source"].as_str()) {
        (_, Some(source)) => format!("eval of {source}"),
        ("step", _) => "train".into(),
        (event, _) => event.into(),
    };
    let members =
        line.as_object().into_iter().flatten().filter(|(name, _)| !NOT_CURVES.contains(&name.as_str()));
    members.filter_map(move |(name, value)| Some((format!("{group}/{name}"), value.as_f64()?)))
}

/// A line that a killed or running process has only begun is left out.
pub fn json_lines(path: &Path) -> Result<impl Iterator<Item = Value> + use<>> {
    let file = File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(BufReader::new(file)
        .split(b'\n')
        .map_while(Result::ok)
        .filter_map(|line| serde_json::from_slice(&line).ok()))
}
