//! One timeline for all hosts, which need share neither a clock nor a file system.
//!
//! The first host writes the trace file. Each other host writes a part, in the first one's time as it stood at the
//! start. When its ranks have left, its leader compares the clocks again, corrects for their drift and sends the part
//! to rank 0. If that fails, the part stays where it is, as a trace of its own.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::path::Path;
use std::time::Duration;

use iris_base::{Deadline, Failure, Pace, monotonic_ns};
use iris_observe::timeline::{self, ClockReading};
use iris_observe::{Options, log};

use super::wait::{Purpose, Waiter};
use crate::deadline::warn_if_due;
use crate::error::{Result, WorldError};
use crate::fabric::{Fabric, tag};
use crate::health::Health;

/// The quickest of this many round trips gives the estimate of a clock's offset.
const ROUND_TRIPS: usize = 32;

/// About how much of a part goes in one message.
const CHUNK_BYTES: usize = 1 << 20;

/// Aligns the hosts' clocks, and starts this rank's timeline at `path`, or in its host's part of that. `broadcast`
/// must give every rank of the host the bytes that the leader passes.
pub(crate) fn start_timeline(
    health: &Health,
    fabric: &Fabric,
    options: &Options,
    path: &Path,
    broadcast: impl FnOnce(&[u8]) -> Result<Vec<u8>>,
) -> Result<()> {
    let waiter =
        Waiter { health, fabric, operation: &"init()", purpose: Purpose::Collective { has_deadline: true } };
    let mut at_start = ClockReading::default();
    if fabric.rank == 0 {
        (1..fabric.hosts.count()).try_for_each(|host| tell_time(waiter, fabric.hosts.leader(host)))?;
    } else if fabric.is_leader() {
        at_start = read_clock(waiter)?;
    }
    let (offset, host) =
        (i64::from_le_bytes(word(&broadcast(&at_start.offset.to_le_bytes())?)), fabric.host());
    log::debug!(health.origin, Timeline, "the first host's clock is {offset} ns ahead of this one's");

    let mut path = path.to_owned();
    if host != 0 {
        path.as_mut_os_string().push(format!(".host{host}"));
    }
    Options { trace: Some(path.clone()), ..options.clone() }.start_timeline()?;
    timeline::set_host(fabric.hosts.name(host), offset);
    *fabric.trace.lock() = fabric.is_leader().then_some((path, at_start));
    Ok(())
}

/// Brings the hosts' parts to rank 0. This rank must have left the world, and written its events.
pub(crate) fn merge_timelines(health: &Health, fabric: &Fabric) {
    let Some((path, at_start)) = fabric.trace.lock().take() else { return };
    let waiter = Waiter { health, fabric, operation: &"the timeline's merge", purpose: Purpose::Shutdown };
    let merged = health.check().and_then(|()| match fabric.rank {
        0 => (1..fabric.hosts.count()).try_for_each(|host| receive_part(waiter, fabric.hosts.leader(host))),
        _ => wait_for_host(waiter).and_then(|()| send_part(waiter, &path, at_start)),
    });
    let (Err(cause), path) = (merged, path.display()) else { return };
    match fabric.rank {
        0 => log::warn!(health.origin, Timeline, "other hosts keep their events, in {path}.hostN: {cause}"),
        _ => log::warn!(health.origin, Timeline, "this host's events stay in {path}: {cause}"),
    }
}

fn receive_part(waiter: Waiter, leader: usize) -> Result<()> {
    tell_time(waiter, leader)?;
    loop {
        match waiter.receive(leader, tag::TIMELINE)? {
            end if end.is_empty() => return waiter.send(end, leader, tag::TIMELINE),
            lines => timeline::append(&lines)?,
        }
    }
}

/// Waits until every rank of this host has finished, and so has written its events.
fn wait_for_host(Waiter { health, fabric, .. }: Waiter) -> Result<()> {
    let (control, mut deadline) = (&health.control, Deadline::after(fabric.timeout));
    let unfinished = || control.ranks().iter().copied().find(|&rank| !control.status(rank).has_finished());
    let check = |_| {
        health.poll_hosts();
        health.check()?;
        let Some(rank) = unfinished() else { return Ok(()) };
        if deadline.has_passed(Duration::ZERO) {
            let (missing, operation) = (vec![rank], "its end".into());
            return Err(WorldError::Timeout { missing, operation, timeout: fabric.timeout }.into());
        }
        warn_if_due(&mut deadline, health.origin, || {
            format!("rank {rank} to end, so that the timeline can be merged")
        });
        Ok(())
    };
    Pace::sleeping(Duration::from_millis(1)).wait(|| unfinished().is_none().then_some(()), check)
}

/// Sends the part in chunks. An empty message ends it, and rank 0 answers with another once it has written all.
fn send_part(waiter: Waiter, path: &Path, at_start: ClockReading) -> Result<()> {
    let at_end = read_clock(waiter)?;
    let unreadable = |error: io::Error| Failure::from(WorldError::system("read this host's timeline")(error));
    let mut chunk = Vec::new();
    for line in events_of(path).map_err(unreadable)? {
        timeline::correct_drift(&line.map_err(unreadable)?, [at_start, at_end], &mut chunk);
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
        waiter.send(monotonic_ns().to_le_bytes().into(), leader, tag::TIMELINE)
    })
}

/// Asks rank 0 the time. The error is at most half the round trip.
fn read_clock(waiter: Waiter) -> Result<ClockReading> {
    let mut best = (u64::MAX, ClockReading::default());
    for _ in 0..ROUND_TRIPS {
        let asked = monotonic_ns();
        waiter.send(Vec::new(), 0, tag::TIMELINE)?;
        let theirs = u64::from_le_bytes(word(&waiter.receive(0, tag::TIMELINE)?));
        let round_trip = monotonic_ns() - asked;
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
