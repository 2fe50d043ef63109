//! Tensor maps: the descriptors through which `cp.async.bulk.tensor` copies a box of a tensor.
//!
//! The 128 bytes of a map are opaque, so their layout here is the virtual GPU's own. The rules are those that NVIDIA
//! documents for `cuTensorMapEncodeTiled`. A map that a kernel builds must meet them by the time that it is used.

use std::array::from_fn;

use crate::Error;

/// Shared memory is swizzled, and bulk copies move data, in chunks of this many bytes.
pub const CHUNK_BYTES: usize = 16;

pub const MAX_RANK: usize = 5;

/// The size of each of `tensormap.replace`'s element types, up to `.bf16`. Later types convert or pack their elements.
const ELEMENT_BYTES: [u64; 11] = [1, 2, 4, 4, 8, 8, 2, 4, 4, 8, 2];

/// The element type `.f32.ftz`, which may change the values that it copies.
const FLUSHING_F32: u64 = 8;

/// A field of an encoded map. Those with an index have one value for each dimension.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Field {
    Address,
    /// The rank, less one.
    LastDimension,
    Size(usize),
    /// The stride of the dimension after this one.
    Stride(usize),
    BoxSize(usize),
    Step(usize),
    /// A number from the PTX ISA's table for `.elemtype`.
    ElementType,
    Interleave,
    /// 0 for none, and then 32, 64 and 128 bytes.
    Swizzle,
    Fill,
}

impl Field {
    /// The bytes after the last field must be zero.
    const END: usize = 120;

    fn range(self) -> std::ops::Range<usize> {
        let (start, bytes) = match self {
            Self::Address => (0, 8),
            Self::Stride(index) => (8 + 8 * index, 8),
            Self::Size(index) => (40 + 6 * index, 6),
            Self::BoxSize(index) => (70 + 4 * index, 4),
            Self::Step(index) => (90 + 4 * index, 4),
            Self::LastDimension => (110, 4),
            Self::ElementType => (114, 1),
            Self::Interleave => (115, 1),
            Self::Swizzle => (116, 1),
            Self::Fill => (117, 1),
        };
        start..start + bytes
    }

    fn get(self, map: &[u8; TensorMap::BYTES]) -> u64 {
        map[self.range()].iter().rev().fold(0, |value, &byte| value << 8 | u64::from(byte))
    }

    pub fn set(self, map: &mut [u8; TensorMap::BYTES], value: u64) {
        map[self.range()].copy_from_slice(&value.to_le_bytes()[..self.range().len()]);
    }
}

/// How the chunks of shared memory are permuted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Swizzle {
    /// The chunks stay in order.
    None,
    /// Within each 32 bytes.
    Bytes32,
    /// Within each 64 bytes.
    Bytes64,
    /// Within each 128 bytes.
    Bytes128,
}

impl Swizzle {
    /// The modes, in the order in which tensor maps number them.
    pub(crate) const ALL: [Self; 4] = [Self::None, Self::Bytes32, Self::Bytes64, Self::Bytes128];

    /// The bytes within which chunks change places.
    pub(crate) fn span(self) -> usize {
        CHUNK_BYTES << self as usize
    }

    /// Where the chunk at an `address` of shared memory goes. Its number is XORed with that of its row of 128 bytes.
    pub(crate) fn apply(self, address: usize) -> usize {
        address ^ (address >> 3 & (self.span() - CHUNK_BYTES))
    }
}

/// One dimension of a tensor, and of the box that a copy moves.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Dimension {
    /// The tensor's elements.
    pub size: u64,
    /// The bytes from one element to the next. The first dimension is contiguous, and ignores this.
    pub stride: u64,
    /// The elements that the box spans.
    pub box_size: u64,
    /// The copy takes every `step`-th element of the box. The first dimension ignores this.
    pub step: u64,
}

/// A tiled tensor map, with no interleaving, that reads zeros outside its tensor.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorMap {
    /// The address of the tensor's first element.
    pub address: u64,
    /// 1, 2, 4 or 8.
    pub element_bytes: u64,
    /// From the innermost to the outermost.
    pub dimensions: Vec<Dimension>,
    /// The layout of the box in shared memory.
    pub swizzle: Swizzle,
}

/// A chunk of shared memory that a bulk copy moves.
#[derive(Clone, Copy)]
pub struct Chunk {
    /// Its address in shared memory.
    pub shared: usize,
    pub global: u64,
    /// How many of its bytes are inside the tensor. A load fills the rest with zeros, and a store skips them.
    pub live_bytes: usize,
}

impl TensorMap {
    /// The size of an encoded map.
    pub const BYTES: usize = 128;

    /// The alignment of an encoded map.
    pub(crate) const ALIGNMENT: usize = 64;

    /// The bytes that `cuTensorMapEncodeTiled` would give. Fails if the map breaks one of that function's rules.
    pub fn encode(&self) -> Result<[u8; Self::BYTES], Error> {
        self.check().map_err(Error::TensorMap)?;
        let element_type = ELEMENT_BYTES.iter().position(|&bytes| bytes == self.element_bytes);
        let element_type = element_type
            .ok_or_else(|| Error::TensorMap(format!("no element has {} bytes", self.element_bytes)))?;
        let mut map = [0; Self::BYTES];
        Field::Address.set(&mut map, self.address);
        Field::LastDimension.set(&mut map, self.dimensions.len() as u64 - 1);
        Field::ElementType.set(&mut map, element_type as u64);
        Field::Swizzle.set(&mut map, self.swizzle as u64);
        for (index, dimension) in self.dimensions.iter().enumerate() {
            Field::Size(index).set(&mut map, dimension.size);
            Field::BoxSize(index).set(&mut map, dimension.box_size);
            Field::Step(index).set(&mut map, dimension.step);
            if index > 0 {
                Field::Stride(index - 1).set(&mut map, dimension.stride);
            }
        }
        Ok(map)
    }

