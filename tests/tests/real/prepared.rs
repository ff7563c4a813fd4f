use rlhf_tests::{Scratch, Table, corpus};
use serde_json::{Value, json};

use crate::{GPT2, printed, python, recipe};

const T5: &str = "google-t5/t5-small";

#[test]
#[ignore = "needs the hub, Python and the corpus"]
fn ids_and_labels_equal_those_of_datasets_and_transformers() {
    for (name, model) in [("imdb", GPT2), ("imdb", T5), ("sql", GPT2), ("stepwise", GPT2)] {
        let (scratch, (command, file)) = (Scratch::new(), recipe(name));
        let Some(input) = corpus(file) else { return };
        let flags = format!("--model {model} --max-length 700");
        scratch.data(&format!("{command} {flags} --eval-rows 0")).flag("--input", &input).real_hub().ok();
        let oracle =
            python(&scratch, "benches/peers/prepare.py", &format!("{name} {flags} --out theirs.parquet"));
        let rows = printed(oracle.flag("--input", &input))["rows"].clone();
        let (ours, theirs) = (scratch.table("out.parquet"), scratch.table("theirs.parquet"));
        assert_eq!(ours.rows(), rows);
        for field in theirs.batches[0].schema().fields() {
            let pairs = ours.lists(field.name()).into_iter().zip(theirs.lists(field.name()));
            pairs
                .enumerate()
                .for_each(|(row, (ours, theirs))| assert_eq!(ours, theirs, "{name}, {model}, row {row}"));
        }
    }
}

/// Prepares the corpus's `folder`, holds both files to what the oracle makes of `files` in it, and gives
/// the counts. Only `rlhf-data` gets `own_flags`.
fn check_prompts(line: &str, own_flags: &str, folder: &str, files: &[&str]) -> Value {
    let scratch = Scratch::new();
    scratch.data(&format!("prepare {line} {own_flags}")).flag("--input", folder).real_hub().ok();
    let oracle = python(&scratch, "tests/oracles/prompts.py", line);
    let theirs =
        printed(files.iter().fold(oracle, |run, file| run.flag("--input", format!("{folder}/{file}"))));
    let tables = ["out.parquet", "out.eval.parquet"].map(|name| scratch.table(name));
    for (name, rows) in theirs.as_object().unwrap() {
        let column = |table: &Table| -> Vec<Value> {
            match name.as_str() {
                "prompt_ids" => table.lists(name).into_iter().map(Value::from).collect(),
                _ => table.texts(name).into_iter().map(Value::from).collect(),
            }
        };
        let (ours, theirs) = (Vec::from_iter(tables.iter().flat_map(column)), rows.as_array().unwrap());
        assert_eq!(ours.len(), theirs.len(), "{line}");
        for (row, (ours, theirs)) in ours.iter().zip(theirs).enumerate() {
            assert_eq!(ours, theirs, "{line}: {name}, row {row}");
        }
    }
    tables[0].manifest["counts"].clone()
}

#[test]
#[ignore = "needs the hub, Python and the corpus"]
fn imdbs_variants_equal_those_of_transformers() {
    let Some(folder) = corpus("imdb") else { return };
    for (flags, model, held_out) in [
        ("--words 4", GPT2, 64),
        ("--words 4", T5, 64),
        ("--tokens 5 --control", GPT2, 100),
        ("--tokens 5", T5, 100),
    ] {
        let counts = check_prompts(
            &format!("imdb {flags} --model {model}"),
            "",
            &folder,
            &["train.parquet", "test.parquet"],
        );
        assert_eq!(counts["held_out"], held_out);
    }
}

#[test]
#[ignore = "needs the hub, Python and the corpus"]
fn bbh_equals_that_of_transformers() {
    const FLAN: &str = "--model google/flan-t5-base";
    let Some(folder) = corpus("bbh") else { return };
    for (task, flags, written) in [
        ("causal_judgement", FLAN, 149),
        ("date_understanding", &format!("{FLAN} --chain-of-thought"), 200),
        ("penguins_in_a_table", FLAN, 116),
        ("causal_judgement", &format!("--model {GPT2} --chain-of-thought"), 149),
    ] {
        let counts = check_prompts(
            &format!("bbh {flags}"),
            &format!("--task {task}"),
            &folder,
            &[&format!("{task}.json")],
        );
        assert_eq!(counts["written"], written);
    }
}

#[test]
#[ignore = "needs the hub and Python"]
fn python_libraries_read_every_sample_as_we_wrote_it() {
    const READ: &str = "import datasets, json, pyarrow.parquet as pq; \
        assert b'rlhf' in pq.read_schema('out.parquet').metadata; \
        print(json.dumps(datasets.Dataset.from_parquet('out.parquet', cache_dir='cache').to_dict()))";
    for (name, column, rows) in
        [("imdb", "prompt_ids", 265), ("sql", "chosen_ids", 359), ("stepwise", "labels", 1960)]
    {
        let scratch = Scratch::new();
        scratch.data(&format!("{} --sample", recipe(name).0)).real_hub().ok();
        let theirs = printed(scratch.run(rlhf_tests::peer_python(), "-c").arg(READ));
        let ours = scratch.table("out.parquet").lists(column);
        assert_eq!((ours.len(), &json!(ours)), (rows, &theirs[column]));
    }
}
