//! The driver's call that makes a tensor map.

use super::current_gpu;
use crate::tensor_map::MAX_RANK;
use crate::{Dimension, Swizzle, TensorMap};

/// The size of each `CUtensorMapDataType` up to `BFLOAT16`. Later types convert or pack their elements.
const ELEMENT_BYTES: [u64; 10] = [1, 2, 4, 4, 8, 8, 2, 4, 8, 2];

export! {
    cuTensorMapEncodeTiled(
        map: *mut [u8; TensorMap::BYTES], element_type: u32, rank: u32, address: u64, sizes: *const u64,
        strides: *const u64, box_sizes: *const u32, steps: *const u32, interleave: u32, swizzle: u32,
        l2_promotion: u32, fill: u32
    ) {
        current_gpu();
        require!(map.addr().is_multiple_of(TensorMap::ALIGNMENT), "the map's address is not a multiple of 64");
        require!(rank as usize <= MAX_RANK, "no map has the rank {rank}");
        require!(l2_promotion < 4, "there is no L2 promotion {l2_promotion}");
        let (Some(&element_bytes), Some(&swizzle), 0, 0) =
            (ELEMENT_BYTES.get(element_type as usize), Swizzle::ALL.get(swizzle as usize), interleave, fill)
        else {
            super::refuse(format_args!("the element type, swizzle, interleave or fill is not known"))
        };
        let dimension = |index: usize| Dimension {
            size: *sizes.add(index),
            stride: index.checked_sub(1).map_or(element_bytes, |before| *strides.add(before)),
            box_size: (*box_sizes.add(index)).into(),
            step: (*steps.add(index)).into(),
        };
        let dimensions = (0..rank as usize).map(dimension).collect();
        let encoded = TensorMap { address, element_bytes, dimensions, swizzle }.encode();
        *map = encoded.unwrap_or_else(|error| super::refuse(format_args!("{error}")));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::driver::CURRENT_GPU;

    #[test]
    fn the_arguments_reach_their_fields() {
        #[repr(align(64))]
        struct Aligned([u8; TensorMap::BYTES]);
        const FLOAT64: u32 = 8;

        CURRENT_GPU.set(Some(0));
        let (mut map, sizes, strides, box_sizes, steps) =
            (Aligned([0; _]), [100, 50], [1024], [8, 30], [1, 2]);
        // SAFETY: the arrays have the lengths that a rank of 2 needs.
        let code = unsafe {
            let (sizes, strides, box_sizes, steps) =
                (sizes.as_ptr(), strides.as_ptr(), box_sizes.as_ptr(), steps.as_ptr());
            cuTensorMapEncodeTiled(
                &raw mut map.0,
                FLOAT64,
                2,
                4096,
                sizes,
                strides,
                box_sizes,
                steps,
                0,
                2,
                3,
                0,
            )
        };
        let dimensions = vec![
            Dimension { size: 100, stride: 8, box_size: 8, step: 1 },
            Dimension { size: 50, stride: 1024, box_size: 30, step: 2 },
        ];
        let expected = TensorMap { address: 4096, element_bytes: 8, dimensions, swizzle: Swizzle::Bytes64 };
        assert_eq!((code, TensorMap::decode(&map.0)), (0, Ok(expected)));
    }
}
