//! The link between this rank's GPU and the one that has a peer's heap.

use iris_observe::log;

use crate::error::{DeviceError, Result};
use crate::gpu::capability;
use crate::gpu::driver::Identity;
use crate::gpu::session::Session;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Link {
    SameGpu,
    OtherGpu {
        has_atomics: bool,
        /// Whether the launcher hides that GPU from this process. Only an import then shows whether it is accessible.
        is_hidden: bool,
    },
}

impl Link {
    /// The link to the heap of `peer`, which is on the GPU `theirs`. It is an error if there is known to be none.
    pub(super) fn find(session: Session, peer: usize, theirs: &Identity) -> Result<Self> {
        if *theirs == session.identity {
            return Ok(Self::SameGpu);
        }
        let visible = (0..session.driver.count()).find(|&gpu| session.driver.identity(gpu) == Ok(*theirs));
        let atomics = match visible.map(|gpu| capability::link(session, gpu)) {
            None => capability::hidden_link(session, theirs),
            Some([access, atomics]) => {
                log::debug!(session, Device, "{access}");
                if access.outcome.is_err() {
                    return Err(session.unavailable(
                        format!("{} cannot reach the heap of rank {peer}, since {access}", session.name),
                        "Pick GPUs that are linked with CUDA_VISIBLE_DEVICES or HIP_VISIBLE_DEVICES, or name one GPU \
                         there for all ranks",
                    ));
                }
                atomics
            }
        };
        if atomics.outcome.is_ok() {
            log::debug!(session, Device, "{atomics}");
        } else {
            log::info!(session, Device, "{atomics}. An atomic update of rank {peer}'s memory is an error");
        }
        Ok(Self::OtherGpu { has_atomics: atomics.outcome.is_ok(), is_hidden: visible.is_none() })
    }

    /// Adds the likely cause to the error of an import, if the peer's GPU is hidden.
    pub(super) fn explain(self, session: Session, peer: usize, error: DeviceError) -> DeviceError {
        match (self, error) {
            (Self::OtherGpu { is_hidden: true, .. }, DeviceError::Driver(error)) => session.unavailable(
                format!("the heap of rank {peer} is on a GPU that this process cannot see, and {error}"),
                "Let each rank open all GPUs of its host: give srun --gpus-per-node in place of --gpus-per-task, or \
                 add --gres-flags=allow-task-sharing",
            ),
            (_, error) => error,
        }
    }
}
