//! `wgmma`, which reads shared memory only when its warp waits for it.
//!
//! Meanwhile the accumulator's lanes are kept here, and generated code holds NaNs that stand for them. Code that uses a
//! lane too early computes with such a NaN.

use std::collections::{HashMap, VecDeque};
use std::slice::from_raw_parts_mut;

use half::{bf16, f16};

use super::{Misuse, State, swizzled};
use crate::host::simt::primitives::{Event, Thread};

const WARP: usize = 32;

/// M for one warp, and K.
const SIDE: usize = 16;

/// The high bits of a signalling NaN that stands for a lane. The low bits number the accumulator.
const PLACEHOLDER: u32 = 0x7fa5_0000;

/// One thread's operands of one instruction.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Operands {
    pub a_descriptor: u64,
    pub b_descriptor: u64,
    pub a_fragment: [u32; 4],
    pub cols: u32,
    pub is_bf16: bool,
    pub a_is_shared: bool,
    pub a_is_transposed: bool,
    pub b_is_transposed: bool,
    pub overwrites: bool,
}

#[derive(Clone, Copy)]
struct Pending {
    group: u64,
    operands: Operands,
    placeholder: u32,
}

/// One thread's instructions in flight.
#[derive(Clone, Default)]
pub(super) struct Products {
    pending: VecDeque<Pending>,
    /// How many groups the thread has committed.
    groups: u64,
    /// The lanes that each placeholder stands for.
    accumulators: HashMap<u32, Vec<f32>>,
    /// The number of the last placeholder.
    last: u16,
}

impl Products {
    pub fn is_idle(&self) -> bool {
        self.pending.is_empty()
    }
}

/// # Safety
///
/// `accumulator` has half as many lanes as the instruction has columns.
pub(super) unsafe extern "C" fn start(thread: &Thread, operands: &Operands, accumulator: *mut u32) {
    // SAFETY: the caller's promise.
    let lanes = unsafe { from_raw_parts_mut(accumulator, operands.cols as usize / 2) };
    thread.with_hopper(|state, _| {
        let products = &mut state.products[thread.index as usize];
        if !products.accumulators.contains_key(&lanes[0]) {
            products.last = products.last.wrapping_add(1);
            let placeholder = PLACEHOLDER | u32::from(products.last);
            products.accumulators.insert(placeholder, lanes.iter().copied().map(f32::from_bits).collect());
            lanes.fill(placeholder);
        }
        products.pending.push_back(Pending {
            group: products.groups,
            operands: *operands,
            placeholder: lanes[0],
        });
        Ok(())
    })
}

pub(super) extern "C" fn commit(thread: &Thread) {
    thread.with_hopper(|state, _| {
        state.products[thread.index as usize].groups += 1;
        Ok(())
    })
}

/// Completes the warp's groups, and puts the results in place of the placeholders among `lanes`.
///
/// # Safety
///
/// There are `count` lanes.
pub(super) unsafe extern "C" fn wait(thread: &Thread, site: u32, latest: u32, lanes: *mut u32, count: u32) {
    // A shuffle lets the whole warp catch up. Whichever thread runs first after it does the work.
    thread.suspend(Event::Shuffle { site, word: 0, mask: 0 });
    // SAFETY: the caller's promise.
    let mut lanes = unsafe { from_raw_parts_mut(lanes, count as usize) };
    thread.with_hopper(|state: &mut State, shared| {
        let (warp, lane) = (thread.index as usize / WARP, thread.index as usize % WARP);
        let threads = &mut state.products[warp * WARP..][..WARP];
        let is_due =
            |own: &Products| own.pending.front().is_some_and(|it| it.group + u64::from(latest) < own.groups);
        while is_due(&threads[lane]) {
            multiply(threads, warp % 4, shared)?;
        }
        let own = &mut threads[lane];
        while let Some(&placeholder) = lanes.first() {
            if own.pending.iter().any(|it| it.placeholder == placeholder) {
                return Err(Misuse::BusyAccumulator);
            }
            let results = own.accumulators.remove(&placeholder).unwrap_or_default();
            lanes.iter_mut().zip(&results).for_each(|(lane, result)| *lane = result.to_bits());
            lanes = &mut lanes[results.len().max(1)..];
        }
        Ok(())
    })
}

// The loops below avoid iterators, which are slow in the unoptimised builds that tests use.

/// Runs the oldest instruction of a warp, which computes one `quarter` of the 64 rows.
fn multiply(threads: &mut [Products], quarter: usize, shared: &[u8]) -> Result<(), Misuse> {
    let pending: Vec<_> = threads.iter_mut().flat_map(|thread| thread.pending.pop_front()).collect();
    let operands @ Operands { is_bf16, overwrites, .. } = pending[0].operands;
    let decode = |bits| {
        if is_bf16 { bf16::from_bits(bits).to_f32_const() } else { f16::from_bits(bits).to_f32_const() }
    };
    let read = |descriptor, is_transposed, line| read_line(shared, descriptor, is_transposed, line, &decode);

    let mut rows_of_a = [[0.0; SIDE]; SIDE];
    for (row, lanes) in rows_of_a.iter_mut().enumerate() {
        *lanes = match operands.a_is_shared {
            true => read(operands.a_descriptor, operands.a_is_transposed, quarter * SIDE + row)?,
            false => std::array::from_fn(|k| {
                let word = pending[row % 8 * 4 + k % 8 / 2].operands.a_fragment[row / 8 + k / 8 * 2];
                decode((word >> (k % 2 * 16)) as u16)
            }),
        };
    }
    let columns =
        (0..operands.cols as usize).map(|col| read(operands.b_descriptor, operands.b_is_transposed, col));
    let columns_of_b = columns.collect::<Result<Vec<_>, _>>()?;

    for (lane, (thread, pending)) in threads.iter_mut().zip(pending).enumerate() {
        let sums = &mut thread.accumulators.get_mut(&pending.placeholder).ok_or(Misuse::BusyAccumulator)?[..];
        let (columns_of_b, mut i) = (&columns_of_b[..], 0);
        while i < sums.len() {
            let row = &rows_of_a[lane / 4 + (i & 2) * 4];
            let column = &columns_of_b[i / 4 * 8 + lane % 4 * 2 + (i & 1)];
            let (mut sum, mut k) = (if overwrites { 0.0 } else { sums[i] }, 0);
            while k < SIDE {
                sum += row[k] * column[k];
                k += 1;
            }
            sums[i] = sum;
            i += 1;
        }
    }
    Ok(())
}

/// Reads row number `line` of A, or that column of B, by the table "Canonical Layouts" of the PTX ISA. Iris always
/// swizzles, and its base offset is zero.
fn read_line(
    shared: &[u8],
    descriptor: u64,
    is_transposed: bool,
    line: usize,
    decode: &impl Fn(u16) -> f32,
) -> Result<[f32; SIDE], Misuse> {
    let [start, leading, stride] = [0, 16, 32].map(|bit| (descriptor >> bit) as usize % (1 << 14) * 16);
    let width = 256 >> (descriptor >> 62);
    let (mut lanes, mut k) = ([0.0; SIDE], 0);
    while k < SIDE {
        let offset = match is_transposed {
            false => line % 8 * width + line / 8 * stride + 2 * k,
            true => 2 * line % width + 2 * line / width * leading + k % 8 * width + k / 8 * stride,
        };
        let address = swizzled(start + offset, width);
        if address >= shared.len() {
            return Err(Misuse::OutOfBounds);
        }
        lanes[k] = decode(shared[address] as u16 | (shared[address + 1] as u16) << 8);
        k += 1;
    }
    Ok(lanes)
}
