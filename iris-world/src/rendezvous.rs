//! How the processes of one host meet: each connects to the host's first rank, and gets the control block from it.
//!
//! The socket is an abstract Unix one, so it has no file and ends with its process. In this module ranks are numbered
//! within their host, so the first is rank 0.

use std::convert::Infallible;
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::time::Duration;

use iris_base::{Deadline, MAX_SLEEP, Pace, Stopwatch, name_ranks};
use iris_ir::abi::MAX_RANKS;
use iris_observe::log::Origin;
use itertools::Itertools;
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{self, SocketAddrUnix};
use serde::{Deserialize, Serialize};

use crate::control::Control;
use crate::deadline::warn_if_due;
use crate::error::WorldError;
use crate::ids::{JobId, PROTOCOL, random_id};
use crate::job::check_not_exited;
use crate::launcher::{Placement, likely_cause_of_absence};
use crate::link::{self, Link};

/// The most connections that may stay silent at once. Past that the oldest is closed, and a rank connects again.
const MAX_ANONYMOUS: usize = MAX_RANKS;

/// How long past its own deadline a rank waits for rank 0 to say who is missing.
const ANSWER_GRACE: Duration = Duration::from_millis(500);

/// How long rank 0 stays, after the start has failed, to tell the ranks that are still on their way.
const LINGER: Duration = Duration::from_millis(500);

/// The longest pause between two attempts to connect to rank 0.
const RETRY_WITHIN: Duration = Duration::from_millis(10);

#[derive(Serialize, Deserialize)]
struct Hello {
    job: JobId,
    protocol: String,
    rank: usize,
    world_size: usize,
    /// How much longer this rank will wait.
    patience: Duration,
}

/// The world's id, with the control block's descriptor attached, or why there is no world.
type Answer = Result<u64, WorldError>;

/// The id of a new world, the host's control block, and this rank's links.
type Outcome = Result<(u64, Control, Vec<Link>), WorldError>;

/// Meets the other ranks of this host. `ranks` has the numbers of all of them in the world.
pub(crate) fn meet(placement: Placement, ranks: &[usize], purpose: &str, timeout: Duration) -> Outcome {
    let rendezvous = Rendezvous { placement, ranks, address: placement.job.address(purpose) };
    let deadline = &mut Deadline::after(timeout);
    if placement.rank == 0 { rendezvous.serve(deadline) } else { rendezvous.join(deadline) }
}

struct Rendezvous<'a> {
    placement: Placement,
    ranks: &'a [usize],
    address: SocketAddrUnix,
}

/// Rank 0's socket, and the connections that it has accepted.
struct Listener {
    socket: Link,
    /// The ranks that have come, indexed by rank less one.
    members: Vec<Option<Link>>,
    /// The connections that have not yet said who they are, oldest first.
    anonymous: Vec<Link>,
    /// When the least patient rank gives up, counted from the start of the rendezvous.
    give_up_at: Duration,
}

