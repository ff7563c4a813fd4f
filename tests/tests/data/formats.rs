//! The same rows, in every format and as people really save them.

use std::sync::Arc;

use arrow::array::{ArrayRef, DictionaryArray, LargeStringArray, RecordBatch, StringArray, StringViewArray};
use arrow::datatypes::{DataType, Field, Int8Type, Schema};
use arrow::ipc::CompressionType;
use arrow::ipc::writer::{FileWriter, IpcWriteOptions, StreamWriter};
use rlhf_tests::{Run, Scratch};
use serde_json::json;

use crate::shown::{scratch, shown};
use crate::{gzip, lines};

const PROMPTS: [&str; 2] = ["a, \"b\"; é\nc", "null"];
const COMPLETIONS: [&str; 2] = ["007", "1.50"];
const EXPECTED: [&str; 2] = ["a, \"b\"; é\nc«007$»", "null«1.50$»"];
const CSV: &str = "prompt,completion\n\"a, \"\"b\"\"; é\nc\",007\nnull,1.50\n";

fn sft(scratch: &Scratch, input: &str) -> Run {
    scratch.data(&format!("sft --model gpt2 --eval-rows 0 --input {input}"))
}

/// As a stream, and as a compressed file.
fn arrow() -> [Vec<u8>; 2] {
    let columns: [(_, ArrayRef); 3] = [
        ("prompt", Arc::new(StringViewArray::from(PROMPTS.to_vec()))),
        ("completion", Arc::new(DictionaryArray::<Int8Type>::from_iter(COMPLETIONS))),
        ("label", Arc::new(LargeStringArray::from(vec!["TRUE", "+"]))),
    ];
    let batch = RecordBatch::try_from_iter(columns).unwrap();
    let options = IpcWriteOptions::default().try_with_compression(Some(CompressionType::LZ4_FRAME)).unwrap();
    let mut stream = StreamWriter::try_new(Vec::new(), &batch.schema()).unwrap();
    let mut file = FileWriter::try_new_with_options(Vec::new(), &batch.schema(), options).unwrap();
    stream.write(&batch).and(file.write(&batch)).unwrap();
    [stream.into_inner().unwrap(), file.into_inner().unwrap()]
}

#[test]
fn a_file_gives_the_same_rows_in_any_format_and_however_it_was_saved() {
    let scratch = scratch();
    let rows = [0, 1].map(|row| json!({ "prompt": PROMPTS[row], "completion": COMPLETIONS[row] }));
    let semicolons = "prompt;completion\n\"a, \"\"b\"\"; é\nc\";007\nnull;1.50\n";
    let texts = [
        CSV.into(),
        semicolons.into(),
        CSV.trim_end().into(),
        format!("\u{feff}{}", CSV.replace('\n', "\r\n")),
        CSV.replace("007\n", "007\n\n,\n \n"),
        CSV.replace("007\n", "007\nprompt,completion\n"),
        CSV.replace("prompt,completion", " Prompt ,COMPLETION,"),
        CSV.replace("t,c", "t, c").replace(",007", ", 007").replace(",1.", ", 1."),
        format!("Prompts, and their answers\n\n{CSV}"),
        format!("sep=;\nPrompt;\n{semicolons}"),
        CSV.replace("t,c", "t\tc").replace(",007", "\t007").replace(",1.", "\t1."),
        json!(rows).to_string(),
        format!("{:#}", json!(rows)).replace("\"1.50\"", "1.50"),
        format!("{:#}\n{:#}", rows[0], rows[1]),
        json!({ "version": 1, "data": rows }).to_string(),
        lines(rows).replace("\"prompt\"", "\"Prompt \""),
    ];
    let packed = [gzip(CSV), zstd::encode_all(CSV.as_bytes(), 1).unwrap()];
    let utf16 = format!("\u{feff}{CSV}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for form in texts.map(String::into_bytes).into_iter().chain(packed).chain([utf16]).chain(arrow()) {
        let path = scratch.write("rows", &form);
        for input in ["rows", "-"] {
            sft(&scratch, input).stdin(&path).ok();
            assert_eq!(shown(&scratch, "out.parquet"), EXPECTED, "{}", String::from_utf8_lossy(&form));
        }
    }
}

