//! A tensor where it lies in a file, with any strides, read a part at a time.

use std::{fs::File, io, os::unix::fs::FileExt, sync::Arc};

use anyhow::{Context, Result, bail, ensure};
use half::f16;
use safetensors::Dtype;

use crate::FloatType;

/// Reading this much to get one value costs little more than reading the value.
const PAGE_BYTES: usize = 4096;

#[derive(Clone)]
pub(crate) struct View {
    pub file: Arc<File>,
    /// Of the first value, in bytes.
    pub offset: u64,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    /// In values. Absent where they lie in order.
    pub strides: Option<Vec<usize>>,
}

/// One dimension, with the values between its entries in the file and in the result.
#[derive(Clone, Copy)]
struct Axis {
    length: usize,
    from: usize,
    to: usize,
}

impl View {
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }

    pub fn bytes(&self) -> u64 {
        self.elements() as u64 * self.dtype.bitsize() as u64 / 8
    }

    /// The others are integers, or numbers that only a scale beside them gives a meaning.
    pub fn is_float(&self) -> bool {
        FloatType::of(self.dtype).is_some() || matches!(self.dtype, Dtype::F64 | Dtype::F8_E4M3 | Dtype::F8_E5M2)
    }

    /// Runs of values, as (first, count), that are worth a read and fit a core's cache.
    pub fn pieces(&self) -> Vec<(usize, usize)> {
        let (elements, step) = (self.elements(), if self.strides.is_some() { 1 << 21 } else { 1 << 17 });
        (0..elements).step_by(step).map(|start| (start, step.min(elements - start))).collect()
    }

    /// Fills `out` with the values from `start` on, last dimension first.
    pub fn read(&self, start: usize, out: &mut [u8]) -> io::Result<()> {
        let Some(strides) = &self.strides else {
            return self.file.read_exact_at(out, self.offset + (start * self.dtype.bitsize() / 8) as u64);
        };
        let axis = |(index, (&length, &from))| Axis { length, from, to: self.shape[index + 1..].iter().product() };
        self.read_run(0, &self.shape.iter().zip(strides).enumerate().map(axis).collect::<Vec<_>>(), start, out)
    }

    pub fn read_as<T: bytemuck::Pod>(&self, start: usize, count: usize) -> io::Result<Vec<T>> {
        let mut values = vec![T::zeroed(); count];
        self.read(start, bytemuck::cast_slice_mut(&mut values)).map(|()| values)
    }

    pub fn read_f32(&self, start: usize, count: usize) -> Result<Vec<f32>> {
        let small = |widen: fn(u8) -> f32| Ok(self.read_as(start, count)?.into_iter().map(widen).collect());
        match (FloatType::of(self.dtype), self.dtype) {
            (Some(FloatType::Fp32), _) => Ok(self.read_as(start, count)?),
            (Some(float), _) => Ok(float.widen(&self.read_as(start, count)?)),
            (_, Dtype::F8_E5M2) => small(|byte| f16::from_bits(u16::from(byte) << 8).to_f32()),
            // Its bits are those of an fp16 that is 256 times smaller.
            (_, Dtype::F8_E4M3) => small(|byte| match u16::from(byte) {
                bits if bits & 0x7f == 0x7f => f32::NAN,
                bits => f16::from_bits((bits & 0x80) << 8 | (bits & 0x7f) << 7).to_f32() * 256.0,
            }),
            (_, Dtype::F64) => {
                let values: Vec<f64> = self.read_as(start, count)?;
                let overflows = |value: &f64| value.is_finite() && (*value as f32).is_infinite();
                ensure!(!values.iter().any(overflows), "it has values that float32 cannot hold");
                Ok(values.into_iter().map(|value| value as f32).collect())
            }
            (_, other) => bail!("it is {other}, and not a float"),
        }
    }

    /// The same values under another shape, which must be all that the file has there.
    pub fn within(mut self, strides: Vec<usize>, room_bytes: u64) -> Result<Self> {
        ensure!(strides.len() == self.shape.len() && strides.len() <= 64, "its shape and strides do not agree");
        let count = self.shape.iter().try_fold(64usize, |count, length| count.checked_mul(*length.max(&1)));
        count.context("its shape is absurdly large")?;
        let reach = |(&length, &stride): (&usize, &usize)| length.saturating_sub(1).saturating_mul(stride);
        let span = self.shape.iter().zip(&strides).map(reach).fold(1, usize::saturating_add);
        let is_inside = (span as u64).saturating_mul(self.width() as u64) <= room_bytes;
        ensure!(is_inside || self.elements() == 0, "it reaches past the end of its values");
        let usual = |index: usize| {
            self.shape[index] == 1 || strides[index] == self.shape[index + 1..].iter().product::<usize>()
        };
        self.strides = (!(0..strides.len()).all(usual)).then_some(strides);
        Ok(self)
    }

    fn width(&self) -> usize {
        self.dtype.bitsize() / 8
    }

    /// A run is the end of one slice of the first axis, whole slices, and the start of another.
    fn read_run(&self, first: usize, axes: &[Axis], mut start: usize, mut out: &mut [u8]) -> io::Result<()> {
        let Some((outer, inner)) = axes.split_first() else { return self.gather(first, &[], out) };
        while !out.is_empty() {
            let (within, left) = (start % outer.to, out.len() / self.width());
            let (whole, first) = (if within == 0 { left / outer.to } else { 0 }, first + start / outer.to * outer.from);
            let count = if whole > 0 { whole * outer.to } else { left.min(outer.to - within) };
            let part = out.split_off_mut(..count * self.width()).unwrap_or_default();
            match whole {
                0 => self.read_run(first, inner, within, part)?,
                length => self.gather(first, &[&[Axis { length, ..*outer }], inner].concat(), part)?,
            }
            start += count;
        }
        Ok(())
    }

    /// Halves a block of values until little that lies between them is read in vain.
    fn gather(&self, first: usize, axes: &[Axis], out: &mut [u8]) -> io::Result<()> {
        let (width, reach) = (self.width(), |axis: &Axis| (axis.length - 1) * axis.from);
        let (span, count) = (1 + axes.iter().map(reach).sum::<usize>(), axes.iter().map(|axis| axis.length).product());
        let longest = (0..axes.len()).max_by_key(|&index| reach(&axes[index]));
        let Some(index) = longest.filter(|_| span * width > PAGE_BYTES && span / 4 > count) else {
            let mut stored = vec![0; span * width];
            self.file.read_exact_at(&mut stored, self.offset + (first * width) as u64)?;
            copy(axes, width, &stored, out);
            return Ok(());
        };
        let (Axis { length, from, to }, mut half) = (axes[index], axes.to_vec());
        half[index].length = length / 2;
        self.gather(first, &half, out)?;
        half[index].length = length - length / 2;
        self.gather(first + length / 2 * from, &half, &mut out[length / 2 * to * width..])
    }
}

