//! report.html and the model card. `make test-real` opens the page in a browser, and the events in TensorBoard.

use crate::{UNREWARDED, on, scratch, with_held_out, write_prompts};

#[test]
fn a_page_has_curves_samples_and_settings_and_what_is_shared_has_no_secret_or_markup() {
    let scratch = scratch();
    write_prompts(&scratch, &[("<script>alert(1)</script>", "<b>"); 4], &[]);
    let command = "while read -r _; do cp run/report.html live.html; echo '[1, 2, 3, 4]'; done # hunter2";
    scratch.train(&format!("{UNREWARDED} --reward command")).flag("--reward-command", command).ok();
    let (page, card) = (scratch.text("run/report.html"), scratch.text("run/model/README.md"));
    for part in [
        "eval&#x2f;reward</figcaption><svg",
        "&lt;script&gt;alert(1)",
        "target: &lt;b&gt;",
        "after, at step 2",
        "<td>kl-coef<td>0.05",
    ] {
        assert!(page.contains(part), "no {part} in {page}");
    }
    assert!(
        scratch.text("live.html").contains("http-equiv=\"refresh\"")
            && !page.contains("http-equiv=\"refresh\"")
    );
    assert!(!page.contains("<script") && !page.contains("hunter2") && !page.contains("src="));
    assert!(
        card.contains("`ppo` for 2 steps")
            && card.contains("    kl-coef = 0.05\n")
            && card.contains("model = \"gpt2\""),
        "{card}"
    );
    assert!(!card.contains("hunter2") && !card.contains(scratch.root().to_str().unwrap()), "{card}");
}

#[test]
fn runs_are_compared_on_one_page_which_replaces_only_another_report() {
    let scratch = with_held_out();
    for (run, flags) in [("a", on("dpo")), ("b", on("dpo") + " --beta 0.5"), ("c", on("prm"))] {
        scratch.train(&format!("{flags} --out {run}")).ok();
    }
    // As a killed run leaves it.
    scratch.write("b/metrics.jsonl", scratch.text("b/metrics.jsonl") + "{\"event\": \"st");
    for _ in 0..2 {
        scratch.train("report a b c").ok();
    }
    let page = scratch.text("report.html");
    assert!(
        page.contains("<tr class=\"differs\"><td>beta<td>0.1<td>0.5<td>\n") && page.contains("step 1 is "),
        "{page}"
    );
    let chart = page.split("<figcaption>").find(|chart| chart.starts_with("train&#x2f;loss")).unwrap();
    assert!(["#0072B2", "#D55E00", "#009E73"].iter().all(|colour| chart.contains(colour)), "{chart}");
    scratch.train("report a --out a/config.toml").fails(1, &["is not a report"]);
    scratch.train("report a gpt2").fails(1, &["gpt2 is not a run's folder"]);
}
