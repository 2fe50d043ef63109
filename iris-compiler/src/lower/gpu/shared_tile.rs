//! A tile in shared memory, and the stores and loads that move a thread's share of it in any layout.

use itertools::{Itertools, chain};

use super::block::ThreadBlock;
use super::chunk::{load_chunk, store_chunk};
use super::plan::WIDE_BYTES;
use super::share::{Share, apply};
use crate::features::Features;
use crate::ir::{Scalar, Shape};
use crate::layout::{Layout, LinearMap, bits_for, col_bits, row_bits};
use crate::lower::Val;
use crate::matrix::MatrixLoad;

/// The bytes that span all the banks once.
pub const BANKS_BYTES: u32 = 128;

/// Where each lane of a tile lies. Its methods take the tile's address as `start`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SharedTile {
    pub element: Scalar,
    /// From a position to an offset in bytes. It ignores the bits that lie outside the tile.
    offsets: LinearMap,
    /// The bits of a position that lie inside the tile.
    pub extent: u32,
}

impl SharedTile {
    /// A tile with the bits of a position in this order, from the lowest bit of the offset up.
    fn ordered(element: Scalar, bits: impl IntoIterator<Item = u32>) -> Self {
        let (mut bases, mut extent) = (vec![0; u32::BITS as usize], 0);
        for (bit, place) in bits.into_iter().zip(0..) {
            bases[bit.ilog2() as usize] = element.bytes() << place;
            extent |= bit;
        }
        Self { element, offsets: LinearMap { bases }, extent }
    }

    /// A tile by rows, as TMA writes it and `wgmma` reads it. Both sizes are powers of two, and a row has 16 bytes or
    /// more.
    ///
    /// Rows of over 128 bytes are cut into panels of that width, which lie one after the other. The chunks of a row
    /// change places, so that the same chunk of eight rows lies in different banks.
    pub fn swizzled(element: Scalar, shape: Shape) -> Self {
        let tile = Self::ordered(element, Self::swizzled_order(element, shape));
        let chunks = (shape.cols * element.bytes()).min(BANKS_BYTES) / WIDE_BYTES;
        let offsets = tile.offsets.then(|offset| offset ^ (offset / BANKS_BYTES % chunks * WIDE_BYTES));
        Self { offsets, ..tile }
    }

    /// The bits of a position in the order of a [`swizzled`](Self::swizzled) tile, before its chunks change places.
    pub fn swizzled_order(element: Scalar, shape: Shape) -> impl Iterator<Item = u32> {
        let (cols, panel) = (bits_for(shape.cols), bits_for(shape.cols.min(BANKS_BYTES / element.bytes())));
        chain!(col_bits(0..panel), row_bits(0..bits_for(shape.rows)), col_bits(panel..cols))
    }

    /// A tile of the positions in `extent`, through which `writer` passes lanes to `reader` with wide accesses and few
    /// conflicts between banks.
    pub fn between(element: Scalar, extent: u32, writer: &Layout, reader: &Layout) -> Self {
        let inside = |map: &LinearMap| map.iter().filter(|bit| bit & extent != 0).collect_vec();
        let [chunk, line] = [WIDE_BYTES, BANKS_BYTES].map(|bytes| bits_for(bytes / element.bytes()) as usize);
        // The reader's first registers make its wide access. Those that the writer has too make the writer's.
        let mut wide = inside(&reader.registers);
        wide.truncate(chunk);
        wide.sort_by_key(|bit| bit & writer.registers.span() == 0);
        let written = wide.iter().take_while(|&bit| bit & writer.registers.span() != 0).count();
        let all = (0..u32::BITS).map(|bit| 1 << bit).filter(|bit| bit & extent != 0);
        let order = chain!(wide.clone(), inside(&reader.threads), all).unique().collect_vec();
        let mut tile = Self::ordered(element, order.clone());

        // The reader's first threads now span the banks. The writer's threads that store at the same time do so too, if
        // each of their bits that only selects a line also flips a bank's bit that none of them has.
        let together = inside(&writer.threads).into_iter().take((line - written).min(5)).collect_vec();
        let banks = order.iter().zip(0..).take(line).skip(wide.len());
        let free =
            banks.filter(|(bit, _)| !together.contains(bit)).map(|(_, place)| element.bytes() << place);
        let conflicting = together.iter().filter(|bit| order.iter().skip(line).contains(bit));
        for (bit, bank) in conflicting.zip(free) {
            tile.offsets.bases[bit.ilog2() as usize] ^= bank;
        }
        tile
    }

