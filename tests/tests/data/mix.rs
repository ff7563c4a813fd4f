use std::collections::BTreeMap;

use serde_json::json;

use crate::lines;
use crate::shown::{assert_has, scratch, shown};

const MIX: &str = r#"
[[source]]
name = "twice"
input = "a.jsonl"
weight = 2.5

[[source]]
input = "b.csv"
columns = { prompt = "ask", completion = "reply" }
where = "n < 100"
weight = 0.5
"#;

#[test]
fn each_source_has_its_own_columns_condition_and_weight_and_held_out_rows_are_never_repeated() {
    let scratch = scratch();
    scratch.write(
        "set/a.jsonl",
        lines((0..100).map(|n| json!({ "prompt": format!("a{n}"), "completion": "1" }))),
    );
    scratch.write(
        "set/b.csv",
        format!("n,ask,reply\n{}", String::from_iter((0..130).map(|n| format!("{n},b{n},2\n")))),
    );
    scratch.write("set/mix.toml", MIX);
    let account = scratch.data("sft --model gpt2 --mix set/mix.toml --eval-rows 40").ok().stdout;
    assert_has(
        &account,
        &[
            "twice:\n  100 rows read",
            "b.csv:\n  130 rows read",
            "30 dropped: rejected by --where",
            "\n230 rows read",
        ],
    );

    let (training, held_out) = (shown(&scratch, "out.parquet"), shown(&scratch, "out.eval.parquet"));
    assert!(held_out.len() == 40 && held_out.iter().all(|row| !training.contains(row)));
    let manifest = scratch.table("out.parquet").manifest;
    for (source, (letter, weight, copies)) in [('a', 2.5, 2..=3), ('b', 0.5, 1..=1)].into_iter().enumerate() {
        let mut counts = BTreeMap::<_, usize>::new();
        training
            .iter()
            .filter(|row| row.starts_with(letter))
            .for_each(|row| *counts.entry(row).or_default() += 1);
        let held = held_out.iter().filter(|row| row.starts_with(letter)).count();
        let written = (weight * (100 - held) as f64).round() as usize;
        assert!(
            counts.values().all(|count| copies.contains(count)) && counts.values().sum::<usize>() == written
        );
        let stated = &manifest["sources"][source]["counts"];
        assert_eq!((&stated["written"], &stated["held_out"]), (&json!(written), &json!(held)));
    }
}

#[test]
fn a_faulty_mix_is_named_with_its_fault() {
    let scratch = scratch();
    for (text, fault) in [
        (MIX.replace("weight = 2.5", "wieght = 2.5"), "unknown field `wieght`"),
        (MIX.replace("2.5", "-1"), "the weight of twice"),
        (MIX.replace("twice", "b.csv"), "two sources are called b.csv"),
    ] {
        scratch.write("mix.toml", text);
        scratch.data("sft --model gpt2 --mix mix.toml").fails(1, &["mix.toml", fault]);
    }
    scratch.data("sft --model gpt2").fails(2, &["--input, --mix or --sample"]);
}