    pub(crate) fn decode(map: &[u8; Self::BYTES]) -> Result<Self, String> {
        let (last, element_type) = (Field::LastDimension.get(map) as usize, Field::ElementType.get(map));
        if map[Field::END..].iter().any(|&byte| byte != 0) || last >= MAX_RANK {
            return Err(
                "its bytes are not a tensor map; a kernel must start from zeros or from another map".into()
            );
        }
        let is_plain =
            Field::Interleave.get(map) == 0 && Field::Fill.get(map) == 0 && element_type != FLUSHING_F32;
        let (Some(&element_bytes), Some(&swizzle), true) = (
            ELEMENT_BYTES.get(element_type as usize),
            Swizzle::ALL.get(Field::Swizzle.get(map) as usize),
            is_plain,
        ) else {
            return Err("the virtual GPU does not know its element type, swizzle, interleave or fill".into());
        };
        let dimension = |index: usize| Dimension {
            size: Field::Size(index).get(map),
            stride: index.checked_sub(1).map_or(element_bytes, |before| Field::Stride(before).get(map)),
            box_size: Field::BoxSize(index).get(map),
            step: Field::Step(index).get(map),
        };
        let dimensions = (0..=last).map(dimension).collect();
        let map = Self { address: Field::Address.get(map), element_bytes, dimensions, swizzle };
        map.check().map(|()| map)
    }

    fn check(&self) -> Result<(), String> {
        let require = |holds: bool, name: &str, value: u64, rule: &str| match holds {
            true => Ok(()),
            false => Err(format!("its {name} is {value}, and must be {rule}")),
        };
        let rank = self.dimensions.len();
        require((1..=MAX_RANK).contains(&rank), "rank", rank as u64, "from 1 to 5")?;
        require(self.address.is_multiple_of(16), "address", self.address, "a multiple of 16")?;
        for (index, &Dimension { size, stride, box_size, step }) in self.dimensions.iter().enumerate() {
            require((1..=1 << 32).contains(&size), "size", size, "from 1 to 2^32")?;
            require((1..=256).contains(&box_size), "box size", box_size, "from 1 to 256")?;
            require((1..=8).contains(&step), "element stride", step, "from 1 to 8")?;
            let is_allowed = index == 0 || (stride.is_multiple_of(16) && stride < 1 << 40);
            require(is_allowed, "stride", stride, "a multiple of 16 below 2^40")?;
        }
        let row = self.dimensions[0].box_size.saturating_mul(self.element_bytes);
        require(row.is_multiple_of(16), "box's row in bytes", row, "a multiple of 16")?;
        let fits = self.swizzle == Swizzle::None || row <= self.swizzle.span() as u64;
        require(fits, "box's row in bytes", row, "within the swizzle's span")
    }

    /// The chunks of the box whose first element is at `corner`, and which is at `start` in shared memory.
    pub(crate) fn chunks(
        &self,
        corner: &[i64],
        start: usize,
        max_bytes: usize,
    ) -> Result<Vec<Chunk>, String> {
        let (first, element) = (self.dimensions[0], self.element_bytes as i64);
        let (row_bytes, left) = ((first.box_size * self.element_bytes) as usize, corner[0] * element);
        let counts: [_; MAX_RANK] = from_fn(|index| {
            self.dimensions.get(index).map_or(1, |it| it.box_size.div_ceil(it.step) as usize)
        });
        let rows: usize = counts[1..].iter().product();
        if corner.len() != self.dimensions.len() {
            return Err(format!(
                "it gives {} coordinates to a map of rank {}",
                corner.len(),
                self.dimensions.len()
            ));
        } else if left % CHUNK_BYTES as i64 != 0 {
            return Err(format!("the box starts {left} bytes into a row, which is not a multiple of 16"));
        } else if self.swizzle != Swizzle::None && row_bytes != self.swizzle.span() {
            return Err(
                "the virtual GPU does not know the layout of a box that is narrower than its swizzle".into(),
            );
        } else if rows * row_bytes > max_bytes {
            return Err(format!("a box of {} bytes does not fit in shared memory", rows * row_bytes));
        }

        let mut chunks = Vec::with_capacity(rows * row_bytes / CHUNK_BYTES);
        for row in 0..rows {
            let (mut rest, mut address, mut is_inside) = (row, self.address, true);
            for ((dimension, count), corner) in self.dimensions.iter().zip(counts).zip(corner).skip(1) {
                let coordinate = corner + (rest % count) as i64 * dimension.step as i64;
                is_inside &= (0..dimension.size as i64).contains(&coordinate);
                address = address.wrapping_add(dimension.stride.wrapping_mul(coordinate as u64));
                rest /= count;
            }
            chunks.extend((0..row_bytes).step_by(CHUNK_BYTES).map(|offset| {
                let column = left + offset as i64;
                let to_edge = if is_inside && column >= 0 { first.size as i64 * element - column } else { 0 };
                Chunk {
                    shared: self.swizzle.apply(start + row * row_bytes + offset),
                    global: address.wrapping_add_signed(column),
                    live_bytes: to_edge.clamp(0, CHUNK_BYTES as i64) as usize,
                }
            }));
        }
        Ok(chunks)
    }
}
