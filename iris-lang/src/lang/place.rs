//! Places: the memory that one load, store, transfer or atomic operation touches, with its options.

use std::marker::PhantomData;

use iris_macros::iris_fn;

use super::address::Base;
use super::markers::{Local, Translatable};
use super::memory::{self, Address, pin};
use super::{Broadcast, Element, LoadCache, Operand, Rank, StoreCache, Tile};

/// Memory that holds a `V`, which is a scalar or a tile. Views and matrices give places; nothing is accessed until
/// one is passed to [`load`](super::load), [`store`](super::store), [`put`](super::put) and the like.
///
/// `Use` says whether its options are for reading or for writing, and `Offsets` whether it is indexed.
#[derive(Clone, Copy)]
#[must_use = "a place does nothing until it is loaded from or stored to"]
pub struct Place<V: Operand, Home = Local, Use = Plain, Offsets = usize> {
    pub(super) site: Site<V, Offsets>,
    marker: PhantomData<(Home, Use)>,
}

/// A place without the markers in its type.
#[derive(Clone, Copy)]
pub(super) struct Site<V: Operand, Offsets> {
    /// The view's own address, so that all its places on one peer share a translation.
    base: Base,
    start: usize,
    /// The stride between rows, or a tile of indices that must be below `len`.
    pub offsets: Offsets,
    len: usize,
    /// Whether those indices were of a signed type.
    is_signed: bool,
    /// How much of the tile lies inside the view.
    pub rows: usize,
    pub cols: usize,
    pub mask: V::Mask,
    fill: V::Element,
    is_filled: bool,
    load_cache: LoadCache,
    store_cache: StoreCache,
}

#[iris_fn]
impl<V: Operand, Home, Use, Offsets: Operand<Element = usize>> Place<V, Home, Use, Offsets> {
    pub(super) fn new(site: Site<V, Offsets>) -> Self {
        Self { site, marker: PhantomData }
    }

    /// The same place on `peer`. A rank outside the world faults.
    #[track_caller]
    pub fn on(self, peer: Rank) -> Place<V, Local, Use, Offsets>
    where
        Home: Translatable,
    {
        Place::new(Site { base: self.site.base.on(peer), ..self.site })
    }

    /// Sets a [`LoadCache`] for reading the place, or a [`StoreCache`] for writing it. It never changes a result.
    pub fn cache<M: CacheModifier>(self, #[comptime] modifier: M) -> Place<V, Home, M::Use, Offsets>
    where
        Use: Allows<M::Use>,
    {
        let (load_cache, store_cache) = comptime!(modifier.for_each_use());
        Place::new(Site { load_cache, store_cache, ..self.site })
    }
}

#[iris_fn]
impl<T: Element, const R: usize, const C: usize, Home, Use, Offsets: Operand<Element = usize>>
    Place<Tile<T, R, C>, Home, Use, Offsets>
{
    /// Leaves out the lanes where `keep` is false or dead.
    #[track_caller]
    pub fn mask(self, keep: impl Broadcast<Tile<bool, R, C>>) -> Self {
        Self::new(Site { mask: self.site.mask & keep, ..self.site })
    }

    /// Reading gives `value` in the lanes that are masked or out of bounds, in place of dead lanes.
    #[doc(alias = "other")]
    pub fn fill(self, value: T) -> Place<Tile<T, R, C>, Home, Reading, Offsets>
    where
        Use: Allows<Reading>,
    {
        Place::new(Site { fill: value, is_filled: true, ..self.site })
    }
}

#[iris_fn]
impl<V: Operand, Offsets: Operand<Element = usize>> Site<V, Offsets> {
    fn new(
        base: Base,
        start: usize,
        offsets: Offsets,
        len: usize,
        (rows, cols): (usize, usize),
        mask: V::Mask,
    ) -> Self {
        let (fill, load_cache, store_cache) = comptime!(Default::default());
        Self {
            base,
            start: pin(start),
            offsets: pin(offsets),
            len: pin(len),
            is_signed: false,
            rows: pin(rows),
            cols: pin(cols),
            mask,
            fill,
            is_filled: false,
            load_cache,
            store_cache,
        }
    }

