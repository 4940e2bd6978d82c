//! A strided matrix, its copies in the layouts that the micro-kernel reads, and the micro-kernel's call.

use std::{arch::x86_64::*, ops::Range};

use tch::Tensor;

use super::{math::Element, workers::storage};
use crate::shim;

/// One of the two strides is 1.
#[derive(Clone, Copy)]
pub struct Matrix<'a, T> {
    data: &'a [T],
    pub rows: usize,
    pub columns: usize,
    row_stride: usize,
    column_stride: usize,
}

impl<'a, T: Element> Matrix<'a, T> {
    pub fn new(data: &'a [T], rows: usize, columns: usize, row_stride: usize) -> Self {
        Self { data, rows, columns, row_stride, column_stride: 1 }
    }

    pub fn of(tensor: &'a Tensor) -> Self {
        let ([rows, columns], [row_stride, column_stride]) = (pair(tensor.size()), pair(tensor.stride()));
        assert!(rows > 0 && columns > 0 && (row_stride == 1 || column_stride == 1));
        // SAFETY: this reaches the tensor's last value.
        let data = unsafe { storage(tensor, (rows - 1) * row_stride + (columns - 1) * column_stride + 1) };
        Self { data, rows, columns, row_stride, column_stride }
    }

    pub fn t(self) -> Self {
        Self {
            rows: self.columns,
            columns: self.rows,
            row_stride: self.column_stride,
            column_stride: self.row_stride,
            ..self
        }
    }

    /// The ranges may reach past the end.
    #[inline(always)]
    pub fn block(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        let data = &self.data[rows.start * self.row_stride + columns.start * self.column_stride..];
        Self {
            data,
            rows: rows.end.min(self.rows) - rows.start,
            columns: columns.end.min(self.columns) - columns.start,
            ..self
        }
    }

    pub fn has_whole_rows(self) -> bool {
        self.column_stride == 1
    }

    #[inline(always)]
    pub fn row(self, row: usize) -> &'a [T] {
        debug_assert!(self.has_whole_rows());
        &self.data[row * self.row_stride..][..self.columns]
    }

    /// Copies to rows of `stride` values, and fills the rest of `out` with zeros.
    pub fn copy_to(self, out: &mut [T], stride: usize) {
        if self.rows * self.columns < out.len() {
            out.fill(T::zeroed());
        }
        if self.has_whole_rows() {
            (0..self.rows).for_each(|row| out[row * stride..][..self.columns].copy_from_slice(self.row(row)));
        } else if T::GROUP == 1 {
            transpose::<T, 4>(self.t(), out, stride);
        } else {
            transpose::<T, 8>(self.t(), out, stride);
        }
    }

    /// Copies to the right operand's layout, `[rows / GROUP][width][GROUP]`, and fills the rest of `out` with zeros.
    pub fn pack(self, out: &mut [T], width: usize) {
        let grouped = self.rows / T::GROUP * T::GROUP;
        out[if self.columns < width { 0 } else { grouped * width }..].fill(T::zeroed());
        if self.has_whole_rows() {
            interleave(self, &mut out[..grouped * width], width);
        } else {
            transpose::<T, 4>(Matrix { columns: grouped, ..self.t() }, out, width * T::GROUP);
        }
        if grouped < self.rows {
            for column in 0..self.columns {
                out[grouped * width + column * T::GROUP] =
                    self.data[grouped * self.row_stride + column * self.column_stride];
            }
        }
    }

    /// `out = self * packed`, or `out += ...`. `packed` is `width` wide, and `out` has rows of `out_stride`.
    ///
    /// oneDNN compiles and keeps a kernel for each new set of sizes and strides, so callers must keep those few.
    pub fn multiply(self, packed: &[T], width: usize, out: &mut [f32], out_stride: usize, add: bool) {
        let out = &mut out[..(self.rows - 1) * out_stride + width];
        // SAFETY: the slice covers every row.
        unsafe { self.multiply_into(packed, width, out.as_mut_ptr(), out_stride, add) }
    }

    /// # Safety
    /// `out` has as many rows as `self`, and nothing else uses the first `width` values of each.
    pub unsafe fn multiply_into(self, packed: &[T], width: usize, out: *mut f32, out_stride: usize, add: bool) {
        assert!(self.has_whole_rows() && self.columns.is_multiple_of(T::GROUP) && packed.len() >= self.columns * width);
        assert!(self.rows == 1 || self.row_stride >= self.columns);
        let mut row = 0;
        while row < self.rows {
            let rows = 1 << (self.rows - row).min(64).ilog2();
            let left = &self.data[row * self.row_stride..][..(rows - 1) * self.row_stride + self.columns];
            let out = out.wrapping_add(row * out_stride);
            let [m, n, k, left_stride, out_stride] =
                [rows, width, self.columns, self.row_stride.max(self.columns), out_stride].map(|size| size as i64);
            let (left, right) = (left.as_ptr().cast(), packed.as_ptr().cast());
            // SAFETY: the slices above cover all that the kernel reads, and the caller vouches for `out`.
            unsafe {
                shim::check(shim::luthier_tile_product(
                    T::GROUP == 2,
                    m,
                    n,
                    k,
                    left_stride,
                    out_stride,
                    add,
                    left,
                    right,
                    out,
                ))
            };
            row += rows;
        }
    }
}

