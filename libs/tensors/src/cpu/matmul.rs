//! A sum of matrix products, gathered in fp32 and rounded once. A layer and its adapter make one pass over the output.

use std::{any::Any, ops::Range};

use tch::{Kind, Tensor};

use super::{
    math::{Element, dot},
    matrix::Matrix,
    workers::{Output, Scratch, split, values},
};

/// The side of a unit of work, and the width in which the right operand is packed.
const TILE: usize = 64;
/// A packed panel and the sums of its rows stay in the second-level cache.
const MAX_DEPTH: usize = 1024;
const MAX_ROWS: usize = 1024;
const MAX_DOT_ROWS: usize = 4;
/// Multiply-adds below which a second thread costs more than it saves.
const THREAD_WORK: usize = 1 << 20;

/// The result is `scale * sum + bias + residual`.
pub struct Finish<'a> {
    pub kind: Kind,
    pub scale: f32,
    /// fp32, one value a column.
    pub bias: Option<&'a Tensor>,
    /// fp32, of the result's shape.
    pub residual: Option<&'a Tensor>,
}

impl Finish<'_> {
    pub fn new(kind: Kind) -> Self {
        Self { kind, scale: 1.0, bias: None, residual: None }
    }
}

/// Each term is `[left, right]`, all of one kind. Either may be a transposed view.
pub fn matmul(terms: &[[&Tensor; 2]], finish: &Finish) -> Tensor {
    with_element!(terms[0][0].kind(), T => with_element!(finish.kind, Out => typed::<T, Out>(terms, finish)))
}

fn typed<T: Element, Out: Element>(terms: &[[&Tensor; 2]], finish: &Finish) -> Tensor {
    let mut terms: Vec<_> = terms.iter().map(|term| term.map(Matrix::<T>::of)).collect();
    let [left, right] = terms[0];
    let (rows, columns) = (left.rows, right.columns);
    assert!(terms.iter().all(|[left, right]| (left.rows, left.columns, right.columns) == (rows, right.rows, columns)));
    let (bias, residual, scale) = (finish.bias.map(values::<f32>), finish.residual.map(values::<f32>), finish.scale);
    let output = Output::<Out>::new(rows, columns);
    let finish_tile = |top: usize, first: usize, sums: Matrix<f32>| {
        let addends = [
            bias.map(|bias| (&bias[first..], 0)),
            residual.map(|residual| (&residual[top * columns + first..], columns)),
        ];
        // SAFETY: each tile is given to one thread, once.
        store(sums, scale, addends, |row| unsafe { output.part(top + row, first, sums.columns) });
    };
    if rows <= MAX_DOT_ROWS && terms.iter().all(|[left, right]| left.has_whole_rows() && right.t().has_whole_rows()) {
        sum_dot_products(&terms, finish_tile);
        return output.finish();
    }

    // The left operand is read where it lies, and the right one is copied. So the transposed product is cheaper when
    // generation multiplies a few rows by a weight, and when an adapter's gradient has a large, transposed left side.
    let flipped = if left.has_whole_rows() {
        rows <= TILE / 2 && !right.has_whole_rows()
    } else {
        columns <= TILE && columns < rows
    };
    if flipped {
        terms.iter_mut().for_each(|term| *term = [term[1].t(), term[0].t()]);
    }
    let copies: Vec<_> = terms
        .iter()
        .map(|[left, _]| (!left.has_whole_rows() || left.columns % T::GROUP != 0).then(|| padded_rows(*left)))
        .collect();
    for ([left, _], copy) in terms.iter_mut().zip(&copies) {
        *left = copy.as_ref().map_or(*left, Matrix::of);
    }

    let is_bare = !flipped && bias.is_none() && residual.is_none() && scale == 1.0;
    sum_products(&terms, (&output as &dyn Any).downcast_ref().filter(|_| is_bare), |top, first, sums, spare| {
        if flipped {
            sums.t().copy_to(&mut spare[..sums.rows * sums.columns], sums.rows);
            finish_tile(first, top, Matrix::new(spare, sums.columns, sums.rows, sums.rows));
        } else {
            finish_tile(top, first, sums);
        }
    });
    output.finish()
}

/// For very few rows, the time goes in reading the right operand, which dot products do once and in order.
fn sum_dot_products<T: Element>(terms: &[[Matrix<T>; 2]], done: impl Fn(usize, usize, Matrix<f32>) + Sync) {
    let (rows, columns, depth) = (terms[0][0].rows, terms[0][1].columns, terms[0][0].columns);
    let widened =
        |[left, _]: &[Matrix<T>; 2]| (0..rows).flat_map(|row| left.row(row)).map(|value| value.widen()).collect();
    let lefts: Vec<Vec<f32>> = terms.iter().map(widened).collect();
    split(columns, THREAD_WORK / 32 / depth, |run| {
        for first in run.clone().step_by(TILE) {
            let (mut sums, span) = ([0.0; MAX_DOT_ROWS * TILE], first..run.end.min(first + TILE));
            for (left, [_, right]) in lefts.iter().zip(terms) {
                add_dot_products(left, right.t().block(span.clone(), 0..right.rows), &mut sums);
            }
            done(0, first, Matrix::new(&sums, rows, span.len(), TILE));
        }
    });
}