    /// The address of the first lane.
    #[track_caller]
    pub fn address(self) -> Address {
        self.base.data.offset::<V::Element>(self.start)
    }

    /// Faults, naming `operation`, if the place is behind a link that could lose an atomic update.
    #[track_caller]
    pub fn require_atomics(self, operation: &'static str) {
        self.base.require_atomics(operation);
    }

    /// The lanes that an access touches, given that those dead in `operand` are left out.
    #[track_caller]
    pub fn selection(self, operand: impl Operand) -> V::Mask {
        let wanted = memory::live_in(memory::within(self.mask, self.rows, self.cols), operand);
        memory::in_range(wanted, self.offsets, self.len, self.is_signed)
    }

    #[track_caller]
    pub fn read(self, selection: V::Mask) -> V {
        memory::read(self.address(), self.offsets, selection, self.fill, self.is_filled, self.load_cache)
    }

    #[track_caller]
    pub fn write(self, value: impl Operand<Element = V::Element>) {
        memory::write(self.address(), self.offsets, self.selection(value), value, self.store_cache);
    }
}

#[iris_fn]
impl<T: Element> Site<T, usize> {
    pub fn element(base: Base, index: usize) -> Self {
        Self::new(base, index, 0, 0, (1, 1), true)
    }
}

#[iris_fn]
impl<T: Element, const R: usize, const C: usize> Site<Tile<T, R, C>, usize> {
    #[track_caller]
    pub fn rows(base: Base, start: usize, stride: usize, rows: usize, cols: usize) -> Self {
        Self::new(base, start, stride, 0, (rows, cols), Tile::splat(true))
    }
}

#[iris_fn]
impl<T: Element, const R: usize, const C: usize> Site<Tile<T, R, C>, Tile<usize, R, C>> {
    #[track_caller]
    pub fn indexed<I: Element>(base: Base, len: usize, indices: Tile<I, R, C>) -> Self {
        let site = Self::new(base, 0, indices.cast(), len, (R, C), Tile::splat(true));
        Self { is_signed: comptime!(I::SCALAR.is_signed()), ..site }
    }
}

/// Marks a place with no option that is only for reading or only for writing.
#[derive(Clone, Copy, Debug)]
pub enum Plain {}

/// Marks a place with a load modifier or a fill value.
#[derive(Clone, Copy, Debug)]
pub enum Reading {}

/// Marks a place with a store modifier.
#[derive(Clone, Copy, Debug)]
pub enum Writing {}

/// Whether a place can take an option for `Use`.
#[diagnostic::on_unimplemented(message = "a place cannot have options both for reading and for writing")]
pub trait Allows<Use> {}

impl<Use> Allows<Use> for Plain {}
impl Allows<Reading> for Reading {}
impl Allows<Writing> for Writing {}

/// Whether a place can be read.
#[diagnostic::on_unimplemented(
    message = "a place with a store modifier cannot be read",
    note = "loads and the sources of transfers take a `LoadCache`"
)]
pub trait Readable {}

#[diagnostic::do_not_recommend]
impl Readable for Plain {}
#[diagnostic::do_not_recommend]
impl Readable for Reading {}

/// Whether a place can be written.
#[diagnostic::on_unimplemented(
    message = "a place with a load modifier or a fill value cannot be written",
    note = "stores and the destinations of transfers take a `StoreCache`"
)]
pub trait Writable {}

#[diagnostic::do_not_recommend]
impl Writable for Plain {}
#[diagnostic::do_not_recommend]
impl Writable for Writing {}

/// [`LoadCache`] or [`StoreCache`].
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a cache modifier",
    note = "use `LoadCache` or `StoreCache`"
)]
pub trait CacheModifier: Copy {
    /// [`Reading`] or [`Writing`].
    type Use;

    #[doc(hidden)]
    fn for_each_use(self) -> (LoadCache, StoreCache);
}

impl CacheModifier for LoadCache {
    type Use = Reading;

    fn for_each_use(self) -> (LoadCache, StoreCache) {
        (self, StoreCache::Default)
    }
}

impl CacheModifier for StoreCache {
    type Use = Writing;

    fn for_each_use(self) -> (LoadCache, StoreCache) {
        (LoadCache::Default, self)
    }
}