    pub fn bytes(&self) -> u32 {
        self.element.bytes() << self.extent.count_ones()
    }

    /// The offset of the lane at `position`.
    pub fn offset(&self, position: u32) -> u32 {
        self.offsets.apply(position)
    }

    /// Groups the registers of `layout` into aligned accesses of up to 16 bytes, each in the order of its addresses.
    fn accesses(&self, layout: &Layout) -> Vec<Vec<u32>> {
        let offsets = layout.then(|position| self.offset(position));
        let is_alone = |size: &u32| {
            chain(offsets.registers.iter(), offsets.threads.iter()).filter(|it| it & size != 0).count() == 1
        };
        let sizes = (0..).map(|bit| self.element.bytes() << bit).take_while(|&size| size < WIDE_BYTES);
        let register = |size| offsets.registers.iter().position(|offset| offset == size);
        let wide: LinearMap = sizes.take_while(is_alone).map_while(register).map(|bit| 1 << bit).collect();
        let firsts = (0..layout.registers.size()).filter(|first| first & wide.span() == 0);
        firsts.map(|first| (0..wide.size()).map(|lane| first | wide.apply(lane)).collect()).collect()
    }

    /// Returns the function from a register's position to its address, in a thread whose position is `threads` of its
    /// number. A `window` moves all positions by some of its bits.
    pub fn addresses<'c>(
        &self,
        block: &ThreadBlock<'_, 'c>,
        start: Val<'c>,
        threads: &LinearMap,
        window: Option<Window<'c>>,
    ) -> impl Fn(u32) -> Val<'c> {
        let (e, threads) = (block.e, threads.then(|position| self.offset(position)));
        let (mut own, mut varying) = (apply(e, &threads, block.thread), threads.span());
        if let Some(Window { position, bits }) = window {
            let moved: LinearMap = (0..u32::BITS).map(|bit| self.offset(bits & 1 << bit)).collect();
            (own, varying) = (e.xor(own, apply(e, &moved, position)), varying | moved.span());
        }
        // Where XOR is the same as addition, the offset becomes part of the instruction and takes no register.
        move |position| {
            let offset = self.offset(position);
            e.field(e.offset(start, Scalar::U8, e.xor(own, offset & varying)), (offset & !varying) as usize)
        }
    }

    /// Stores the lanes of `share` that lie in this tile, if the tile's first lane has the `i32` position `origin`.
    pub fn store<'c>(&self, block: &ThreadBlock<'_, 'c>, start: Val<'c>, share: &Share<'c>, origin: Val<'c>) {
        let (e, layout) = (block.e, &share.layout);
        let rows = self.stmatrix(block, layout);
        let address = self.addresses(block, start, rows.as_ref().unwrap_or(&layout.threads), None);
        let outside = layout.threads.then(|position| position & !self.extent);
        let wanted = e.xor(apply(e, &outside, block.thread), origin);
        let accesses = match rows {
            Some(_) => {
                (0..layout.registers.size()).step_by(8).map(|first| (first..first + 8).collect()).collect()
            }
            None => self.accesses(layout),
        };
        let by_part = accesses
            .into_iter()
            .into_group_map_by(|registers| layout.registers.apply(registers[0]) & !self.extent);
        for (part, accesses) in by_part.into_iter().sorted() {
            e.if_then(e.eq(wanted, part), || {
                for registers in accesses {
                    let lanes =
                        registers.iter().map(|&register| share.lanes[register as usize]).collect_vec();
                    let (address, lanes) = (address(layout.registers.apply(registers[0])), e.gather(&lanes));
                    match rows {
                        Some(_) => block.primitives.store_matrix(address, lanes),
                        None => store_chunk(e, address, self.element, lanes),
                    }
                }
            });
        }
    }

    /// The position whose address each thread must supply, if `stmatrix` can store eight registers of `layout` at a time.
    /// The whole warp runs it, so all those lanes must lie in the tile together.
    fn stmatrix(&self, block: &ThreadBlock<'_, '_>, layout: &Layout) -> Option<LinearMap> {
        let (registers, threads) = (layout.registers.bases.get(..3)?, layout.threads.bases.get(..5)?);
        let is_inside = chain(registers, threads).all(|bit| bit & self.extent != 0);
        let is_possible = block.plan.features.has_stmatrix && self.element.bytes() == 2 && is_inside;
        let (instruction, rows) = self.ldmatrix(layout).filter(|_| is_possible)?;
        (instruction == MatrixLoad::LdMatrix).then_some(rows)
    }

    /// Loads one lane for each register of `layout`, whose positions count from `origin`.
    pub fn load<'c>(
        &self,
        block: &ThreadBlock<'_, 'c>,
        start: Val<'c>,
        layout: &Layout,
        (origin, window): (u32, Option<Window<'c>>),
    ) -> Vec<Val<'c>> {
        let e = block.e;
        let mut lanes = vec![e.ty(self.element).const_zero(); layout.registers.size() as usize];
        let position = |register| origin ^ layout.registers.apply(register);
        if let Some((instruction, rows)) = self.matrix_load(block, layout) {
            let (address, width) = (self.addresses(block, start, &rows, window), instruction.bytes() / 2);
            let count = lanes.len().min(width as usize);
            for (lanes, first) in lanes.chunks_mut(count).zip((0..).step_by(count)) {
                // Unless the words are frozen, LLVM splits the last one into its lanes, and then packs them again.
                let loaded = e.freeze(block.primitives.load_matrix(instruction, address(position(first))));
                lanes.copy_from_slice(&e.lanes(e.bitcast(loaded, e.vector(e.int(16), width)))[..count]);
            }
            return lanes;
        }
        let address = self.addresses(block, start, &layout.threads, window);
        for registers in self.accesses(layout) {
            let chunk = load_chunk(e, address(position(registers[0])), self.element, registers.len() as u32);
            registers
                .iter()
                .zip(e.lanes(chunk))
                .for_each(|(&register, lane)| lanes[register as usize] = lane);
        }
        lanes
    }

    /// The instruction with which a warp loads several registers of `layout` at a time, if there is one. It comes with
    /// the position whose address each thread must supply.
    fn matrix_load(&self, block: &ThreadBlock<'_, '_>, layout: &Layout) -> Option<(MatrixLoad, LinearMap)> {
        match block.plan.features {
            _ if self.element.bytes() != 2 => None,
            Features { has_ldmatrix: true, .. } => self.ldmatrix(layout),
            Features { has_transposing_read: true, .. } => self.transposing_read(layout),
            _ => None,
        }
    }

    /// It loads four registers, if each four threads hold adjacent lanes of them.
    fn transposing_read(&self, layout: &Layout) -> Option<(MatrixLoad, LinearMap)> {
        let (&[r0, r1, ref registers @ ..], &[t0, t1, t2, t3, ref threads @ ..]) =
            (&layout.registers.bases[..], &layout.threads.bases[..])
        else {
            return None;
        };
        let (instruction, supplied) =
            (MatrixLoad::TransposingRead, chain([t2, t3, r0, r1], threads.iter().copied()));
        let mut others = chain(supplied.clone(), registers.iter().copied());
        let is_aligned = others.all(|bit| self.offset(bit).is_multiple_of(instruction.bytes()));
        ([t0, t1].map(|bit| self.offset(bit)) == [2, 4] && is_aligned)
            .then(|| (instruction, supplied.collect()))
    }

    /// It loads eight registers, if their lanes make up rows or columns of 16 bytes.
    fn ldmatrix(&self, layout: &Layout) -> Option<(MatrixLoad, LinearMap)> {
        let (&[pair, ref matrices @ ..], &[t0, t1, t2, t3, t4, ref warps @ ..]) =
            (&layout.registers.bases[..], &layout.threads.bases[..])
        else {
            return None;
        };
        let forms = [
            (MatrixLoad::LdMatrix, [pair, t0, t1], [t2, t3, t4]),
            (MatrixLoad::LdMatrixTransposed, [t2, t3, t4], [pair, t0, t1]),
        ];
        let (instruction, _, rows) =
            forms.into_iter().find(|(_, columns, _)| columns.map(|bit| self.offset(bit)) == [2, 4, 8])?;
        let is_aligned =
            chain!(&rows, matrices, warps).all(|&bit| self.offset(bit).is_multiple_of(WIDE_BYTES));
        let four = chain(matrices, &[0, 0]).take(2);
        is_aligned.then(|| (instruction, chain!(&rows, four, warps).copied().collect()))
    }
}

/// A part of a tile whose place is known only at run time.
#[derive(Clone, Copy)]
pub struct Window<'c> {
    /// The position of its first lane, as an `i32`.
    pub position: Val<'c>,
    /// The bits that this position may have. None of them selects a lane within a wide access.
    pub bits: u32,
}
