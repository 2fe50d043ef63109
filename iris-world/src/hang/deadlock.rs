//! Finds ranks that wait for each other in a circle, long before the timeout.
//!
//! A rank waits for a peer if it is held up in a collective call that the peer has not made. A circle of such ranks
//! never moves again, provided that each makes its calls one after another. So only the host's collective calls count,
//! with stream barriers and groups' calls on the default stream, and only on ranks that have made them all from one
//! thread.

use std::collections::{HashSet, VecDeque};
use std::time::{Duration, Instant};

use super::health::Health;
use super::{Operation, WorldError};

/// The ranks' counts are not read at one moment. A circle that is the same after this long is real.
const CONFIRM_AFTER: Duration = Duration::from_millis(350);

/// The most ranks that an error names.
const MAX_NAMED: usize = 16;

/// A rank, and the call in which it waits for the next rank of a circle.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Wait {
    rank: usize,
    call: Call,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Call {
    OnHost { sequence: u64 },
    OnGroup { count: u64, word: u64 },
    StreamBarrier { number: u64 },
}

/// The latest circle through this rank, and when it was first seen.
#[derive(Default)]
pub(super) struct Suspicion(Option<(Vec<Wait>, Instant)>);

impl Suspicion {
    /// Ends the world if this rank is in the same circle as before.
    pub(super) fn look(&mut self, health: &Health) {
        let Some(circle) = find_circle(health) else { return };
        match &self.0 {
            Some((known, since)) if *known == circle => {
                if since.elapsed() >= CONFIRM_AFTER {
                    health.end(describe(health, circle).into());
                }
            }
            _ => self.0 = Some((circle, Instant::now())),
        }
    }
}

/// The shortest one through this rank.
fn find_circle(health: &Health) -> Option<Vec<Wait>> {
    let mut reached = HashSet::new();
    let mut paths = VecDeque::from([(health.rank, Vec::new())]);
    while let Some((rank, path)) = paths.pop_front() {
        for peer in health.control.ranks().filter(|&peer| peer != rank) {
            if !reached.contains(&peer)
                && let Some(call) = call_awaiting(health, rank, peer)
            {
                let path = [&path[..], &[Wait { rank, call }]].concat();
                if peer == health.rank {
                    return Some(path);
                }
                reached.insert(peer);
                paths.push_back((peer, path));
            }
        }
    }
    None
}

/// The call in which `rank` waits for `peer`.
fn call_awaiting(health: &Health, rank: usize, peer: usize) -> Option<Call> {
    let Health { control, groups, .. } = health;
    let (table, theirs) = (control.group_calls(rank), control.group_calls(peer));
    if !table.has_one_thread() {
        return None;
    }
    let sequence = control.last_posted(rank);
    if sequence > control.last_posted(peer) {
        return Some(Call::OnHost { sequence });
    }
    control.stuck_at(rank)?;
    let mut shared =
        theirs.shared_with(table).filter(|(_, rows)| rows.iter().all(|row| row.is_on_default_stream()));
    let on_group = shared.find_map(|(index, [answers, calls])| {
        let uncounted = || Some((0, groups.lock().get(index)?.uncounted.as_ref()?(calls.place())?));
        let call = calls.unanswered_by(answers).or_else(|| (peer == health.rank).then(uncounted)?);
        call.map(|(count, word)| Call::OnGroup { count, word })
    });
    on_group.or_else(|| {
        let number = control.stream_barriers(rank).unanswered_by(control.stream_barriers(peer))?;
        Some(Call::StreamBarrier { number })
    })
}

fn describe(health: &Health, mut circle: Vec<Wait>) -> WorldError {
    let lowest = (0..circle.len()).min_by_key(|&index| circle[index].rank).unwrap_or(0);
    circle.rotate_left(lowest);
    let describe = health.groups.lock().first().map(|entry| entry.describe);
    let words = |&Wait { rank, call }: &Wait| match call {
        Call::OnHost { sequence } => {
            Operation::describe(&health.control.post(rank, sequence).operation.to_vec())
        }
        Call::OnGroup { word, .. } => describe.map_or("a group's call".into(), |describe| describe(word)),
        Call::StreamBarrier { .. } => "stream.barrier()".into(),
    };
    let calls = circle.iter().take(MAX_NAMED).map(words).collect();
    WorldError::Deadlock { ranks: circle.iter().map(|wait| wait.rank).collect(), calls }
}
