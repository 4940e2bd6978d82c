//! Parquet. Lists and structs become JSON; dates, times and decimals become text.

use std::fs::File;

use anyhow::{Context, Result, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use jiff::Timestamp;
use luthier_recipe::Reading;
use parquet::{
    file::reader::{FileReader, SerializedFileReader},
    record::Field,
};
use serde_json::{Value, json};

use super::{Sink, archive::TOO_LARGE};
use crate::as_text;

/// Values decoded at a time, in each column.
const BATCH_VALUES: usize = 128;

pub fn read(file: File, reading: &Reading, sink: &mut Sink) -> Result<()> {
    sink.note_unused(reading, &[]);
    let reader = SerializedFileReader::new(file).context("it is not a whole Parquet file")?;
    let bytes =
        reader.metadata().row_groups().iter().map(|group| group.total_byte_size() as u64).fold(0, u64::saturating_add);
    ensure!(bytes <= sink.room, TOO_LARGE);
    for (row, line) in reader.get_row_iter(None)?.with_batch_size(BATCH_VALUES).zip(1..) {
        let cells = row.with_context(|| format!("row {line}"))?.into_columns();
        sink.row(line, cells.into_iter().map(|(name, field)| (name, value(field))).collect())?;
    }
    Ok(())
}

fn value(field: Field) -> Value {
    let time = |microseconds| {
        Timestamp::from_microsecond(microseconds).map_or(json!(microseconds), |time| time.to_string().into())
    };
    match field {
        Field::Null => Value::Null,
        Field::Str(text) => text.into(),
        // Older writers store text as bytes.
        Field::Bytes(bytes) => bytes.as_utf8().map_or_else(|_| BASE64_STANDARD.encode(bytes.data()), Into::into).into(),
        Field::Bool(value) => value.into(),
        Field::Byte(number) => number.into(),
        Field::Short(number) => number.into(),
        Field::Int(number) => number.into(),
        Field::Long(number) => number.into(),
        Field::UByte(number) => number.into(),
        Field::UShort(number) => number.into(),
        Field::UInt(number) => number.into(),
        Field::ULong(number) => number.into(),
        Field::Float16(number) => number.to_f64().into(),
        // Its shortest digits: 3.8, not 3.799999952316284.
        Field::Float(number) => number.to_string().parse::<f64>().ok().into(),
        Field::Double(number) => number.into(),
        Field::TimestampMillis(milliseconds) => time(milliseconds.saturating_mul(1000)),
        Field::TimestampMicros(microseconds) => time(microseconds),
        Field::Group(row) => row.into_columns().into_iter().map(|(name, field)| (name, value(field))).collect(),
        Field::ListInternal(list) => list.elements().iter().cloned().map(value).collect(),
        Field::MapInternal(map) => map
            .entries()
            .iter()
            .cloned()
            .map(|(key, field)| (as_text(&value(key)).into_owned(), value(field)))
            .collect(),
        Field::Decimal(_) | Field::Date(_) | Field::TimeMillis(_) | Field::TimeMicros(_) => field.to_string().into(),
    }
}
