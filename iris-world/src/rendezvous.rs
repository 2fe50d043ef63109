//! How the ranks of one host meet. Processes use an abstract Unix socket: it has no file, and ends with rank 0's process.

use std::os::fd::OwnedFd;
use std::thread;
use std::time::Duration;

use iris_ir::abi::MAX_RANKS;
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;
use rustix::net::{self, SocketAddrUnix};
use serde::{Deserialize, Serialize};

use super::control::Control;
use super::deadline::{Deadline, NAP, Stopwatch};
use super::departure::Departure;
use super::launcher::{JobId, Placement, likely_cause_of_absence};
use super::link::{self, Link};
use super::{WorldError, random_id};
use crate::log::Origin;
use iris_base::name_ranks;

/// Changes with the messages and the control block, so it is the version of Iris.
pub(super) const PROTOCOL: &str = env!("CARGO_PKG_VERSION");

/// The most connections that may stay silent at once. Past it the oldest is closed; a rank connects again.
const MAX_STRANGERS: usize = MAX_RANKS;

/// How long past its own deadline a rank waits for rank 0 to say who is missing.
const VERDICT_GRACE: Duration = Duration::from_millis(500);

/// How long rank 0 stays, after the start has failed, to tell the ranks that are still on their way.
const LINGER: Duration = Duration::from_millis(500);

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

/// Meets the other `ranks` of this host, `placement` being among those. Gives the id of a new world, their control
/// block and this rank's links.
pub(super) fn meet(
    placement: Placement,
    ranks: &[usize],
    purpose: &str,
    timeout: Duration,
) -> Result<(u64, Control, Vec<Link>), WorldError> {
    let (address, deadline) = (placement.job.address(purpose), Deadline::after(timeout));
    let mut meeting = Meeting { placement, ranks, address, deadline, timeout };
    let met = if placement.rank == 0 { meeting.host() } else { meeting.join() };
    met.map_err(|failure| match failure {
        WorldError::Died { rank } => WorldError::Died { rank: ranks[rank] },
        WorldError::Timeout { missing, operation, timeout } => WorldError::Timeout {
            missing: missing.into_iter().map(|place| ranks[place]).collect(),
            operation,
            timeout,
        },
        other => other,
    })
}

/// Here ranks are numbered within their host.
struct Meeting<'a> {
    placement: Placement,
    /// Their numbers in the world.
    ranks: &'a [usize],
    address: SocketAddrUnix,
    deadline: Deadline,
    timeout: Duration,
}

/// Rank 0's socket, and the connections that it has accepted.
struct Guests {
    listener: Link,
    /// Indexed by rank, less one.
    members: Vec<Option<Link>>,
    /// Those that have not yet said who they are, oldest first.
    strangers: Vec<Link>,
    /// When the least patient rank gives up, counted from the meeting's start.
    deadline: Duration,
}

impl Guests {
    /// Waits for a connection or a greeting. Fails if a rank that has come dies.
    fn wait_for_news(&self, limit: Duration) -> Result<(), WorldError> {
        let members = || (1..).zip(&self.members).filter_map(|(rank, link)| Some((rank, link.as_ref()?)));
        let talkers =
            self.strangers.iter().chain([&self.listener]).map(|link| PollFd::new(link, PollFlags::IN));
        let mut events: Vec<_> =
            members().map(|(_, link)| PollFd::new(link, PollFlags::RDHUP)).chain(talkers).collect();
        link::wait_for_any(&mut events, limit).map_err(WorldError::system("wait for the other ranks"))?;
        match members().zip(&events).find(|(_, event)| !event.revents().is_empty()) {
            Some(((rank, _), _)) => Err(WorldError::Died { rank }),
            None => Ok(()),
        }
    }
}