fn copy(axes: &[Axis], width: usize, stored: &[u8], out: &mut [u8]) {
    match axes {
        [] => out[..width].copy_from_slice(&stored[..width]),
        [Axis { length, from: 1, to: 1 }] => out[..length * width].copy_from_slice(&stored[..length * width]),
        [Axis { length, from, to }, inner @ ..] => (0..*length)
            .for_each(|index| copy(inner, width, &stored[index * from * width..], &mut out[index * to * width..])),
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_run_of_any_view_has_the_values_that_its_strides_name(
            axes in prop::collection::vec((1..12usize, prop_oneof![0..4usize, 0..1500usize]), 0..5),
            (from, share) in (0.0..1.0f64, 0.0..=1.0f64),
        ) {
            let mut file = tempfile::tempfile().unwrap();
            file.write_all(bytemuck::cast_slice(&(0..70_000u32).collect::<Vec<_>>())).unwrap();
            let (shape, strides): (Vec<_>, Vec<_>) = axes.iter().copied().unzip();
            let view = View { file: file.into(), offset: 8, dtype: Dtype::U32, shape, strides: None };
            let view = view.within(strides, 4 * 69_998).unwrap();
            let start = (view.elements() as f64 * from) as usize;
            let count = ((view.elements() - start) as f64 * share).ceil() as usize;
            let place = |index: usize| axes.iter().rev().fold((index, 2), |(rest, at), (length, stride)| (rest / length, at + rest % length * stride)).1;
            let expected: Vec<_> = (start..start + count).map(|index: usize| place(index) as u32).collect();
            prop_assert_eq!(view.read_as::<u32>(start, count).unwrap(), expected);
        }
    }
}
