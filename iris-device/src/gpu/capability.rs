//! Finds out what a GPU can do, by trying each capability.

use iris_observe::log::Origin;

use super::driver::{self, Call, Driver, Identity, Ordinal};
use super::memory::AddressRange;
use super::session::Session;
use crate::error::Result;
use crate::kind::DeviceKind;
use crate::probe::{Probe, Report};

pub(super) const VMM: &str = "virtual memory management";

const NO_ATOMICS: &str = "the link does not carry them";

/// A report on each GPU of this kind that the process can see.
pub(crate) fn reports(kind: DeviceKind) -> Result<Vec<Report>> {
    let driver = super::detect::driver(kind)?;
    let report = |ordinal| {
        let session = Session::open(driver, ordinal, Origin::UNKNOWN)?;
        let mut probes =
            vec![Probe::new("the architecture", session.target()), Probe::new(VMM, vmm(session))];
        probes.extend((kind == DeviceKind::Hip).then(|| fine_grained(session)));
        let cooperative = require(Ok(session.properties.cooperative), "the GPU lacks it");
        probes.push(Probe::new("cooperative launch", cooperative));
        probes
            .extend((0..driver.count()).filter(|&peer| peer != ordinal).flat_map(|peer| link(session, peer)));
        Ok(Report { name: session.name.clone(), target: session.properties.target.clone().ok(), probes })
    };
    (0..driver.count()).map(report).collect()
}

/// Allocates, maps and exports the smallest possible piece of VMM memory. Returns its size, or why that failed.
pub(super) fn vmm(session: Session) -> Result<u64, String> {
    let try_it = |driver: &Driver| {
        if let Some(cause) = driver.lacks_vmm(session.ordinal)? {
            return Ok(Err(cause));
        }
        let granularity = driver.granularity(session.ordinal)? as u64;
        AddressRange::allocate(session, granularity, granularity)?.export().map(|_| Ok(granularity))
    };
    session.call_quietly(try_it).map_err(|error| error.to_string())?
}

/// Whether the GPU has memory that stays coherent with other GPUs while kernels run.
pub(super) fn fine_grained(session: Session) -> Probe {
    let answer = session.driver.has_fine_grained_memory(session.ordinal);
    Probe::new("fine-grained memory", require(answer, "the GPU offers none"))
}

/// Whether this GPU can access the memory of `peer`, and whether it can update that memory atomically.
pub(super) fn link(session: Session, peer: Ordinal) -> [Probe; 2] {
    let (driver, gpu) = (session.driver, session.ordinal);
    let access = require(driver.can_access(gpu, peer), "the driver finds no path between the two");
    let atomics = access.clone().and_then(|()| require(driver.has_peer_atomics(gpu, peer), NO_ATOMICS));
    [("peer", access), ("atomic", atomics)]
        .map(|(what, outcome)| Probe::new(format!("{what} access to {}:{peer}", driver.kind), outcome))
}

/// Whether this GPU can atomically update the memory of a GPU that is hidden from the process. If the driver cannot
/// tell, the answer is no.
pub(super) fn hidden_link(session: Session, peer: &Identity) -> Probe {
    let outcome = match session.driver.has_hidden_peer_atomics(&session.identity, peer) {
        Ok(answer) => require(Ok(answer), NO_ATOMICS),
        Err(cause) => Err(format!("its link cannot be queried ({cause}); let every rank see all GPUs")),
    };
    Probe::new(format!("atomic access to the hidden GPU {}", driver::pci_address(peer)), outcome)
}

/// Succeeds if the driver answered yes.
fn require(answer: Call<bool>, otherwise: &str) -> Result<(), String> {
    answer.map_err(|error| error.to_string())?.then_some(()).ok_or_else(|| otherwise.into())
}
