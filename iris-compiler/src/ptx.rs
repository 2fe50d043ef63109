//! What the PTX of a kernel for Hopper needs of a card and of its driver.

use std::borrow::Cow;

use crate::{Compiled, Sm, Target};

/// The target of PTX that uses `wgmma` or tensor maps.
pub(crate) const HOPPER_TARGET: &str = "sm_90a";

/// The PTX version, times ten, of a kernel that builds tensor maps.
pub(crate) const TENSOR_MAP_VERSION: u32 = 83;

/// Ends each line that needs that version. Without those lines, the kernel copies with `cp.async` instead.
pub(crate) const TENSOR_MAP_MARK: &str = "// needs tensor maps";

/// The first driver that is given tensor maps, as CUDA numbers its versions. Earlier ones lack the instructions, or
/// take the stride in other units: Triton makes up for that in every version before this one.
const TENSOR_MAP_DRIVER: i32 = 12_060;

impl Compiled {
    /// Whether the code runs only on its own target. Other PTX also runs on every later card.
    pub fn is_architecture_specific(&self) -> bool {
        let directive = format!(".target {HOPPER_TARGET}");
        self.target == Target::Nvidia(Sm::Sm90) && String::from_utf8_lossy(&self.code).contains(&directive)
    }
}

/// `code`, as a driver of this version can compile it. The version is 12040 for CUDA 12.4.
pub fn ptx_for_driver(code: &[u8], driver: i32) -> Cow<'_, [u8]> {
    let is_old = driver < TENSOR_MAP_DRIVER;
    let Some(text) = is_old.then(|| String::from_utf8_lossy(code)).filter(|it| it.contains(TENSOR_MAP_MARK))
    else {
        return code.into();
    };
    let directive = |version: u32| format!(".version {}.{}", version / 10, version % 10);
    let kept: String = text.split_inclusive('\n').filter(|line| !line.contains(TENSOR_MAP_MARK)).collect();
    kept.replacen(&directive(TENSOR_MAP_VERSION), &directive(Sm::Sm90.ptx_version()), 1).into_bytes().into()
}
