//! A line for each measurement as it is made, and at the end a table of all rows, the worst first.

use crate::process::{Cost, Peer};

/// A row is good enough with either.
const LEAST_RATIO: f64 = 2.0;
const LEAST_SHARE: f64 = 0.75;

pub struct Row {
    name: String,
    ours: Cost,
    /// Of the hardware's limit.
    share: Option<f64>,
    peers: Vec<Cost>,
}

impl Row {
    pub fn new(name: impl Into<String>, program: &str, ours: Cost, remark: &str) -> Self {
        line(program, ours, remark);
        Self { name: name.into(), ours, share: None, peers: Vec::new() }
    }

    /// With its share of a limit, and what that limit is.
    pub fn bound(name: &str, ours: Cost, (share, limit): (f64, String)) -> Self {
        let remark = format!("{:.0}% of {limit} ({})", 100.0 * share, verdict(share >= LEAST_SHARE, "75%"));
        Self { share: Some(share), ..Self::new(name, "rlhf-train", ours, &remark) }
    }

    pub fn against(&mut self, peer: &Peer, theirs: Cost) {
        let ratio = theirs.seconds / self.ours.seconds;
        line(
            peer.title,
            theirs,
            &format!("{ratio:.1}× ({})", verdict(ratio >= peer.target, &format!("{}×", peer.target))),
        );
        self.peers.push(theirs);
    }

    /// The best peer's over ours.
    fn ratio(&self, of: fn(&Cost) -> f64) -> Option<f64> {
        self.peers.iter().map(of).min_by(f64::total_cmp).map(|best| best / of(&self.ours))
    }

    /// At least 1 if it is good enough.
    fn merit(&self) -> Option<f64> {
        let ratio = self.ratio(|cost| cost.seconds).map(|ratio| ratio / LEAST_RATIO);
        ratio.into_iter().chain(self.share.map(|share| share / LEAST_SHARE)).reduce(f64::max)
    }
}

pub fn summary(mut rows: Vec<Row>) {
    rows.sort_by(|a, b| a.merit().unwrap_or(f64::MAX).total_cmp(&b.merit().unwrap_or(f64::MAX)));
    println!(
        "\n{:<24}{:>10}{:>14}{:>14}{:>10}{:>16}",
        "row", "seconds", "fastest peer", "of the limit", "peak MB", "of best peer's"
    );
    let percent = |share: Option<f64>| share.map_or(String::new(), |share| format!("{:.0}%", 100.0 * share));
    for row in rows {
        let ratio = row.ratio(|cost| cost.seconds).map_or(String::new(), |ratio| format!("{ratio:.1}×"));
        let (share, memory) = (percent(row.share), percent(row.ratio(|cost| cost.peak_mb).map(f64::recip)));
        let fault = if row.merit().is_some_and(|merit| merit < 1.0) {
            "   MISSED: under 2× and under 75%"
        } else {
            ""
        };
        println!(
            "{:<24}{:>10.2}{ratio:>14}{share:>14}{:>10.0}{memory:>16}{fault}",
            row.name, row.ours.seconds, row.ours.peak_mb
        );
    }
}

pub fn line(title: &str, cost: Cost, remark: &str) {
    println!("  {title:<24}{:>8.2} s{:>8.0} MB   {remark}", cost.seconds, cost.peak_mb);
}

pub fn verdict(is_met: bool, target: &str) -> String {
    format!("target {target}: {}", if is_met { "met" } else { "MISSED" })
}
