//! A run's metrics as a TensorBoard event file: protocol buffers in TFRecord frames.

use std::{
    fs::{self, File},
    io::{BufRead, BufReader, Write},
    path::Path,
    time::SystemTime,
};

use anyhow::{Context, Result};
use crc_fast::{CrcAlgorithm, checksum};
use luthier_protocol::Event;
use prost::Message;

#[derive(Message)]
struct Record {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(int64, tag = "2")]
    step: i64,
    #[prost(string, optional, tag = "3")]
    file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    summary: Option<Summary>,
}

#[derive(Message)]
struct Summary {
    #[prost(message, repeated, tag = "1")]
    values: Vec<Scalar>,
}

#[derive(Message)]
struct Scalar {
    #[prost(string, tag = "1")]
    tag: String,
    #[prost(float, optional, tag = "2")]
    value: Option<f32>,
}

pub struct Board {
    file: File,
    /// The run's start plus its steps' seconds, so that it is the same after a resume.
    clock: f64,
}

impl Board {
    /// A new file takes the place of earlier ones, which may have steps that a resume takes back.
    pub fn replay(events: &Path, folder: &Path, created: i64) -> Result<Self> {
        let _ = fs::remove_dir_all(folder);
        let path = folder.join(format!("events.out.tfevents.{}.luthier", SystemTime::UNIX_EPOCH.elapsed()?.as_secs()));
        let file = fs::create_dir_all(folder)
            .and_then(|()| File::create(&path))
            .with_context(|| format!("cannot write {}", path.display()))?;
        let mut board = Self { file, clock: created as f64 };
        board.write(Record { file_version: Some("brain.Event:2".into()), ..Record::default() })?;
        BufReader::new(File::open(events)?).lines().try_for_each(|line| board.record(&Event::parse(&line?)?))?;
        Ok(board)
    }

    pub fn record(&mut self, event: &Event) -> Result<()> {
        if let Event::Step { seconds, .. } = event {
            self.clock += seconds;
        }
        let (step, points) = event.points();
        let scalar = |(name, value): (String, f64)| Scalar {
            tag: name
                .strip_prefix("validation_")
                .map_or_else(|| format!("train/{name}"), |name| format!("validation/{name}")),
            value: Some(value as f32),
        };
        let summary = (!points.is_empty()).then(|| Summary { values: points.into_iter().map(scalar).collect() });
        if summary.is_some() { self.write(Record { step: step as i64, summary, ..Record::default() }) } else { Ok(()) }
    }

    fn write(&mut self, record: Record) -> Result<()> {
        let masked = |bytes: &[u8]| {
            (checksum(CrcAlgorithm::Crc32Iscsi, bytes) as u32).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes()
        };
        let body = Record { wall_time: self.clock, ..record }.encode_to_vec();
        let length = (body.len() as u64).to_le_bytes();
        Ok(self.file.write_all(&[&length[..], &masked(&length), &body, &masked(&body)].concat())?)
    }
}
