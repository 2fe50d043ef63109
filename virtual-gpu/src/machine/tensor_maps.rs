//! Executes `tensormap` and the proxy fences.
//!
//! A card caches the tensor maps that it reads from global memory. So a block may use such a map only as the map was
//! at the block's latest `fence.proxy.tensormap::generic.acquire`, and only if the block released its own writes to the
//! map before that. A map among the kernel's parameters needs no fence.

use super::access::{Place, first};
use super::execute::{Executor, LaneResult};
use super::warp::lanes;
use crate::TensorMap;
use crate::ptx::{Address, Instruction, ProxyFence, Space, Strength};
use crate::tensor_map::{CHUNK_BYTES, Field};

type MapBytes = [u8; TensorMap::BYTES];

/// A map in global memory, with the bytes that it must keep.
#[derive(Clone, Copy)]
pub struct MapInUse {
    address: u64,
    bytes: MapBytes,
}

/// What a block found when it acquired a map.
pub struct AcquiredMap {
    bytes: MapBytes,
    was_released: bool,
}

impl Executor<'_, '_> {
    pub fn proxy_fence(&mut self, instruction: &Instruction, fence: ProxyFence, enabled: u32) -> LaneResult {
        match fence {
            ProxyFence::Async(space) => {
                if space != Some(Space::Global) {
                    self.block.hazards.fence();
                }
                if space != Some(Space::Shared) {
                    self.block.view.fence_async_proxy();
                }
            }
            ProxyFence::ReleaseMaps => self.block.view.release_maps(),
            ProxyFence::AcquireMap(address) => {
                for lane in lanes(enabled, 0) {
                    let address = self.operand(instruction, 0)[lane].wrapping_add(address.offset);
                    let at = self.global_location(lane, address, TensorMap::BYTES, TensorMap::ALIGNMENT)?;
                    let was_released = self.block.view.has_released_map(at, TensorMap::BYTES);
                    self.block.maps.insert(
                        address,
                        AcquiredMap { bytes: self.latest_map(lane, address)?, was_released },
                    );
                }
            }
        }
        Ok(())
    }

    /// Executes `tensormap.replace`, which reads and writes the whole map. `mask` has the bits of its operand.
    pub fn edit_map(
        &mut self,
        instruction: &Instruction,
        address: Address,
        field: Field,
        mask: u64,
        enabled: u32,
    ) -> LaneResult {
        for lane in lanes(enabled, 0) {
            let [base, value] = [0, 1].map(|index| self.operand(instruction, index)[lane]);
            let mut map = self.read_map(lane, base, address)?;
            field.set(&mut map, value & mask);
            self.write_map(lane, base, address, &map)?;
        }
        Ok(())
    }

    /// Executes `tensormap.cp_fenceproxy`.
    pub fn publish_map(&mut self, instruction: &Instruction, to: Address, from: Address) -> LaneResult {
        let [to_base, from_base] = [0, 1].map(|index| self.operand(instruction, index)[0]);
        let map = self.read_map(0, from_base, from)?;
        self.write_map(0, to_base, to, &map)?;
        self.block.view.release_maps();
        Ok(())
    }

    fn read_map(&mut self, lane: usize, base: u64, address: Address) -> LaneResult<MapBytes> {
        self.place(lane, base, address, TensorMap::BYTES, TensorMap::ALIGNMENT)?;
        let mut words = [0; TensorMap::BYTES / 8];
        for (words, at) in words.chunks_mut(CHUNK_BYTES / 8).zip((base..).step_by(CHUNK_BYTES)) {
            self.read(self.place(lane, at, address, CHUNK_BYTES, CHUNK_BYTES)?, Strength::Weak, 8, words);
        }
        Ok(first(words.map(u64::to_le_bytes).as_flattened()))
    }

    fn write_map(&mut self, lane: usize, base: u64, address: Address, map: &MapBytes) -> LaneResult {
        if let Place::Global(_) = self.place(lane, base, address, TensorMap::BYTES, TensorMap::ALIGNMENT)? {
            self.block.maps.remove(&base.wrapping_add(address.offset));
        }
        for (chunk, at) in map.chunks(CHUNK_BYTES).zip((base..).step_by(CHUNK_BYTES)) {
            let words = [0, 8].map(|start| u64::from_le_bytes(first(&chunk[start..])));
            self.write(lane, self.place(lane, at, address, CHUNK_BYTES, CHUNK_BYTES)?, 8, &words)?;
        }
        Ok(())
    }

    /// The bytes at `address` after every store so far, visible or not.
    fn latest_map(&self, lane: usize, address: u64) -> LaneResult<MapBytes> {
        let mut bytes = [0; TensorMap::BYTES];
        self.global_location(lane, address, TensorMap::BYTES, TensorMap::ALIGNMENT)?.copy_to(&mut bytes);
        Ok(bytes)
    }

    /// Reads the map of a copy that starts now.
    pub fn use_map(
        &self,
        lane: usize,
        base: u64,
        address: Address,
    ) -> LaneResult<(TensorMap, Option<MapInUse>)> {
        let refuse = |problem: &str| (lane, format!("the tensor map cannot be used: {problem}"));
        let (bytes, in_use) = match self.place(lane, base, address, TensorMap::BYTES, TensorMap::ALIGNMENT)? {
            Place::ReadOnly(memory) => (first(memory), None),
            Place::Global(_) => {
                let address = base.wrapping_add(address.offset);
                let bytes = self.latest_map(lane, address)?;
                match self.block.maps.get(&address).filter(|acquired| acquired.bytes == bytes) {
                    None => {
                        Err("the block has not acquired it with `fence.proxy.tensormap` since it was written")
                    }
                    Some(AcquiredMap { was_released: false, .. }) => {
                        Err("the block acquired it before releasing it with `fence.proxy.tensormap`")
                    }
                    Some(_) => Ok((bytes, Some(MapInUse { address, bytes }))),
                }
                .map_err(refuse)?
            }
            _ => return Err(refuse("it is not in global, constant or parameter memory")),
        };
        Ok((TensorMap::decode(&bytes).map_err(|problem| refuse(&problem))?, in_use))
    }

    /// Checks that a map has not changed while a copy could read it.
    pub fn end_map_use(&self, lane: usize, map: Option<MapInUse>) -> LaneResult {
        match map {
            Some(MapInUse { address, bytes }) if self.latest_map(lane, address)? != bytes => Err((
                lane,
                format!("the tensor map at {address:#x} changed while a copy that uses it was in flight"),
            )),
            _ => Ok(()),
        }
    }
}
