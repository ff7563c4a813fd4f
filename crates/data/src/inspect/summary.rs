//! A prepared file in figures.

use std::collections::BTreeMap;

use anyhow::Result;
use rlhf_format::{IGNORE, Kind, Manifest, Order, PreparedFile, Row};
use serde::Serialize;

const BINS: usize = 10;
const BAR_WIDTH: u64 = 40;

#[derive(Serialize)]
pub struct Summary {
    kind: Kind,
    rows: u64,
    tokens: u64,
    /// Those that carry a label or belong to an answer.
    learned_tokens: u64,
    learned_share: f64,
    lengths: BTreeMap<&'static str, Lengths>,
    #[serde(skip_serializing_if = "Option::is_none")]
    labels: Option<Labels>,
    #[serde(skip_serializing_if = "Option::is_none")]
    length_bias: Option<LengthBias>,
    manifest: Option<Manifest>,
}

#[derive(Default, Serialize)]
struct Labels {
    right: u64,
    wrong: u64,
}

#[derive(Default, Serialize)]
struct LengthBias {
    chosen_longer: u64,
    equal: u64,
    rejected_longer: u64,
}

/// In tokens.
#[derive(Serialize)]
struct Lengths {
    min: usize,
    median: usize,
    mean: f64,
    p95: usize,
    max: usize,
    histogram: Vec<Bin>,
}

#[derive(Serialize)]
struct Bin {
    from: usize,
    to: usize,
    rows: u64,
}

impl Summary {
    pub fn of(file: &PreparedFile, kind: Kind) -> Result<Self> {
        let (mut tokens, mut learned_tokens) = (0, 0);
        let (mut labels, mut bias) = (Labels::default(), LengthBias::default());
        let mut counts = BTreeMap::<_, BTreeMap<usize, u64>>::new();
        let mut count = |part, length| *counts.entry(part).or_default().entry(length).or_default() += 1;
        for row in file.stream(kind, Order::File)? {
            let row = row?;
            let [first, chosen, rejected] = row.ids().map(<[u32]>::len);
            tokens += (first + chosen + rejected) as u64;
            match row {
                Row::Prompt(_) => count("prompt", first),
                Row::Preference(_) => {
                    [("prompt", first), ("chosen", chosen), ("rejected", rejected)]
                        .into_iter()
                        .for_each(|(part, length)| count(part, length));
                    learned_tokens += (chosen + rejected) as u64;
                    bias.chosen_longer += u64::from(chosen > rejected);
                    bias.equal += u64::from(chosen == rejected);
                    bias.rejected_longer += u64::from(chosen < rejected);
                }
                Row::Labelled(row) => {
                    let with = |label| row.labels.iter().filter(|&&own| own == label).count();
                    let learned = first - with(IGNORE);
                    count("row", first);
                    count("learned", learned);
                    learned_tokens += learned as u64;
                    labels.right += with(1) as u64;
                    labels.wrong += with(0) as u64;
                }
            }
        }
        Ok(Self {
            kind,
            rows: file.rows(),
            tokens,
            learned_tokens,
            learned_share: learned_tokens as f64 / tokens as f64,
            lengths: counts.iter().map(|(part, rows)| (*part, Lengths::of(rows))).collect(),
            labels: (kind == Kind::Stepwise).then_some(labels),
            length_bias: (kind == Kind::Preference).then_some(bias),
            manifest: file.manifest().cloned(),
        })
    }

    pub fn lines(&self) -> Vec<String> {
        let Self { kind, rows, tokens, learned_tokens, .. } = self;
        let mut lines = vec![format!("{rows} {kind} rows, {tokens} tokens")];
        lines.extend(
            self.manifest
                .as_ref()
                .map_or_else(|| vec!["no manifest: another program wrote it".into()], manifest_lines),
        );
        if *kind != Kind::Prompts {
            lines.push(format!("learned: {learned_tokens} tokens, {}", percent(*learned_tokens, *tokens)));
        }
        if let Some(Labels { right, wrong }) = self.labels {
            lines.push(format!(
                "labels: {right} right and {wrong} wrong, {} right",
                percent(right, right + wrong)
            ));
        }
        if let Some(LengthBias { chosen_longer, equal, rejected_longer }) = self.length_bias {
            let [longer, equal, shorter] =
                [chosen_longer, equal, rejected_longer].map(|count| percent(count, *rows));
            lines.push(format!("length bias: the chosen answer is longer in {longer} of rows, as long in {equal}, shorter in {shorter}"));
        }
        for (part, Lengths { min, median, mean, p95, max, histogram }) in &self.lengths {
            lines.push(String::new());
            lines.push(format!(
                "{part} tokens: {min} to {max}, median {median}, mean {mean:.1}, 95% within {p95}"
            ));
            let (tallest, width) =
                (histogram.iter().map(|bin| bin.rows).max().unwrap_or(1), max.to_string().len());
            lines.extend(histogram.iter().map(|Bin { from, to, rows }| {
                let bar = "█".repeat((rows * BAR_WIDTH).div_ceil(tallest) as usize);
                format!("  {from:>width$} to {to:>width$} {bar} {rows}")
            }));
        }
        lines
    }
}

impl Lengths {
    /// `rows` counts the rows of each length, and has some.
    fn of(rows: &BTreeMap<usize, u64>) -> Self {
        let total: u64 = rows.values().sum();
        let within = |hundredths: u64| {
            let mut passed = 0;
            let reached = rows.iter().find(|(_, count)| {
                passed += **count;
                passed * 100 >= total * hundredths
            });
            reached.map_or(0, |(length, _)| *length)
        };
        let (min, max) = (within(0), within(100));
        let step = (max - min + 1).div_ceil(BINS);
        let bin = |from| Bin {
            from,
            to: max.min(from + step - 1),
            rows: rows.range(from..from + step).map(|(_, count)| count).sum(),
        };
        let mean =
            rows.iter().map(|(&length, &count)| length as f64 * count as f64).sum::<f64>() / total as f64;
        Self {
            min,
            median: within(50),
            mean,
            p95: within(95),
            max,
            histogram: (min..=max).step_by(step).map(bin).collect(),
        }
    }
}

fn percent(part: u64, whole: u64) -> String {
    format!("{:.1}%", 100.0 * part as f64 / whole as f64)
}

fn manifest_lines(manifest: &Manifest) -> Vec<String> {
    let Manifest { recipe, source, model, max_length, counts, .. } = manifest;
    let mut lines = vec![
        format!("made by: {} {}", recipe.name, serde_json::Value::from(recipe.options.clone())),
        format!("from: {source}"),
        format!(
            "model: {model}, rows of up to {max_length} tokens, {} chat template",
            if manifest.chat_template.is_some() { "with a" } else { "with no" }
        ),
        format!("special ids: {}", serde_json::json!(manifest.special_ids)),
        format!(
            "of {} rows read: {} written for training, {} held out",
            counts.read, counts.written, counts.held_out
        ),
    ];
    lines.extend(manifest.shard.iter().map(|shard| format!("shard {}/{}", shard.index, shard.count)));
    lines.extend(counts.dropped.iter().map(|(reason, count)| format!("  {count} dropped: {reason}")));
    lines.extend(counts.shortened.iter().map(|(flag, count)| format!("  {count} shortened: cut by {flag}")));
    lines.extend(manifest.sources.iter().map(|source| {
        format!(
            "source {}, weight {}: {} written, {} held out",
            source.name, source.weight, source.counts.written, source.counts.held_out
        )
    }));
    lines
}