/// A copy with whole rows, padded with zeros to one of few lengths.
fn padded_rows<T: Element>(matrix: Matrix<T>) -> Tensor {
    let stride = matrix.columns.next_multiple_of(32);
    let copy = Output::<T>::new(matrix.rows, stride);
    split(matrix.rows.div_ceil(TILE), 1, |bands| {
        for top in bands.map(|band| band * TILE) {
            let band = matrix.block(top..top + TILE, 0..matrix.columns);
            // SAFETY: bands do not overlap.
            band.copy_to(unsafe { copy.part(top, 0, band.rows * stride) }, stride);
        }
    });
    copy.finish()
}

/// Calls `done(row, column, sums, spare)` for each tile of the result, with a spare buffer of a tile's size. Given a
/// `direct` output, whole tiles gather there instead, so that waiting for its memory overlaps the arithmetic.
fn sum_products<T: Element>(
    terms: &[[Matrix<T>; 2]],
    direct: Option<&Output<f32>>,
    done: impl Fn(usize, usize, Matrix<f32>, &mut [f32]) + Sync,
) {
    let (rows, columns) = (terms[0][0].rows, terms[0][1].columns);
    let bands = rows.div_ceil(TILE);
    let steps: Vec<_> = terms
        .iter()
        .flat_map(|&[left, right]| {
            let depth = left.columns.div_ceil(left.columns.div_ceil(MAX_DEPTH)).next_multiple_of(32);
            (0..left.columns)
                .step_by(depth)
                .map(move |k| [left.block(0..rows, k..k + depth), right.block(k..k + depth, 0..columns)])
        })
        .collect();
    let tile_work = TILE * columns.clamp(16, TILE) * steps.iter().map(|[left, _]| left.columns).sum::<usize>();

    // Tiles are numbered down each panel of columns, so that a thread packs a panel once for many of them.
    split(bands * columns.div_ceil(TILE), THREAD_WORK / tile_work, |Range { mut start, end }| {
        let mut scratch = Scratch::new();
        let ([packed], [sums, spare]) = scratch.buffers::<T, 1, 2>([MAX_DEPTH * TILE], [MAX_ROWS * TILE, TILE * TILE]);
        while start < end {
            let tiles = (end - start).min(bands - start % bands).min(MAX_ROWS / TILE);
            let first = start / bands * TILE;
            for (index, &[left, right]) in steps.iter().enumerate() {
                let right = right.block(0..right.rows, first..first + TILE);
                let width = right.columns.next_multiple_of(16);
                right.pack(&mut packed[..left.columns * width], width);
                for (tile, sums) in sums.chunks_exact_mut(TILE * width).take(tiles).enumerate() {
                    let top = (start % bands + tile) * TILE;
                    let left = left.block(top..top + TILE, 0..left.columns);

                    if let Some((out, stride)) =
                        direct.filter(|_| width == right.columns).map(|out| out.place(top, first))
                    {
                        // SAFETY: the tile lies within the output, and is given to one thread.
                        unsafe { left.multiply_into(packed, width, out, stride, index > 0) };
                        continue;
                    }
                    left.multiply(packed, width, sums, width, index > 0);
                    if index + 1 == steps.len() {
                        done(top, first, Matrix::new(sums, left.rows, right.columns, width), spare);
                    }
                }
            }
            start += tiles;
        }
    });
}

vectorised! {
    fn add_dot_products<T: Element>(left: &[f32], weights: Matrix<'_, T>, sums: &mut [f32]) {
        for column in 0..weights.rows {
            for (row, values) in left.chunks_exact(weights.columns).enumerate() {
                sums[row * TILE + column] += dot(values, weights.row(column));
            }
        }
    }


    /// Each addend is its values and their row stride.
    fn store<'a, Out: Element>(sums: Matrix<'_, f32>, scale: f32, addends: [Option<(&[f32], usize)>; 2], out: impl Fn(usize) -> &'a mut [Out]) {
        let [bias, residual] = addends.map(|addend| addend.unwrap_or((&[0.0; TILE], 0)));
        for row in 0..sums.rows {
            let addends = bias.0[row * bias.1..].iter().zip(&residual.0[row * residual.1..]);
            for ((out, sum), (bias, residual)) in out(row).iter_mut().zip(sums.row(row)).zip(addends) {
                *out = Out::narrow(sum.mul_add(scale, *bias) + residual);
            }
        }
    }
}
