//! The one conversion between layouts. It renames registers if it can, shuffles within warps if that is cheap, and
//! otherwise goes through shared memory.

use itertools::{Itertools, izip};

use super::block::ThreadBlock;
use super::share::{Share, apply};
use super::shared_memory::MAX_MESSAGE_BYTES;
use super::shared_tile::SharedTile;
use crate::ir::Scalar;
use crate::layout::{Layout, LinearMap, bits_for, extent};
use crate::lower::Val;

/// A position outside every tile. A thread whose bit has it may receive any value.
pub const ANYWHERE: u32 = u32::MAX;

/// If threads need different registers of their sources, each word takes several shuffles. Past this many in all,
/// shared memory is cheaper.
const MAX_WASTEFUL_SHUFFLES: u32 = 32;

/// The way from one layout of a tile to another.
pub enum Conversion {
    WithinWarps(Route),
    ThroughSharedMemory(Exchange),
}

impl Conversion {
    /// `to` has positions in the source tile, whose own positions have only the bits `inside`. It may leave out bits,
    /// or repeat lanes.
    pub fn new(
        block: &ThreadBlock<'_, '_>,
        element: Scalar,
        inside: u32,
        from: &Layout,
        to: &Layout,
    ) -> Self {
        match Route::new(block.plan.warp, element, inside, from, to) {
            Some(route) => Self::WithinWarps(route),
            None => Self::ThroughSharedMemory(Exchange::new(block, element, from, clip(to, inside))),
        }
    }

    /// Whether it fits in the shared memory that a conversion may take.
    pub fn fits(&self, block: &ThreadBlock<'_, '_>) -> bool {
        match self {
            Self::WithinWarps(_) => true,
            Self::ThroughSharedMemory(exchange) => exchange.tile.bytes() <= block.shared.window_limit(),
        }
    }

    /// Returns one lane for each register of the new layout.
    pub fn run<'c>(&self, block: &ThreadBlock<'_, 'c>, share: &Share<'c>) -> Vec<Val<'c>> {
        match self {
            Self::WithinWarps(route) => route.run(block, share),
            Self::ThroughSharedMemory(exchange) => exchange.run(block, share),
        }
    }
}

impl<'c> Share<'c> {
    pub fn conversion(&self, block: &ThreadBlock<'_, 'c>, to: &Layout) -> Conversion {
        Conversion::new(block, self.element, extent(self.shape), &self.layout, to)
    }

    /// The same tile in another layout.
    pub fn convert(self, block: &ThreadBlock<'_, 'c>, to: Layout) -> Self {
        if self.layout == to {
            return self;
        }
        Self { lanes: self.conversion(block, &to).run(block, &self), layout: to, ..self }
    }
}

/// `layout`, with copies in place of its positions that have other bits than `inside`.
fn clip(layout: &Layout, inside: u32) -> Layout {
    layout.then(|position| if position & !inside == 0 { position } else { 0 })
}

/// A conversion in which no lane leaves its warp.
pub struct Route {
    /// From a new register, and from a thread's number, to the register and to the thread of the warp that has the lane.
    source_register: [LinearMap; 2],
    source_thread: [LinearMap; 2],
    /// Whether any lane changes threads.
    shuffles: bool,
    /// How many registers stay neighbours, and so move as one word.
    packed: u32,
}

impl Route {
    fn new(warp: u32, element: Scalar, inside: u32, from: &Layout, to: &Layout) -> Option<Self> {
        let (warp_bits, wanted) = (warp.ilog2() as usize, clip(to, inside));
        // A thread keeps a bit of its number if the bit makes no difference to the lanes that it is to get.
        let keeps = |had: u32, wants: u32| {
            had == wants || had == 0 || wants & !inside != 0 && had & wanted.span() == 0
        };
        let mut bits = izip!(from.threads.iter(), to.threads.iter());
        if !bits.clone().skip(warp_bits).all(|(had, wants)| keeps(had, wants)) {
            return None;
        }
        let in_warp: LinearMap = from.threads.iter().take(warp_bits).collect();
        let kept = bits
            .by_ref()
            .zip(0..)
            .map(|((had, wants), bit)| u32::from(bit < warp_bits && keeps(had, wants)) << bit);
        let by_thread =
            kept.zip(wanted.threads.iter()).map(|(kept, position)| kept | in_warp.invert(position));
        let source_thread = [wanted.registers.then(|position| in_warp.invert(position)), by_thread.collect()];
        let source_register =
            [&wanted.registers, &wanted.threads].map(|map| map.then(|it| from.registers.invert(it)));

        let stays = |(source, bit): (u32, usize)| source == if bit < warp_bits { 1 << bit } else { 0 };
        let shuffles = source_thread[0].span() != 0 || !source_thread[1].iter().zip(0..).all(stays);
        let neighbours =
            source_register[0].iter().zip(0..).take_while(|&(source, bit): &(u32, u32)| source == 1 << bit);
        let packed = 1 << neighbours.take(bits_for(4_u32.div_ceil(element.bytes())) as usize).count();
        let choices = 1 << source_register[1].span().count_ones();
        let words = wanted.registers.size() / packed * element.bytes().div_ceil(4);
        let is_wasteful = choices > 2 || choices > 1 && words * choices > MAX_WASTEFUL_SHUFFLES;
        let is_cheap = if shuffles { !is_wasteful } else { choices <= 4 };
        is_cheap.then_some(Self { source_register, source_thread, shuffles, packed })
    }