impl Rendezvous<'_> {
    /// Rank 0's part: waits for every other rank, then sends each the control block, or the reason why there is none.
    fn serve(&self, deadline: &mut Deadline) -> Outcome {
        let socket = Link::listen(&self.address).map_err(|error| match error.kind() {
            ErrorKind::AddrInUse => self.claimed_twice(0),
            _ => WorldError::system("listen for the other ranks")(error),
        })?;
        let members = self.ranks[1..].iter().map(|_| None).collect();
        let mut listener =
            Listener { socket, members, anonymous: Vec::new(), give_up_at: deadline.timeout() };
        let control = self.admit_all(&mut listener, deadline).and_then(|()| Control::create(self.ranks));
        let control = control.inspect_err(|failure| self.refuse_all(&mut listener, failure))?;
        drop(listener.socket);
        let (world_id, links) = (random_id(), listener.members.into_iter().flatten().collect_vec());
        for link in &links {
            // A rank that has died since it came is left for the watcher to report.
            if let Err(error) = link.send(&Answer::Ok(world_id), Some(control.descriptor()))
                && !link::is_closed(&error)
            {
                return Err(WorldError::system("answer a rank")(error));
            }
        }
        Ok((world_id, control, links))
    }

    fn admit_all(&self, listener: &mut Listener, deadline: &mut Deadline) -> Result<(), WorldError> {
        let mut next_check = Duration::ZERO;
        loop {
            let missing =
                listener.members.iter().positions(Option::is_none).map(|index| index + 1).collect_vec();
            if missing.is_empty() {
                return Ok(());
            }
            if deadline.waited() >= next_check {
                self.check_missing(&missing, deadline)?;
                next_check = deadline.waited() + MAX_SLEEP;
            }
            let limit = listener.give_up_at.checked_sub(deadline.waited());
            let limit = limit.ok_or_else(|| self.timed_out(&missing, deadline))?;
            if let Some((link, hello)) = self.next_hello(listener, limit)? {
                let give_up_at = deadline.waited().saturating_add(hello.patience);
                self.admit(listener, link, hello)?;
                listener.give_up_at = listener.give_up_at.min(give_up_at);
            }
        }
    }

    /// Tells the ranks that have come why there is no world, and then those that are on their way, which could
    /// otherwise only blame rank 0. A rank that has gone cannot be told, so errors are ignored.
    fn refuse_all(&self, listener: &mut Listener, failure: &WorldError) {
        let tell = |link: Link| _ = link.send(&Answer::Err(failure.clone()), None);
        let mut untold = listener.members.iter().filter(|member| member.is_none()).count();
        listener.members.drain(..).flatten().for_each(tell);
        let start = Stopwatch::start();
        while untold > 0
            && let Some(limit) = LINGER.checked_sub(start.elapsed())
            && let Ok(hello) = self.next_hello(listener, limit)
        {
            if let Some((link, _)) = hello {
                tell(link);
                untold -= 1;
            }
        }
    }

    /// Waits up to `limit` for an event, and returns a rank of this job if one has said who it is. Fails if a rank
    /// that has come dies.
    fn next_hello(
        &self,
        listener: &mut Listener,
        limit: Duration,
    ) -> Result<Option<(Link, Hello)>, WorldError> {
        let Listener { socket, members, anonymous, .. } = listener;
        let members =
            || self.ranks[1..].iter().zip(&*members).filter_map(|(&rank, link)| Some((rank, link.as_ref()?)));
        let readable = anonymous.iter().chain([&*socket]).map(|link| PollFd::new(link, PollFlags::IN));
        let mut events =
            members().map(|(_, link)| PollFd::new(link, PollFlags::RDHUP)).chain(readable).collect_vec();
        link::wait_for_any(&mut events, limit.min(MAX_SLEEP))
            .map_err(WorldError::system("wait for the other ranks"))?;
        if let Some(((rank, _), _)) = members().zip(&events).find(|(_, event)| !event.revents().is_empty()) {
            return Err(WorldError::Died { rank });
        }

        if anonymous.len() > MAX_ANONYMOUS {
            anonymous.remove(0);
        }
        match net::accept_with(socket, link::FLAGS).map(Link) {
            Ok(link) if link.is_same_user() => anonymous.push(link),
            Ok(_) | Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => {}
            Err(Errno::MFILE) if !anonymous.is_empty() => drop(anonymous.remove(0)),
            Err(error) => return Err(WorldError::system("accept a rank's connection")(error)),
        }
        for index in (0..anonymous.len()).rev() {
            match anonymous[index].receive::<Hello>() {
                Ok((hello, _)) if hello.job == self.placement.job => {
                    return Ok(Some((anonymous.remove(index), hello)));
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                // It is not one of this job's ranks, so it is closed with no answer.
                _ => drop(anonymous.remove(index)),
            }
        }
        Ok(None)
    }

    fn admit(&self, listener: &mut Listener, link: Link, hello: Hello) -> Result<(), WorldError> {
        let Hello { protocol, rank, world_size, .. } = hello;
        let expected = self.placement.world_size;
        let refusal = match listener.members.get_mut(rank.wrapping_sub(1)) {
            _ if protocol != PROTOCOL => WorldError::Start {
                reason: format!("rank 0 has Iris {PROTOCOL}, but rank {rank} has Iris {protocol}"),
            },
            _ if world_size != expected => WorldError::Start {
                reason: format!("rank 0 is in a world of {expected}, but rank {rank} in one of {world_size}"),
            },
            Some(member @ None) => {
                *member = Some(link);
                return Ok(());
            }
            _ => self.claimed_twice(rank),
        };
        // If the rank has gone already, there is nobody to tell.
        let _ = link.send(&Answer::Err(refusal.clone()), None);
        Err(refusal)
    }

    /// The part of every other rank: connects to rank 0, which may not be there yet, and awaits its answer.
    fn join(&self, deadline: &mut Deadline) -> Outcome {
        let mut has_hung_up = false;
        let attempt = || self.try_join(deadline, &mut has_hung_up).transpose();
        let Ok(outcome) = Pace::sleeping(RETRY_WITHIN).wait(attempt, |_| Ok::<_, Infallible>(()));
        let (world_id, descriptor, link) = outcome?;
        Ok((world_id, Control::map(descriptor.into(), self.ranks)?, vec![link]))
    }

    /// `None` if rank 0 is not listening yet, or has closed the connection with no answer.
    fn try_join(
        &self,
        deadline: &mut Deadline,
        has_hung_up: &mut bool,
    ) -> Result<Option<(u64, OwnedFd, Link)>, WorldError> {
        if let Some(link) = self.connect()? {
            match self.greet(&link, deadline) {
                Ok((Ok(world_id), Some(descriptor))) => return Ok(Some((world_id, descriptor, link))),
                Ok((Err(refusal), _)) => return Err(refusal),
                Err(error) if link::is_closed(&error) => *has_hung_up = true,
                Err(error) if error.kind() != ErrorKind::WouldBlock => {
                    return Err(WorldError::system("greet rank 0")(error));
                }
                _ => return Err(self.timed_out(&[0], deadline)),
            }
        } else if *has_hung_up {
            return Err(WorldError::Start { reason: "rank 0 died, or gave up, before it answered".into() });
        }
        self.check_missing(&[0], deadline)?;
        if deadline.has_passed(Duration::ZERO) { Err(self.timed_out(&[0], deadline)) } else { Ok(None) }
    }

    /// A connection to rank 0, or none if it is not listening.
    fn connect(&self) -> Result<Option<Link>, WorldError> {
        let link = Link::unconnected().map_err(WorldError::system("open a socket"))?;
        match net::connect(&link, &self.address) {
            Ok(()) if link.is_same_user() => Ok(Some(link)),
            Ok(()) => {
                Err(WorldError::Start { reason: "another user's process holds this job's address".into() })
            }
            Err(Errno::CONNREFUSED | Errno::AGAIN | Errno::INTR) => Ok(None),
            Err(error) => Err(WorldError::system("connect to rank 0")(error)),
        }
    }

    /// Says who this rank is, and waits for the answer.
    fn greet(&self, link: &Link, deadline: &mut Deadline) -> io::Result<(Answer, Option<OwnedFd>)> {
        let Placement { job, rank, world_size, .. } = self.placement;
        let patience = deadline.timeout().saturating_sub(deadline.waited());
        link.send(&Hello { job, protocol: PROTOCOL.into(), rank, world_size, patience }, None)?;
        let mut event = [PollFd::new(link, PollFlags::IN)];
        while event[0].revents().is_empty() && !deadline.has_passed(ANSWER_GRACE) {
            warn_if_due(deadline, Origin::UNKNOWN, || {
                format!("rank {}, which is stopped or waits for others to reach init()", self.ranks[0])
            });
            link::wait_for_any(&mut event, MAX_SLEEP)?;
        }
        link.receive()
    }

    /// Fails if one of the `missing` ranks has exited, and warns once they are overdue.
    fn check_missing(&self, missing: &[usize], deadline: &mut Deadline) -> Result<(), WorldError> {
        missing.iter().try_for_each(|&rank| check_not_exited(self.placement.job, rank))?;
        warn_if_due(deadline, Origin::UNKNOWN, || {
            let cause = likely_cause_of_absence(self.placement.launcher);
            format!("{} to reach init() on this host{cause}", name_ranks(&self.in_world(missing)))
        });
        Ok(())
    }

    fn timed_out(&self, missing: &[usize], deadline: &Deadline) -> WorldError {
        let (missing, timeout) = (self.in_world(missing), deadline.timeout());
        WorldError::Timeout { missing, operation: "init()".into(), timeout }
    }

    fn in_world(&self, ranks: &[usize]) -> Vec<usize> {
        ranks.iter().map(|&rank| self.ranks[rank]).collect()
    }

    fn claimed_twice(&self, rank: usize) -> WorldError {
        let launcher = self.placement.launcher;
        WorldError::Start {
            reason: format!(
                "two processes are both rank {rank} of one {launcher} job; only one for each rank may call init"
            ),
        }
    }
}
