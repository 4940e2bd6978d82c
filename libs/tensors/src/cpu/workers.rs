//! Work on libtorch's threads: splitting it, and the memory that it reads, writes and borrows.

use std::{
    cell::Cell,
    ffi::c_void,
    marker::PhantomData,
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind, resume_unwind},
    sync::{
        Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use bytemuck::{Pod, Zeroable};
use tch::{Device, Tensor};

use super::math::Element;
use crate::shim;

/// Gives each thread one run of `0..count`, of at least `grain`.
pub fn split(count: usize, grain: usize, work: impl Fn(Range<usize>) + Sync) {
    type Work<'a> = &'a (dyn Fn(Range<usize>) + Sync);
    unsafe extern "C" fn run(work: *const c_void, begin: i64, end: i64) {
        // SAFETY: it points to `guarded`, which outlives the call.
        unsafe { (*work.cast::<Work>())(begin as usize..end as usize) }
    }
    let panic = Mutex::new(None);
    let guarded: Work = &|range| {
        if let (Err(payload), Ok(mut panic)) = (catch_unwind(AssertUnwindSafe(|| work(range))), panic.lock()) {
            *panic = Some(payload);
        }
    };
    // SAFETY: `run` takes the pointer for what it is, and no panic leaves it.
    unsafe { shim::check(shim::luthier_parallel_for(count as i64, grain as i64, run, (&raw const guarded).cast())) };
    if let Ok(Some(payload)) = panic.into_inner() {
        resume_unwind(payload);
    }
}

/// Hands out tasks of uneven size, in order, to whichever thread is free.
pub fn share<T: Sync>(tasks: &[T], work: impl Fn(&T) + Sync) {
    let next = AtomicUsize::new(0);
    split(tasks.len(), 1, |_| std::iter::from_fn(|| tasks.get(next.fetch_add(1, Relaxed))).for_each(&work));
}

/// The values of a contiguous CPU tensor.
pub fn values<T: Element>(tensor: &Tensor) -> &[T] {
    assert!(tensor.is_contiguous());
    // SAFETY: a contiguous tensor holds this many.
    unsafe { storage(tensor, tensor.numel()) }
}

/// # Safety
/// The tensor's storage holds `length` values from its first.
pub unsafe fn storage<T: Element>(tensor: &Tensor, length: usize) -> &[T] {
    assert!(tensor.device() == Device::Cpu && tensor.kind() == T::KIND);
    // SAFETY: as the caller promises; kernels never write to their inputs.
    if length == 0 { &[] } else { unsafe { std::slice::from_raw_parts(tensor.data_ptr().cast(), length) } }
}

/// A new matrix that threads fill, each in its own places.
pub struct Output<T> {
    tensor: Tensor,
    start: *mut T,
    rows: usize,
    columns: usize,
}

// SAFETY: threads reach only the values, through `part`, whose callers keep apart.
unsafe impl<T: Send> Sync for Output<T> {}

impl<T: Element> Output<T> {
    pub fn new(rows: usize, columns: usize) -> Self {
        let tensor = Tensor::empty([rows as i64, columns as i64], (T::KIND, Device::Cpu));
        Self { start: tensor.data_ptr().cast(), tensor, rows, columns }
    }

    /// # Safety
    /// No other live slice covers any of these values.
    #[allow(clippy::mut_from_ref)]
    #[inline(always)]
    pub unsafe fn part(&self, row: usize, column: usize, length: usize) -> &mut [T] {
        let offset = row * self.columns + column;
        assert!(offset + length <= self.rows * self.columns);
        // SAFETY: in bounds, and exclusive as the caller promises.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(offset), length) }
    }

    /// Where a value lies, and the distance to the one below it.
    pub fn place(&self, row: usize, column: usize) -> (*mut T, usize) {
        (self.start.wrapping_add(row * self.columns + column), self.columns)
    }

    pub fn finish(self) -> Tensor {
        self.tensor
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct CacheLine([u8; 64]);

/// Buffers with stale contents, reused by one thread from call to call.
pub struct Scratch {
    spare: Vec<Vec<CacheLine>>,
    _this_thread: PhantomData<*const ()>,
}

thread_local!(static BUFFERS: Cell<Vec<Vec<CacheLine>>> = const { Cell::new(Vec::new()) });

impl Scratch {
    pub fn new() -> Self {
        Self { spare: BUFFERS.take(), _this_thread: PhantomData }
    }

    /// One aligned buffer of `T` for each of `lengths`, and one of `f32` for each of `float_lengths`.
    pub fn buffers<T: Element, const N: usize, const M: usize>(
        &mut self,
        lengths: [usize; N],
        float_lengths: [usize; M],
    ) -> ([&mut [T]; N], [&mut [f32]; M]) {
        fn sized<E: Pod>(buffer: Option<&mut Vec<CacheLine>>, length: usize) -> &mut [E] {
            let buffer = buffer.expect("there is one for each length");
            buffer.resize(
                (length * size_of::<E>()).div_ceil(size_of::<CacheLine>()).max(buffer.len()),
                CacheLine::zeroed(),
            );
            &mut bytemuck::cast_slice_mut(buffer)[..length]
        }
        self.spare.resize_with(self.spare.len().max(N + M), Vec::new);
        let mut spare = self.spare.iter_mut();
        (lengths.map(|length| sized(spare.next(), length)), float_lengths.map(|length| sized(spare.next(), length)))
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        BUFFERS.set(std::mem::take(&mut self.spare));
    }
}