    fn run<'c>(&self, block: &ThreadBlock<'_, 'c>, share: &Share<'c>) -> Vec<Val<'c>> {
        let Self { source_register: [register, own_register], source_thread: [thread, own_thread], .. } =
            self;
        if !self.shuffles && own_register.span() == 0 {
            return (0..register.size()).map(|new| share.lanes[register.apply(new) as usize]).collect();
        }
        let e = block.e;
        let [chosen, neighbour] = [own_register, own_thread].map(|map| apply(e, map, block.thread));
        let choices =
            (0..own_register.size()).map(|number| own_register.apply(number)).unique().collect_vec();
        let word = |new: u32| {
            let fetch = |choice: u32| {
                let word =
                    e.gather(&share.lanes[(register.apply(new) ^ choice) as usize..][..self.packed as usize]);
                if !self.shuffles {
                    return word;
                }
                let source = e.xor(neighbour, thread.apply(new));
                block.by_words(share.element, word, |word| block.primitives.shuffle_from(word, source))
            };
            let choose = |word, &choice: &u32| e.select(e.eq(chosen, choice), fetch(choice), word);
            e.lanes(choices[1..].iter().fold(fetch(0), choose))
        };
        (0..register.size()).step_by(self.packed as usize).flat_map(word).collect()
    }
}

/// A conversion through shared memory. A large tile goes in *passes*, each of which moves some of every thread's
/// registers.
pub struct Exchange {
    tile: SharedTile,
    to: Layout,
    /// From the number of a pass to the position of its first lane.
    passes: LinearMap,
}

impl Exchange {
    fn new(block: &ThreadBlock<'_, '_>, element: Scalar, from: &Layout, to: Layout) -> Self {
        let bytes = u64::from(element.bytes()) << to.span().count_ones();
        let excess = bytes.ilog2().saturating_sub(block.shared.window_limit().ilog2());
        // A bit that selects a thread of the source comes last, since those threads then take turns.
        let bits = to.registers.iter().rev().filter(|&bit| bit != 0);
        let bits = bits.sorted_by_key(|bit| bit & from.registers.span() == 0);
        let passes: LinearMap = bits.take(excess as usize).collect();
        Self { tile: SharedTile::between(element, to.span() & !passes.span(), from, &to), to, passes }
    }

    fn run<'c>(&self, block: &ThreadBlock<'_, 'c>, share: &Share<'c>) -> Vec<Val<'c>> {
        let (e, tile) = (block.e, &self.tile);
        let is_small = self.passes.size() == 1 && tile.bytes() <= MAX_MESSAGE_BYTES;
        if is_small {
            let start = block.shared.mailbox(e, tile.bytes());
            tile.store(block, start, share, e.u32(0));
            block.barrier();
            return tile.load(block, start, &self.to, (0, None));
        }
        let (block, start) = (&block.unhoisted(), block.shared.window(e, tile.bytes()));
        let mut lanes = vec![share.lanes[0]; self.to.registers.size() as usize];
        for origin in (0..self.passes.size()).map(|pass| self.passes.apply(pass)) {
            let (written, layout) = select_pass(&share.layout, &self.passes, origin);
            let part = written.iter().map(|&register| share.lanes[register]).collect();
            tile.store(
                block,
                start,
                &Share { layout, lanes: part, ..*share },
                e.u32(origin & share.layout.threads.span()),
            );
            block.barrier();
            let (read, layout) = select_pass(&self.to, &self.passes, origin);
            izip!(read, tile.load(block, start, &layout, (0, None))).for_each(|(at, lane)| lanes[at] = lane);
            block.barrier();
        }
        lanes
    }
}

/// The registers of `layout` that take part in the pass at `origin`, and their layout.
fn select_pass(layout: &Layout, passes: &LinearMap, origin: u32) -> (Vec<usize>, Layout) {
    let takes_part = |&register: &u32| {
        layout.registers.apply(register) & passes.span() == origin & layout.registers.span()
    };
    let registers =
        (0..layout.registers.size()).filter(takes_part).map(|register| register as usize).collect();
    (
        registers,
        Layout::new(layout.registers.iter().filter(|bit| bit & passes.span() == 0), layout.threads.iter()),
    )
}
