//! Arrow record batches, put through the steps of a small query.

use std::sync::Arc;

use arrow_array::builder::{Float64Builder, Int64Builder, StringBuilder};
use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use arrow_array::{ArrayRef, BooleanArray, RecordBatch, UInt32Array};
use arrow_select::{concat::concat_batches, filter::filter_record_batch, take::take_record_batch};
use fastrand::Rng;
use synthetic::{Checksum, Run};

use crate::words::sentence;

/// The usual size of a batch in query engines.
const ROWS: usize = 8192;

/// Builds 32 batches, filters each, joins what is left into one and takes a sample of its rows.
pub fn arrow(run: &mut Run) -> Checksum {
    let mut rng = Rng::with_seed(0);
    let labels: Vec<_> = (0..1000).map(|_| sentence(&mut rng, 6)).collect();
    let queries = run.share(12);
    run.on_each_thread(|rng| (0..queries).map(|_| query(&labels, rng)).collect())
}

fn query(labels: &[String], rng: &mut Rng) -> usize {
    let batches: Vec<_> = (0..32).map(|_| filter(&scan(labels, rng))).collect();
    let table = concat_batches(&batches[0].schema(), &batches).unwrap();
    let rows = table.num_rows() as u32;
    let sample = UInt32Array::from_iter_values((0..rows / 4).map(|_| rng.u32(..rows)));
    let result = take_record_batch(&table, &sample).unwrap();
    let ids: i64 = result["id"].as_primitive::<Int64Type>().values().iter().sum();
    ids as usize + result["label"].as_string::<i32>().value_data().len()
}

fn scan(labels: &[String], rng: &mut Rng) -> RecordBatch {
    let (mut id, mut price) = (Int64Builder::new(), Float64Builder::new());
    let mut label = StringBuilder::new();
    for _ in 0..ROWS {
        id.append_value(rng.i64(0..1_000_000));
        price.append_option((rng.u8(..) > 8).then(|| rng.f64()));
        label.append_value(&labels[rng.usize(..labels.len())]);
    }
    let columns: [(_, ArrayRef, _); 3] = [
        ("id", Arc::new(id.finish()), false),
        ("price", Arc::new(price.finish()), true),
        ("label", Arc::new(label.finish()), false),
    ];
    RecordBatch::try_from_iter_with_nullable(columns).unwrap()
}

fn filter(batch: &RecordBatch) -> RecordBatch {
    let ids = batch["id"].as_primitive::<Int64Type>();
    filter_record_batch(batch, &BooleanArray::from_unary(ids, |id| id % 4 != 0)).unwrap()
}
