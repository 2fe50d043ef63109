//! Tries each capability of a GPU.

use super::driver::{self, Call, Driver, Identity, Ordinal};
use super::session::Session;
use crate::error::Result;
use crate::log::Origin;
use crate::{DeviceKind, Probe, Report};

/// The cause, if a capability is missing.
pub(super) type Finding<T = ()> = std::result::Result<T, String>;

pub(super) const VMM: &str = "virtual memory management";
pub(super) const FINE_GRAINED: &str = "fine-grained memory";

const NO_ATOMICS: &str = "the link does not carry them";

pub(crate) fn reports(kind: DeviceKind) -> Result<Vec<Report>> {
    let driver = super::detect::driver(kind)?;
    let report = |ordinal| {
        let session = Session::open(driver, ordinal, Origin::UNKNOWN)?;
        let properties = &session.card.properties;
        let mut probes =
            vec![Probe::new("the architecture", session.target()), Probe::new(VMM, vmm(session))];
        if kind == DeviceKind::Hip {
            probes.push(Probe::new(FINE_GRAINED, fine_grained(session)));
        }
        probes.push(Probe::new("cooperative launch", expect(Ok(properties.cooperative), "the GPU lacks it")));
        probes
            .extend((0..driver.count()).filter(|&peer| peer != ordinal).flat_map(|peer| link(session, peer)));
        Ok(Report { name: session.card.name(), target: properties.target.clone().ok(), probes })
    };
    (0..driver.count()).map(report).collect()
}

/// Makes, exports and maps one granule, and gives its size.
pub(super) fn vmm(session: Session) -> Finding<u64> {
    let gpu = session.card.ordinal;
    let try_it = |driver: &dyn Driver| {
        if let Some(cause) = driver.lacks_vmm(gpu)? {
            return Ok(Err(cause));
        }
        let bytes = driver.granularity(gpu)?;
        let _undo_last_first = {
            let address = driver.reserve(bytes, bytes)?;
            // SAFETY: this and the next two free what only this function knows of, in the reverse of their order.
            let reserved =
                Undo(session, Some(move |driver: &dyn Driver| unsafe { driver.unreserve(address, bytes) }));
            let memory = driver.create(gpu, bytes)?;
            // SAFETY: as above.
            let created = Undo(session, Some(move |driver: &dyn Driver| unsafe { driver.release(memory) }));
            driver.export_descriptor(memory)?;
            driver.map(address, bytes, memory)?;
            // SAFETY: as above.
            let mapped =
                Undo(session, Some(move |driver: &dyn Driver| unsafe { driver.unmap(address, bytes) }));
            driver.grant(gpu, address, 0, bytes)?;
            (mapped, created, reserved)
        };
        Ok(Ok(bytes as u64))
    };
    session.attempt(try_it).map_err(|error| error.to_string())?
}

struct Undo<F: FnOnce(&dyn Driver) -> Call + Send + 'static>(Session, Option<F>);

impl<F: FnOnce(&dyn Driver) -> Call + Send + 'static> Drop for Undo<F> {
    fn drop(&mut self) {
        if let Some(calls) = self.1.take() {
            self.0.free(calls);
        }
    }
}

pub(super) fn fine_grained(session: Session) -> Finding {
    expect(session.card.driver.has_fine_grained_memory(session.card.ordinal), "the GPU offers none")
}

/// Whether this GPU can reach the memory of `peer`, and update it atomically.
pub(super) fn link(session: Session, peer: Ordinal) -> [Probe; 2] {
    let (driver, gpu) = (session.card.driver, session.card.ordinal);
    let access = expect(driver.can_access(gpu, peer), "the driver finds no path between the two");
    let atomics = access.clone().and_then(|()| expect(driver.has_peer_atomics(gpu, peer), NO_ATOMICS));
    let peer = format!("{}:{peer}", driver.kind());
    [
        Probe::new(format!("peer access to {peer}"), access),
        Probe::new(format!("atomic access to {peer}"), atomics),
    ]
}

/// Whether this GPU can update the memory of one that the process cannot see. An unknown answer counts as no.
pub(super) fn hidden_link(session: Session, peer: &Identity) -> Probe {
    let outcome = match session.card.driver.has_hidden_peer_atomics(&session.card.identity, peer) {
        Ok(answer) => expect(Ok(answer), NO_ATOMICS),
        Err(cause) => Err(format!("its link cannot be queried ({cause}); let every rank see all GPUs")),
    };
    Probe::new(format!("atomic access to the hidden GPU {}", driver::pci_address(peer)), outcome)
}

fn expect(answer: Call<bool>, otherwise: &str) -> Finding {
    answer.map_err(|error| error.to_string())?.then_some(()).ok_or_else(|| otherwise.into())
}