#[test]
fn of_a_saved_dataset_only_the_rows_of_its_training_split_are_read() {
    let (scratch, [stream, _]) = (scratch(), arrow());
    for name in ["train/data-00000-of-00001.arrow", "train/cache-1f.arrow", "test/data-00000-of-00001.arrow"]
    {
        scratch.write(&format!("set/{name}"), &stream);
    }
    for name in ["dataset_dict.json", "train/state.json", "train/dataset_info.json"] {
        scratch.write(&format!("set/{name}"), "{}");
    }
    sft(&scratch, "set").ok();
    assert_eq!(shown(&scratch, "out.parquet"), EXPECTED);
}

#[test]
fn a_number_or_a_boolean_in_a_text_column_keeps_its_spelling() {
    let scratch = scratch();
    let spellings = ["1.50", "1E3", "-0", "123456789012345678901234567890", "7", "true"];
    let line =
        |spelling| format!(r#"{{"n": [1, 2.5], "prompt": "\"3.0\\", "completion": {spelling}}}{}"#, "\n");
    scratch.write("in.jsonl", String::from_iter(spellings.map(line)));
    sft(&scratch, "in.jsonl").ok();
    assert_eq!(shown(&scratch, "out.parquet"), spellings.map(|spelling| format!("\"3.0\\«{spelling}$»")));
}

#[test]
fn a_field_that_first_appears_on_row_100_000_is_read() {
    let scratch = scratch();
    let usual = lines([json!({ "prompt": "1", "completion": "2" })]).repeat(99_999);
    scratch.write("in.jsonl", usual + r#"{"prompt": "1", "completion": "2", "system": "3", "level": 4}"#);
    sft(&scratch, "in.jsonl").ok();
    assert_eq!(
        shown(&scratch, "out.parquet")[99_998..],
        ["1«2$»", "System: 3\n\nUser: 1\n\nAssistant:« 2$»"]
    );
    scratch.data("prompts --model gpt2 --eval-rows 0 --input in.jsonl --keep level").ok();
    let nulls =
        scratch.table("out.parquet").batches.iter().map(|batch| batch["level"].null_count()).sum::<usize>();
    assert_eq!(nulls, 99_999);
}

#[test]
fn a_condition_and_lists_work_on_cells() {
    let scratch = scratch();
    let messages = |text| crate::shown::talk(&[text]).to_string().replace('"', "\"\"");
    let row = |text, rest| format!("\"{}\",{rest}\n", messages(text));
    scratch.write(
        "in.csv",
        ["prompt,Score,id,ok\n".into(), row("a", "9,12,TRUE"), row("b", "10,13,false"), row("c", ",14,")]
            .concat(),
    );
    for (condition, kept) in
        [("score > 9.5", "b"), ("id = '12'", "a"), ("ok", "a"), ("score IS NULL", "c"), ("id LIKE '%4'", "c")]
    {
        scratch.data("prompts --model gpt2 --input in.csv").flag("--where", condition).ok();
        assert_eq!(shown(&scratch, "out.parquet"), [format!("User: {kept}\n\nAssistant:")], "{condition}");
    }
}

#[test]
fn a_fault_is_named_with_its_line() {
    let scratch = scratch();
    let deep = format!(r#"{{"prompt": {}1{}}}"#, "[".repeat(100_000), "]".repeat(100_000));
    let faults: [(&str, &[u8], &str); 11] = [
        ("in.json", br#"{"prompt":{"0":"a"},"completion":{"0":"b"}}"#, "orient=\"records\""),
        ("in.xz", b"\xfd7zXZ\0", "packed with xz"),
        (
            "in.csv",
            b"prompt,completion\r\n\"a\r\nb\",c\r\n\r\nd,e,f\r\n",
            "line 5: it has 3 cells and the header has 2",
        ),
        ("in.csv", b"prompt,completion\na,caf\xe9\n", "line 2: it is not UTF-8"),
        ("in.tsv", b"prompt\tcompletion\n\"Hi\" she said\tb\n", "line 2: a cell that starts with a quote"),
        ("in.csv", b"prompt,completion\na,\"b\nc,d\n", "line 2: a cell that starts with a quote"),
        ("in.csv", b"prompt,completion,prompt\n", "two columns named `prompt`"),
        ("in.csv", b"prompt,completion\n\"[{'role': 'user', 'content': 'a'}]\",b\n", "Python's notation"),
        ("in.json", b"[\n{\"prompt\": \"caf\xe9\"}]", "line 2: it is not UTF-8"),
        (
            "in.json",
            b"[{\"text\": \"a\"},\n\n {\"prompt\": \"a\",\n \"completion\": null}]",
            "line 3 (row 2): `completion` is null",
        ),
        ("in.jsonl", deep.as_bytes(), "line 1: it is nested over 127 levels"),
    ];
    for (name, content, fault) in faults {
        scratch.write(name, content);
        sft(&scratch, name).fails(1, &[name, fault]);
    }
}

#[test]
fn a_row_without_end_is_refused_at_the_limit() {
    let scratch = scratch();
    for start in ["prompt,completion\n\"", "[\""] {
        scratch.write("rows", [gzip(start), gzip(vec![b'a'; 1 << 20]).repeat(1000)].concat());
        sft(&scratch, "rows").fails(1, &["over 64 MB"]);
    }
}

#[test]
fn a_cut_off_or_damaged_file_is_an_error_and_never_a_panic() {
    let (scratch, [stream, file]) = (scratch(), arrow());
    let list = json!([{ "text": "a" }, { "text": "b" }]).to_string().into_bytes();
    for whole in [&stream, &file, &list, &zstd::encode_all(CSV.as_bytes(), 1).unwrap()] {
        scratch.write("rows", &whole[..whole.len() - 12]);
        sft(&scratch, "rows").fails(1, &["cut off"]);
    }
    for whole in [stream, file] {
        for position in (0..whole.len()).step_by(17) {
            let mut damaged = whole.clone();
            damaged[position] ^= 0x55;
            scratch.write("rows", damaged);
            let outcome = sft(&scratch, "rows").outcome();
            assert!(matches!(outcome.code, Some(0 | 1)), "{position}: {outcome:?}");
        }
    }
}

#[test]
fn an_empty_cell_is_no_column_and_json_in_a_cell_is_text_unless_it_is_messages() {
    let scratch = scratch();
    scratch.write(
        "in.csv",
        "prompt,completion,messages,text\n1,\"{\"\"from\"\": \"\"USD\"\"}\",,\n,,,2\n3,,,\n,4,,\n",
    );
    let account = sft(&scratch, "in.csv").ok().stdout;
    crate::shown::assert_has(&account, &["1 dropped: empty prompt", "1 dropped: no answer"]);
    assert_eq!(shown(&scratch, "out.parquet"), [r#"1«{"from": "USD"}$»"#, "«2$»"]);
}

#[test]
fn a_column_that_datasets_stored_as_json_has_its_values_again() {
    let scratch = scratch();
    let metadata = [("ARROW:extension:name", "arrow.json"), ("ARROW:extension:metadata", "")]
        .map(|(key, value)| (key.to_owned(), value.to_owned()));
    let field = |name| {
        Field::new(name, DataType::Utf8, true)
            .with_metadata(std::collections::HashMap::from(metadata.clone()))
    };
    let texts = ["\"1\"", "1.50"].map(|json| Arc::new(StringArray::from(vec![json])) as ArrayRef);
    let batch =
        RecordBatch::try_new(Arc::new(Schema::new(vec![field("prompt"), field("completion")])), texts.into())
            .unwrap();
    let mut stream = StreamWriter::try_new(Vec::new(), &batch.schema()).unwrap();
    let mut file = parquet::arrow::ArrowWriter::try_new(Vec::new(), batch.schema(), None).unwrap();
    stream.write(&batch).unwrap();
    file.write(&batch).unwrap();
    for bytes in [stream.into_inner().unwrap(), file.into_inner().unwrap()] {
        scratch.write("rows", bytes);
        sft(&scratch, "rows").ok();
        assert_eq!(shown(&scratch, "out.parquet"), ["1«1.50$»"]);
    }
}
