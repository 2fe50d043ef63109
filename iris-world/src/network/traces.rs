//! One timeline for all hosts, which need share neither a clock nor a file system.
//!
//! The first host writes the trace file. Each other host writes a part, in the first one's time as it stood at the
//! start. When its ranks have left, its leader compares the clocks again, corrects for their drift and sends the part
//! to rank 0. If that fails, the part stays where it is, as a trace of its own.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use super::fabric::tag;
use super::wait::{Purpose, Waiter};
use super::{Fabric, lock};
use crate::deadline::Deadline;
use crate::health::Health;
use crate::timeline::{self, ClockReading, now};
use crate::{Error, Result, WorldError, log};
use crate::{Operation, Turn};

/// The quickest of this many round trips gives the estimate.
const ROUND_TRIPS: usize = 32;

/// About how much of a part goes in one message.
const CHUNK_BYTES: usize = 1 << 20;

/// What a leader must remember until its host's end.
pub(super) struct SharedTrace {
    path: PathBuf,
    at_start: ClockReading,
}

impl Turn<'_> {
    /// Aligns the hosts' clocks, and starts this rank's timeline. Collective; all ranks trace, or none.
    pub fn start_timeline(&mut self, settings: &iris_observe::Options) -> Result<()> {
        let health = &*self.world.health;
        let (Some(fabric), Some(path)) = (&health.fabric, &settings.trace) else {
            return Ok(log::start_timeline(settings)?);
        };
        let operation = Operation::new("init");
        let purpose = Purpose::Meeting { has_deadline: true };
        let waiter = Waiter { health, fabric, operation: &operation, purpose };
        let mut at_start = ClockReading::default();
        if fabric.rank == 0 {
            (1..fabric.hosts.count()).try_for_each(|host| tell_time(waiter, fabric.hosts.leader(host)))?;
        } else if fabric.is_leader() {
            at_start = read_clock(waiter)?;
        }
        let offset = self.hear_leader(operation, &at_start.offset.to_le_bytes())?;
        let (offset, host) = (i64::from_le_bytes(word(&offset)), fabric.host());
        log::debug!(health.origin, Timeline, "the first host's clock is {offset} ns ahead of this one's");

        let mut path = path.clone();
        if host != 0 {
            path.as_mut_os_string().push(format!(".host{host}"));
        }
        log::start_timeline(&iris_observe::Options { trace: Some(path.clone()), ..settings.clone() })?;
        timeline::set_host(fabric.hosts.name(host), offset);
        if fabric.is_leader() {
            *lock(&fabric.trace) = Some(SharedTrace { path, at_start });
        }
        Ok(())
    }
}

impl Fabric {
    /// For a rank that has left, and written its events.
    pub(crate) fn merge_timelines(&self, health: &Health) {
        let Some(trace) = lock(&self.trace).take() else { return };
        let waiter =
            Waiter { health, fabric: self, operation: &"the timeline's merge", purpose: Purpose::Farewell };
        let merged = health.check().and_then(|()| match self.rank {
            0 => (1..self.hosts.count()).try_for_each(|host| take_part(waiter, self.hosts.leader(host))),
            _ => send_part(waiter, &trace),
        });
        let (Err(cause), path) = (merged, trace.path.display()) else { return };
        match self.rank {
            0 => {
                log::warn!(health.origin, Timeline, "other hosts keep their events, in {path}.hostN: {cause}")
            }
            _ => log::warn!(health.origin, Timeline, "this host's events stay in {path}: {cause}"),
        }
    }
}

fn take_part(waiter: Waiter, leader: usize) -> Result<()> {
    tell_time(waiter, leader)?;
    loop {
        match waiter.receive(leader, tag::TIMELINE)? {
            end if end.is_empty() => return waiter.send(end, leader, tag::TIMELINE),
            lines => timeline::append(&lines)?,
        }
    }
}

fn send_part(waiter: Waiter, SharedTrace { path, at_start }: &SharedTrace) -> Result<()> {
    let Health { control, origin, .. } = waiter.health;
    let timeout = waiter.fabric.timeout;
    let mut deadline = Deadline::after(timeout);
    while let Some(rank) = control.ranks().find(|&rank| !control.has_finished(rank)) {
        waiter.health.listen();
        waiter.health.check()?;
        if deadline.has_passed(Duration::ZERO) {
            return Err(
                WorldError::Timeout { missing: vec![rank], operation: "its end".into(), timeout }.into()
            );
        }
        deadline.warn_if_due(*origin, || format!("rank {rank} to end, so that the timeline can be merged"));
        thread::sleep(Duration::from_millis(1));
    }

    let at_end = read_clock(waiter)?;
    let unreadable = |error: io::Error| Error::from(WorldError::system("read this host's timeline")(error));
    let mut chunk = Vec::new();
    for line in events_of(path).map_err(unreadable)? {
        timeline::correct_drift(&line.map_err(unreadable)?, [*at_start, at_end], &mut chunk);
        if chunk.len() >= CHUNK_BYTES {
            waiter.send(std::mem::take(&mut chunk), 0, tag::TIMELINE)?;
        }
    }
    if !chunk.is_empty() {
        waiter.send(chunk, 0, tag::TIMELINE)?;
    }
    waiter.send(Vec::new(), 0, tag::TIMELINE)?;
    waiter.receive(0, tag::TIMELINE)?;
    // A copy that is left over does no harm.
    let _ = fs::remove_file(path);
    Ok(())
}

/// The lines of a trace file, less its header and its trailer.
fn events_of(path: &Path) -> io::Result<impl Iterator<Item = io::Result<Vec<u8>>>> {
    let is_event = |line: &Vec<u8>| line.starts_with(b",") && line.ends_with(b"}");
    Ok(BufReader::new(File::open(path)?)
        .split(b'\n')
        .filter(move |line| line.as_ref().map_or(true, is_event)))
}

/// Rank 0's part in [`read_clock`].
fn tell_time(waiter: Waiter, leader: usize) -> Result<()> {
    (0..ROUND_TRIPS).try_for_each(|_| {
        waiter.receive(leader, tag::TIMELINE)?;
        waiter.send(now().to_le_bytes().into(), leader, tag::TIMELINE)
    })
}

/// Asks rank 0 the time. The error is at most half the round trip.
fn read_clock(waiter: Waiter) -> Result<ClockReading> {
    let mut best = (u64::MAX, ClockReading::default());
    for _ in 0..ROUND_TRIPS {
        let asked = now();
        waiter.send(Vec::new(), 0, tag::TIMELINE)?;
        let theirs = u64::from_le_bytes(word(&waiter.receive(0, tag::TIMELINE)?));
        let round_trip = now() - asked;
        if round_trip < best.0 {
            best = (
                round_trip,
                ClockReading { at: theirs, offset: theirs.wrapping_sub(asked + round_trip / 2) as i64 },
            );
        }
    }
    Ok(best.1)
}

fn word(bytes: &[u8]) -> [u8; 8] {
    bytes.try_into().unwrap_or_default()
}
