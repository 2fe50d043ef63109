//! How many programs a launch runs.

use iris_ir::abi::MAX_GRID;

use crate::error::{KernelError, Result};

/// The programs of a launch. A `usize`, `[usize; 2]` or `[usize; 3]` converts to it.
///
/// The first axis holds up to 2,147,483,647 programs and the others 65,535. An empty grid does nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grid {
    programs: [usize; 3],
    is_cooperative: bool,
}

impl Grid {
    /// A grid whose programs all run at once, so that they may wait for each other. A device that cannot hold so
    /// many refuses the launch.
    pub fn cooperative(programs: impl Into<Self>) -> Self {
        Self { is_cooperative: true, ..programs.into() }
    }
}

impl From<[usize; 3]> for Grid {
    #[inline]
    fn from(programs: [usize; 3]) -> Self {
        Self { programs, is_cooperative: false }
    }
}

impl From<[usize; 2]> for Grid {
    #[inline]
    fn from([x, y]: [usize; 2]) -> Self {
        [x, y, 1].into()
    }
}

impl From<usize> for Grid {
    #[inline]
    fn from(x: usize) -> Self {
        [x, 1, 1].into()
    }
}

/// A grid that is within the limits.
#[derive(Clone, Copy)]
pub struct Extents {
    programs: [u32; 3],
    pub(super) is_cooperative: bool,
}

impl Extents {
    /// Checks a grid for a launch of `kernel`.
    #[inline]
    pub fn of(Grid { programs, is_cooperative }: Grid, kernel: &'static str) -> Result<Self> {
        if (0..3).any(|axis| programs[axis] > MAX_GRID[axis] as usize) {
            return Err(KernelError::GridTooLarge { kernel, grid: programs }.into());
        }
        Ok(Self { programs: programs.map(|count| count as u32), is_cooperative })
    }

    /// The number of programs along each axis.
    #[inline]
    pub fn programs(self) -> [u32; 3] {
        self.programs
    }
}
