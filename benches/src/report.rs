//! One line for each measurement.

use crate::process::{Cost, Peer};

pub fn line(title: &str, cost: Cost, remark: &str) {
    println!("  {title:<24}{:>8.2} s{:>8.0} MB   {remark}", cost.seconds, cost.peak_mb);
}

pub fn against(peer: &Peer, theirs: Cost, ours: Cost) {
    let ratio = theirs.seconds / ours.seconds;
    line(
        peer.title,
        theirs,
        &format!("{ratio:.1}× ({})", verdict(ratio >= peer.target, &format!("{}×", peer.target))),
    );
}

pub fn verdict(is_met: bool, target: &str) -> String {
    format!("target {target}: {}", if is_met { "met" } else { "MISSED" })
}
