//! What a run leaves, in the programs that people open it with; and its memory beside the estimate.

use rlhf_tests::{Scratch, peer_python};
use serde_json::{Value, json};

use crate::{DISTILGPT2, printed};

const SCRIPT: &str = "<script>document.title = 'ran'</script><img src=x onerror=\"document.title = 'ran'\">";

fn tiny_run() -> Scratch {
    let scratch = Scratch::new().with_model("gpt2");
    scratch.write("in.jsonl", json!({ "prompt": SCRIPT, "target": SCRIPT }).to_string());
    scratch.data("prompts --model gpt2 --input in.jsonl --eval-input in.jsonl").ok();
    scratch.train("--data out.parquet --reward match --rollouts 2 --new-tokens 3 --steps 6 --save-every 2 --out run").ok();
    scratch
}

#[test]
#[ignore = "needs Python"]
fn tensorboard_reads_each_figure_once_also_after_going_back_to_a_checkpoint() {
    const READ: &str = "import json; from tensorboard.backend.event_processing.event_accumulator import EventAccumulator; \
        read = EventAccumulator('run/tensorboard').Reload(); \
        print(json.dumps({tag: [[e.step, e.value] for e in read.Scalars(tag)] for tag in read.Tags()['scalars']}))";
    let scratch = tiny_run();
    std::fs::remove_dir_all(scratch.path("run/checkpoints/step-000006")).unwrap();
    scratch.train("--resume run --steps 8").ok();
    let read = printed(scratch.run(peer_python(), "-c").arg(READ));
    for (tag, event, name) in [
        ("train/grad_norm", "step", "grad_norm"),
        ("round/entropy", "round", "entropy"),
        ("eval/reward", "eval", "reward"),
    ] {
        let point = |line: &Value| json!([line["step"], f64::from(line[name].as_f64().unwrap() as f32)]);
        assert_eq!(read[tag], Value::from_iter(scratch.events("run", event).iter().map(point)), "{tag}");
    }
}

#[test]
#[ignore = "needs Chromium"]
fn a_browser_shows_a_samples_script_as_text() {
    let scratch = tiny_run();
    // Without the page's policy on scripts, only the escaping stands in their way.
    scratch.write("bare.html", scratch.text("run/report.html").replace("Content-Security-Policy", "none"));
    let flags = "--headless --no-sandbox --disable-background-networking --user-data-dir=profile --dump-dom";
    let page = scratch
        .run("chromium", flags)
        .arg(format!("file://{}", scratch.path("bare.html").display()))
        .ok()
        .stdout;
    assert!(
        page.contains("<title>run</title>")
            && page.contains("&lt;script&gt;document.title")
            && page.contains("<polyline"),
        "{page}"
    );
    assert!(!page.contains("<script") && !page.contains("<img"));
}

#[test]
#[ignore = "needs the hub"]
fn a_dry_run_is_within_15_percent_of_the_peak() {
    let ppo = "--rollouts 32 --batch-size 16 --steps 2 --eval-every 0";
    for (command, flags) in [
        ("prepare sql", "--steps 2 --eval-rows 8"),
        ("stepwise", "--steps 2 --batch-size 32 --recompute"),
        ("prepare imdb", ppo),
    ] {
        let scratch = Scratch::new();
        scratch.data(&format!("{command} --sample --model {DISTILGPT2}")).real_hub().ok();
        let train = |more| scratch.train(&format!("--data out.parquet {flags} {more}")).real_hub();
        let said = train("--dry-run").ok().stdout;
        let gigabytes: f64 =
            said.split("memory: about ").nth(1).unwrap().split(' ').next().unwrap().parse().unwrap();
        let share = gigabytes * 1e9 / train("").peak_bytes();
        assert!((0.85..1.15).contains(&share), "{command}: {share}");
    }
}
