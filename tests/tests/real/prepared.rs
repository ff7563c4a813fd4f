use rlhf_tests::{Scratch, corpus};

use crate::{GPT2, printed, python, recipe};

#[test]
#[ignore = "needs the hub, Python and the corpus"]
fn ids_and_labels_equal_those_of_datasets_and_transformers() {
    for (name, model) in [("imdb", GPT2), ("imdb", "google-t5/t5-small"), ("sql", GPT2), ("stepwise", GPT2)] {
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
        assert_eq!((ours.len(), &serde_json::json!(ours)), (rows, &theirs[column]));
    }
}
