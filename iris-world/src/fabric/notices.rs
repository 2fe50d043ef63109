//! Notices: the unrequested messages in which a rank tells other hosts of a failure, its departure or a long wait.
//! They do between hosts what the control block does within one.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use iris_observe::log::{self, Origin};
use serde::{Deserialize, Serialize};

use super::{Fabric, Message, MessageId, tag};
use crate::error::WorldError::{self, Died, Silent, Timeout};

/// In a world of up to this many ranks, a rank that leaves tells all. In a larger one it tells only its contacts.
const MAX_RANKS_TO_TELL: usize = 64;

/// How long a rank that has failed or left waits for its notices to be taken, since its process may end next.
const MAX_FLUSH: Duration = Duration::from_millis(200);

#[derive(Serialize, Deserialize)]
enum Notice {
    Failed(WorldError),
    Left,
    Waiting(LongWait),
}

/// A rank has waited long for the addressee's end of a message.
#[derive(Serialize, Deserialize)]
struct LongWait {
    message: MessageId,
    /// How many collective calls the rank had begun.
    calls: u64,
    operation: String,
}

#[derive(Default)]
pub(super) struct Notices {
    /// The notices that this rank could not yet send, because only another thread may call MPI.
    unsent: Vec<(usize, Vec<u8>)>,
    sending: Vec<Message<Vec<u8>>>,
    arriving: Vec<Message<Vec<u8>>>,
    /// The first failure that this rank announced or heard.
    failure: Option<WorldError>,
    has_left: bool,
    /// When this rank heard that each rank had left.
    departures: HashMap<usize, Instant>,
    long_waits: HashMap<usize, LongWait>,
}

impl Notices {
    fn queue(&mut self, notice: &Notice, ranks: impl Iterator<Item = usize>) {
        let encoded = postcard::to_stdvec(notice).unwrap_or_default();
        self.unsent.extend(ranks.map(|rank| (rank, encoded.clone())));
    }

    /// Sends and receives what it can. A notice that MPI refuses is lost: its addressee is dead, or will time out.
    fn exchange(&mut self, fabric: &Fabric) {
        let mpi = &fabric.communicator;
        let send = |(to, bytes)| Message::send(mpi, bytes, to, tag::NOTICE, true).ok();
        self.sending.extend(self.unsent.drain(..).filter_map(send));
        self.sending.retain_mut(|message| matches!(message.poll(), Ok(None)));
        while let Ok(Some(arrival)) = mpi.probe(None, tag::NOTICE) {
            self.arriving.extend(Message::accept(arrival));
        }
        for mut message in std::mem::take(&mut self.arriving) {
            match message.poll().map(|bytes| bytes.map(|bytes| postcard::from_bytes(&bytes))) {
                Ok(None) => self.arriving.push(message),
                Ok(Some(Ok(Notice::Failed(failure)))) => _ = self.failure.get_or_insert(failure),
                Ok(Some(Ok(Notice::Left))) => _ = self.departures.insert(message.peer, Instant::now()),
                Ok(Some(Ok(Notice::Waiting(wait)))) => _ = self.long_waits.insert(message.peer, wait),
                Ok(Some(Err(_))) | Err(_) => {}
            }
        }
    }
}

impl Fabric {
    /// Sends and takes in notices if this thread may, and gives the first failure that is known.
    pub fn poll_notices(&self) -> Option<WorldError> {
        let mut notices = self.notices.lock();
        if self.communicator.is_usable_here() {
            notices.exchange(self);
        }
        notices.failure.clone()
    }

    /// Records that the world has ended. The first rank of a host to know tells the other hosts, unless one told it.
    pub fn fail(&self, failure: &WorldError, is_first: bool) {
        self.communicator.never_finalize();
        let mut notices = self.notices.lock();
        if notices.failure.is_none() {
            notices.failure = Some(failure.clone());
            if is_first {
                notices.queue(&Notice::Failed(failure.clone()), self.remote_ranks());
                self.flush(&mut notices);
            }
        }
    }

    fn flush(&self, notices: &mut Notices) {
        if self.communicator.is_usable_here() {
            poll_at_most(MAX_FLUSH, || {
                notices.exchange(self);
                notices.sending.is_empty()
            });
        }
    }

    /// Tells those who could wait for this rank that it will make no more calls.
    pub fn leave(&self) {
        let mut notices = self.notices.lock();
        self.announce_departure(&mut notices);
        if !notices.unsent.is_empty() {
            self.flush(&mut notices);
        }
    }

    fn announce_departure(&self, notices: &mut Notices) {
        if !std::mem::replace(&mut notices.has_left, true) && notices.failure.is_none() {
            let contacts = self.contacts();
            let may_wait =
                |&rank: &usize| self.hosts.world_size() <= MAX_RANKS_TO_TELL || contacts.contains(&rank);
            notices.queue(&Notice::Left, self.remote_ranks().filter(may_wait));
            if self.communicator.is_usable_here() {
                notices.exchange(self);
            }
        }
    }

    /// When this rank heard that `peer` had left.
    pub fn departure(&self, peer: usize) -> Option<Instant> {
        self.notices.lock().departures.get(&peer).copied()
    }

    pub fn tell_of_long_wait(&self, peer: usize, message: MessageId, operation: String) {
        let wait = LongWait { message, calls: self.calls(), operation };
        self.notices.lock().queue(&Notice::Waiting(wait), [peer].into_iter());
    }

    /// A rank that cannot come to this thread's collective call, and the call in which it waits for this thread.
    pub fn peer_blocked_on_this_thread(&self) -> Option<(usize, String)> {
        let notices = self.notices.lock();
        let is_blocked = |wait: &LongWait| wait.calls < self.calls() && self.must_start(wait.message);
        let blocked = notices.long_waits.iter().filter(|(_, wait)| is_blocked(wait));
        blocked.map(|(&peer, wait)| (peer, wait.operation.clone())).min()
    }

    /// Runs at the start of `MPI_Finalize`, which must find no message unreceived. A rank enters a barrier once its own
    /// notices have been taken, so none is left after the barrier. Past the timeout, MPI is left to do the waiting.
    pub(super) fn close(&self) {
        let mut notices = self.notices.lock();
        self.announce_departure(&mut notices);
        self.communicator.close();
        if let Some(lost @ (Timeout { .. } | Silent { .. } | Died { .. })) = &notices.failure {
            log::error!(
                Origin::UNKNOWN,
                World,
                "ending the job, since MPI_Finalize could wait for ever: {lost}"
            );
            self.communicator.abort();
        }
        if notices.failure.is_some() {
            return;
        }
        let mut barrier = None;
        poll_at_most(self.timeout, || {
            notices.exchange(self);
            let has_passed_barrier = notices.sending.is_empty() && {
                let request = barrier.get_or_insert_with(|| self.communicator.barrier());
                !request.as_mut().is_ok_and(|request| matches!(request.poll(), Ok(None)))
            };
            has_passed_barrier || notices.failure.is_some()
        });
    }
}

fn poll_at_most(limit: Duration, mut is_done: impl FnMut() -> bool) {
    let _ =
        super::wait(|| Ok(is_done().then_some(())), |waited| if waited < limit { Ok(()) } else { Err(()) });
}