fn pair(sizes: Vec<i64>) -> [usize; 2] {
    <[i64; 2]>::try_from(sizes).expect("a matrix has two dimensions").map(|size| size as usize)
}

vectorised! {
    fn interleave<T: Element>(source: Matrix<'_, T>, out: &mut [T], width: usize) {
        for (group, line) in out.chunks_exact_mut(T::GROUP * width).enumerate() {
            if T::GROUP == 1 {
                line[..source.columns].copy_from_slice(source.row(group));
            } else {
                for ((pair, &upper), &lower) in line.as_chunks_mut().0.iter_mut().zip(source.row(2 * group)).zip(source.row(2 * group + 1)) {
                    *pair = [upper, lower];
                }
            }
        }
    }
}

/// Transposes units of `16 / SIDE` bytes, in squares of `SIDE` units. A unit may be two values.
fn transpose<T: Element, const SIDE: usize>(source: Matrix<T>, out: &mut [T], out_stride: usize) {
    let unit = 16 / SIDE / size_of::<T>();
    let (rows, columns) = (source.rows, source.columns / unit);
    if rows == 0 || columns == 0 {
        return;
    }
    assert!(
        source.data.len() >= (rows - 1) * source.row_stride + columns * unit
            && out.len() >= (columns - 1) * out_stride + rows * unit
    );
    let (square_rows, square_columns) = (rows / SIDE * SIDE, columns / SIDE * SIDE);
    // Four squares down fill a cache line of `out`.
    for band in (0..square_rows).step_by(4 * SIDE) {
        for column in (0..square_columns).step_by(SIDE) {
            for row in (band..square_rows.min(band + 4 * SIDE)).step_by(SIDE) {
                // SAFETY: SSE2 is part of x86-64, and the assertion above covers every square.
                unsafe {
                    let from = source.data.as_ptr().add(row * source.row_stride + column * unit);
                    let mut lines: [__m128i; SIDE] =
                        std::array::from_fn(|line| _mm_loadu_si128(from.add(line * source.row_stride).cast()));
                    for _ in 0..SIDE.ilog2() {
                        lines = std::array::from_fn(|line| {
                            let (a, b) = (lines[line / 2], lines[line / 2 + SIDE / 2]);
                            match (SIDE, line % 2) {
                                (4, 0) => _mm_unpacklo_epi32(a, b),
                                (4, _) => _mm_unpackhi_epi32(a, b),
                                (_, 0) => _mm_unpacklo_epi16(a, b),
                                _ => _mm_unpackhi_epi16(a, b),
                            }
                        });
                    }
                    let to = out.as_mut_ptr().add(column * out_stride + row * unit);
                    lines
                        .into_iter()
                        .enumerate()
                        .for_each(|(line, values)| _mm_storeu_si128(to.add(line * out_stride).cast(), values));
                }
            }
        }
    }
    for row in 0..rows {
        for column in if row < square_rows { square_columns } else { 0 }..columns {
            out[column * out_stride + row * unit..][..unit]
                .copy_from_slice(&source.data[row * source.row_stride + column * unit..][..unit]);
        }
    }
}
