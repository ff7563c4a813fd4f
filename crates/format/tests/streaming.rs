//! The shuffled stream.

use std::fs::File;

use arrow::array::RecordBatch;
use parquet::arrow::ArrowWriter;
use parquet::file::properties::WriterProperties;
use proptest::prelude::*;
use rlhf_format::{Kind, Order, PreparedFile};
use rlhf_tests::{Scratch, int_lists, seeded};

/// Each row's one id is its number.
fn numbered(scratch: &Scratch, rows: u32, group_rows: usize) -> PreparedFile {
    let batch =
        RecordBatch::try_from_iter([("prompt_ids", int_lists((0..rows).map(|row| [row.into()])))]).unwrap();
    let properties = WriterProperties::builder().set_max_row_group_row_count(Some(group_rows)).build();
    let file = File::create(scratch.path("rows.parquet")).unwrap();
    let mut writer = ArrowWriter::try_new(file, batch.schema(), Some(properties)).unwrap();
    writer.write(&batch).unwrap();
    writer.close().unwrap();
    PreparedFile::open(scratch.path("rows.parquet")).unwrap()
}

fn shuffled(file: &PreparedFile, seed: u64, epoch: u64) -> Vec<u32> {
    file.stream(Kind::Prompts, Order::Shuffled { seed, epoch })
        .unwrap()
        .map(|row| row.unwrap().ids()[0][0])
        .collect()
}

proptest! {
    #![proptest_config(seeded(40))]

    #[test]
    fn a_shuffle_has_every_row_once(rows in 1..600u32, group_rows in 1..300usize, seed: u64) {
        let mut order = shuffled(&numbered(&Scratch::new(), rows, group_rows), seed, 0);
        order.sort_unstable();
        prop_assert_eq!(order, Vec::from_iter(0..rows));
    }
}

#[test]
fn the_order_depends_on_the_seed_and_the_epoch_alone() {
    let scratch = Scratch::new();
    let file = numbered(&scratch, 100, 30);
    assert_eq!(shuffled(&file, 1, 0), shuffled(&file, 1, 0));
    assert_ne!(shuffled(&file, 1, 0), shuffled(&file, 2, 0));
    assert_ne!(shuffled(&file, 1, 0), shuffled(&file, 1, 1));
}

#[test]
fn the_first_batches_of_a_sorted_file_larger_than_the_pool_come_from_all_over_it() {
    for group_rows in [1000, 400_000] {
        let mut tenths = [0; 10];
        for row in &shuffled(&numbered(&Scratch::new(), 400_000, group_rows), 0, 0)[..2000] {
            tenths[*row as usize / 40_000] += 1;
        }
        assert!(tenths.iter().all(|&count| count > 50), "{tenths:?}");
    }
}