impl Meeting<'_> {
    /// Rank 0's part: waits for every other rank, then sends each the control block, or the reason why not.
    fn host(&mut self) -> Result<(u64, Control, Vec<Link>), WorldError> {
        let size = self.placement.world_size;
        let members = (1..size).map(|_| None).collect();
        let mut guests =
            Guests { listener: self.listen()?, members, strangers: Vec::new(), deadline: self.timeout };
        let control = match self.admit_all(&mut guests).and_then(|()| Control::create(self.ranks)) {
            Ok(control) => control,
            Err(failure) => {
                self.turn_all_away(guests, &failure);
                return Err(failure);
            }
        };
        drop(guests.listener);
        let (world_id, links): (_, Vec<_>) = (random_id(), guests.members.into_iter().flatten().collect());
        for link in &links {
            // The watcher reports a rank that has died since it came.
            if let Err(error) = link.send(&Answer::Ok(world_id), Some(control.descriptor()))
                && !link::is_closed(&error)
            {
                return Err(WorldError::system("answer a rank")(error));
            }
        }
        Ok((world_id, control, links))
    }

    fn admit_all(&mut self, guests: &mut Guests) -> Result<(), WorldError> {
        let mut next_look = Duration::ZERO;
        loop {
            let missing: Vec<_> =
                (1..=guests.members.len()).filter(|rank| guests.members[rank - 1].is_none()).collect();
            if missing.is_empty() {
                return Ok(());
            }
            if self.deadline.waited() >= next_look {
                missing.iter().try_for_each(|&rank| Departure::check(self.placement.job, rank))?;
                next_look = self.deadline.waited() + NAP;
            }
            let Some(limit) = guests.deadline.checked_sub(self.deadline.waited()) else {
                return Err(self.timed_out(missing));
            };
            self.warn_if_due(&missing);
            if let Some((link, hello)) = self.next_greeting(guests, limit)? {
                self.admit(guests, link, hello)?;
            }
        }
    }

    /// Tells the ranks that have come why there is no world, and then those that are on their way: they could
    /// otherwise only blame rank 0. A rank that has gone cannot be told, so errors are ignored.
    fn turn_all_away(&self, mut guests: Guests, failure: &WorldError) {
        let tell = |link: Link| _ = link.send(&Answer::Err(failure.clone()), None);
        let mut untold = guests.members.iter().filter(|member| member.is_none()).count();
        guests.members.drain(..).flatten().for_each(tell);
        let start = Stopwatch::start();
        while untold > 0
            && let Some(limit) = LINGER.checked_sub(start.elapsed())
            && let Ok(greeting) = self.next_greeting(&mut guests, limit)
        {
            if let Some((link, _)) = greeting {
                tell(link);
                untold -= 1;
            }
        }
    }

    /// Waits up to `limit` for something to happen, and gives a rank of this job if one has said who it is.
    fn next_greeting(
        &self,
        guests: &mut Guests,
        limit: Duration,
    ) -> Result<Option<(Link, Hello)>, WorldError> {
        guests.wait_for_news(limit.min(NAP))?;
        let Guests { listener, strangers, .. } = guests;
        if strangers.len() > MAX_STRANGERS {
            strangers.remove(0);
        }
        match net::accept_with(listener, link::FLAGS).map(Link) {
            Ok(stranger) if stranger.is_same_user() => strangers.push(stranger),
            Ok(_) | Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => {}
            Err(Errno::MFILE) if !strangers.is_empty() => drop(strangers.remove(0)),
            Err(error) => return Err(WorldError::system("accept a rank's connection")(error)),
        }
        for index in (0..strangers.len()).rev() {
            match strangers[index].receive::<Hello>() {
                Ok((hello, _)) if hello.job == self.placement.job => {
                    return Ok(Some((strangers.remove(index), hello)));
                }
                Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => {}
                // Not one of this job's ranks: it is closed with no answer.
                _ => drop(strangers.remove(index)),
            }
        }
        Ok(None)
    }

    fn listen(&self) -> Result<Link, WorldError> {
        let listener = Link::unconnected().map_err(WorldError::system("open a socket"))?;
        match net::bind(&listener, &self.address).and_then(|()| net::listen(&listener, 2 * MAX_RANKS as i32))
        {
            Err(Errno::ADDRINUSE) => Err(self.claimed_twice(0)),
            bound => bound.map(|()| listener).map_err(WorldError::system("listen for the other ranks")),
        }
    }

    fn admit(&self, guests: &mut Guests, link: Link, hello: Hello) -> Result<(), WorldError> {
        let Hello { protocol, rank, world_size, patience, .. } = hello;
        let expected = self.placement.world_size;
        let refusal = match guests.members.get_mut(rank.wrapping_sub(1)) {
            _ if protocol != PROTOCOL => WorldError::Start {
                reason: format!("rank 0 has Iris {PROTOCOL}, but rank {rank} has Iris {protocol}"),
            },
            _ if world_size != expected => WorldError::Start {
                reason: format!("rank 0 is in a world of {expected}, but rank {rank} in one of {world_size}"),
            },
            Some(place @ None) => {
                *place = Some(link);
                guests.deadline = guests.deadline.min(self.deadline.waited().saturating_add(patience));
                return Ok(());
            }
            _ => self.claimed_twice(rank),
        };
        // If it has gone already, there is nobody to tell.
        let _ = link.send(&Answer::Err(refusal.clone()), None);
        Err(refusal)
    }

    /// The part of every other rank: connects to rank 0, which may not be there yet, and awaits its answer.
    fn join(&mut self) -> Result<(u64, Control, Vec<Link>), WorldError> {
        let mut pause = Duration::from_micros(200);
        let mut has_hung_up = false;
        loop {
            if let Some(link) = self.connect()? {
                match self.greet(&link) {
                    Ok((Ok(world_id), Some(descriptor))) => {
                        return Ok((world_id, Control::map(descriptor, self.ranks)?, vec![link]));
                    }
                    Ok((Err(refusal), _)) => return Err(refusal),
                    Err(error) if link::is_closed(&error) => has_hung_up = true,
                    Err(error) if error.kind() != std::io::ErrorKind::WouldBlock => {
                        return Err(WorldError::system("greet rank 0")(error));
                    }
                    _ => return Err(self.timed_out(vec![0])),
                }
            } else if has_hung_up {
                let reason = "rank 0 died, or gave up, before it answered".into();
                return Err(WorldError::Start { reason });
            }
            Departure::check(self.placement.job, 0)?;
            self.warn_if_due(&[0]);
            if self.deadline.has_passed(Duration::ZERO) {
                return Err(self.timed_out(vec![0]));
            }
            thread::sleep(pause);
            pause = (pause * 2).min(Duration::from_millis(10));
        }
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

    fn greet(&mut self, link: &Link) -> std::io::Result<(Answer, Option<OwnedFd>)> {
        let Placement { job, rank, world_size, .. } = self.placement;
        let patience = self.timeout.saturating_sub(self.deadline.waited());
        link.send(&Hello { job, protocol: PROTOCOL.into(), rank, world_size, patience }, None)?;
        let mut event = [PollFd::new(link, PollFlags::IN)];
        while event[0].revents().is_empty() && !self.deadline.has_passed(VERDICT_GRACE) {
            let first = self.ranks[0];
            self.deadline.warn_if_due(Origin::UNKNOWN, || {
                format!("rank {first}, which is stopped or waits for others to reach init()")
            });
            link::wait_for_any(&mut event, NAP)?;
        }
        link.receive()
    }

    fn warn_if_due(&mut self, missing: &[usize]) {
        self.deadline.warn_if_due(Origin::UNKNOWN, || {
            let missing: Vec<_> = missing.iter().map(|&place| self.ranks[place]).collect();
            let cause = likely_cause_of_absence(self.placement.launcher);
            format!("{} to reach init() on this host{cause}", name_ranks(&missing))
        });
    }

    fn timed_out(&self, missing: Vec<usize>) -> WorldError {
        WorldError::Timeout { missing, operation: "init()".into(), timeout: self.timeout }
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
