//! The commands in the README and the docs, for two steps a run.

use std::fs;

use rlhf_tests::{Scratch, corpus, in_project, program};

fn run(page: &str) -> Scratch {
    let (scratch, others) = (Scratch::new(), std::env::var("PATH").unwrap());
    let path = format!("{}:{others}", program("rlhf-train").parent().unwrap().display());
    scratch
        .run(in_project("examples/run-page"), "")
        .arg(in_project(page))
        .arg("--short")
        .env("PATH", path)
        .real_hub()
        .ok();
    scratch
}

/// All but the tutorials, with their text.
fn pages() -> Vec<(String, String)> {
    let docs = fs::read_dir(in_project("docs"))
        .unwrap()
        .map(|entry| format!("docs/{}", entry.unwrap().file_name().display()));
    let names = docs.chain(["README.md".into(), "ARCHITECTURE.md".into()]);
    let names = names.filter(|name| name.ends_with(".md") && !name.contains("tutorial"));
    names.map(|name| (name.clone(), fs::read_to_string(in_project(&name)).unwrap())).collect()
}

#[test]
fn no_command_stands_in_a_block_that_is_not_run_and_every_link_leads_somewhere() {
    for (name, text) in pages() {
        for block in text.split("```").skip(1).step_by(2).filter(|block| !block.starts_with("sh\n")) {
            assert!(!block.lines().any(|line| line.starts_with("rlhf-")), "{name}: {block}");
        }
        let links = text.split("](").skip(1).filter_map(|rest| rest.split(')').next());
        for link in links.filter(|link| !link.contains("://")) {
            let (file, heading) = link.split_once('#').unwrap_or((link, ""));
            let path =
                if file.is_empty() { in_project(&name) } else { in_project(&name).with_file_name(file) };
            let anchor = |line: &str| {
                line.trim_start_matches(['#', ' ']).to_lowercase().replace(' ', "-").replace([',', '`'], "")
            };
            let has_heading = || {
                fs::read_to_string(&path)
                    .unwrap()
                    .lines()
                    .any(|line| line.starts_with('#') && anchor(line) == heading)
            };
            assert!(path.exists() && (heading.is_empty() || has_heading()), "{name}: {link}");
        }
    }
}

#[test]
#[ignore = "needs the hub"]
fn every_command_of_the_manual_runs() {
    let with_commands = Vec::from_iter(pages().into_iter().filter(|(_, text)| text.contains("```sh")));
    assert!(with_commands.len() > 8);
    with_commands.iter().for_each(|(name, _)| drop(run(name)));
}

#[test]
#[ignore = "needs the hub and the corpus"]
fn sft_a_reward_model_and_ppo_follow_one_another() {
    let Some(scratch) = corpus("gsm8k").map(|_| run("docs/tutorial-rlhf.md")) else { return };
    assert!(scratch.path("reward/adapter/adapter_config.json").exists());
    assert_eq!(scratch.events("ppo", "step").len(), 2);
}

#[test]
#[ignore = "needs the hub and the corpus"]
fn a_prm_chooses_and_then_teaches() {
    let Some(scratch) = corpus("gsm8k").map(|_| run("docs/tutorial-prm.md")) else { return };
    assert_eq!(scratch.json_lines("best-of-4.jsonl").len(), 4);
    assert_eq!(scratch.events("ppo", "step").len(), 2);
}
