//! What lies between this rank's GPU and the one that holds a peer's heap.

use crate::error::Result;
use crate::gpu::capability;
use crate::gpu::driver::Identity;
use crate::gpu::session::Session;
use crate::log;
use crate::{DeviceError, Probe};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Link {
    SameGpu,
    Visible {
        has_atomics: bool,
    },
    /// To a GPU that the launcher hides from this process. Only the import can tell whether it can be reached.
    Hidden {
        has_atomics: bool,
    },
}

impl Link {
    /// The link to the heap of `peer`, which is on the GPU `theirs`. It is an error if there is known to be none.
    pub(super) fn find(session: Session, peer: usize, theirs: &Identity) -> Result<Self> {
        let card = session.card;
        if *theirs == card.identity {
            return Ok(Self::SameGpu);
        }
        let has_atomics = |probe: Probe| {
            match probe.outcome {
                Ok(()) => log::debug!(session, Device, "{probe}"),
                Err(_) => log::info!(
                    session,
                    Device,
                    "{probe}. An atomic update of rank {peer}'s memory is an error"
                ),
            }
            probe.outcome.is_ok()
        };
        let is_theirs = |&gpu: &_| card.driver.identity(gpu).is_ok_and(|identity| identity == *theirs);
        let Some(gpu) = (0..card.driver.count()).find(is_theirs) else {
            return Ok(Self::Hidden { has_atomics: has_atomics(capability::hidden_link(session, theirs)) });
        };
        let [access, atomics] = capability::link(session, gpu);
        log::debug!(session, Device, "{access}");
        if access.outcome.is_err() {
            return Err(DeviceError::Unavailable {
                device: card.driver.kind(),
                cause: format!("{} cannot reach the heap of rank {peer}, since {access}", card.name()),
                remedy: "Pick GPUs that are linked with CUDA_VISIBLE_DEVICES or HIP_VISIBLE_DEVICES, or name one GPU \
                         there for all ranks",
            });
        }
        Ok(Self::Visible { has_atomics: has_atomics(atomics) })
    }

    pub(super) fn lacks_atomics(self) -> bool {
        matches!(self, Self::Visible { has_atomics: false } | Self::Hidden { has_atomics: false })
    }

    /// Gives a failed import its likely cause, if the peer's GPU is hidden.
    pub(super) fn explain(self, session: Session, peer: usize, error: DeviceError) -> DeviceError {
        match (self, error) {
            (Self::Hidden { .. }, DeviceError::Driver(error)) => DeviceError::Unavailable {
                device: session.card.driver.kind(),
                cause: format!(
                    "the heap of rank {peer} is on a GPU that this process cannot see, and {error}"
                ),
                remedy: "Let each rank open all GPUs of its host: give srun --gpus-per-node in place of \
                         --gpus-per-task, or add --gres-flags=allow-task-sharing",
            },
            (_, error) => error,
        }
    }
}
