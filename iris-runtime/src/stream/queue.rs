//! Where a kernel can be launched.

use iris_compiler::Gpu;
use iris_device::DeviceKind;
use iris_lang::lang::Rank;
use iris_observe::log::Source;

use super::Stream;
use crate::error::Result;
use crate::instances::Kernel;

/// Where a kernel can be launched: a stream, or a context for its default stream.
pub trait Queue: Source + Sealed {
    /// The stream that its launches go to.
    fn as_stream(&self) -> &Stream;

    /// The rank whose queue this is.
    fn rank(&self) -> Rank {
        Rank::new(self.origin().rank().unwrap_or_default())
    }

    /// The device that runs its launches.
    #[inline]
    fn device(&self) -> DeviceKind {
        self.as_stream().device.kind()
    }

    /// The GPU to choose tile sizes for: the device's own, or the one that a `simt` device stands for. If a
    /// [bundle](crate::bundle) is being made or used, it is the GPU that the bundle is for.
    #[inline]
    fn gpu(&self) -> Option<Gpu> {
        self.as_stream().device.gpu()
    }

    /// How many of the host's threads share the programs of a launch. On a GPU, none.
    fn threads(&self) -> usize {
        self.as_stream().device.threads()
    }

    /// Names the kernels that this call would launch with other sizes, or on another machine, so that a
    /// [bundle](crate::bundle) has them too. `list` adds them to its argument, and runs only under `iris bundle`.
    #[inline]
    fn include_kernels(&self, list: impl FnOnce(&mut Vec<&'static Kernel>) -> Result<()>) -> Result<()>
    where
        Self: Sized,
    {
        let stream = self.as_stream();
        if stream.device.is_recording() { include_listed(stream, Box::new(list)) } else { Ok(()) }
    }
}

type KernelList<'a> = Box<dyn FnOnce(&mut Vec<&'static Kernel>) -> Result<()> + 'a>;

#[cold]
fn include_listed(stream: &Stream, list: KernelList<'_>) -> Result<()> {
    let mut kernels = Vec::new();
    list(&mut kernels)?;
    kernels.iter().try_for_each(|kernel| Ok(stream.device.include(&kernel.0)?))
}

/// Keeps applications from implementing [`Queue`]: such a queue could hand one rank's addresses to another's device.
pub trait Sealed {}

impl Sealed for Stream {}

impl Queue for Stream {
    #[inline]
    fn as_stream(&self) -> &Stream {
        self
    }
}
