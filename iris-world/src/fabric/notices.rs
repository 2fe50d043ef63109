//! What ranks tell other hosts unasked: what the control block tells the ranks of one host.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::fabric::{Ticket, tag};
use super::message::Message;
use super::wait::pause;
use super::{Fabric, lock};
use crate::Stopwatch;
use crate::WorldError::{self, Died, Silent, Timeout};
use crate::log::{self, Origin};

/// In a world of up to this many ranks, one that leaves tells all. In a larger one it opens no connection for that.
const TELL_ALL_UP_TO: usize = 64;

/// How long a rank that has failed stays to pass that on, since its process may end next.
const LAST_WORDS: Duration = Duration::from_millis(200);

#[derive(Serialize, Deserialize)]
enum Notice {
    Failed(WorldError),
    Left,
    Waiting(LongWait),
}

/// A rank has waited long for the addressee's end of a message.
#[derive(Serialize, Deserialize)]
struct LongWait {
    ticket: Ticket,
    /// How many collective calls the rank had begun.
    calls: u64,
    operation: String,
}

#[derive(Default)]
pub(super) struct Notices {
    /// Those that this rank could not yet send, because only another thread may call MPI.
    unsent: Vec<(usize, Vec<u8>)>,
    sending: Vec<Message<Vec<u8>>>,
    arriving: Vec<Message<Vec<u8>>>,
    /// The first that this rank announced or heard.
    failure: Option<WorldError>,
    has_left: bool,
    /// When this rank heard that each had left.
    departures: HashMap<usize, Instant>,
    long_waits: HashMap<usize, LongWait>,
}

impl Notices {
    fn queue(&mut self, notice: &Notice, ranks: impl Iterator<Item = usize>) {
        let encoded = postcard::to_stdvec(notice).unwrap_or_default();
        self.unsent.extend(ranks.map(|rank| (rank, encoded.clone())));
    }

    /// A notice that MPI refuses is lost: its addressee is dead, or will time out.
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
    pub(crate) fn listen(&self) -> Option<WorldError> {
        let mut notices = lock(&self.notices);
        if self.communicator.is_usable_here() {
            notices.exchange(self);
        }
        notices.failure.clone()
    }

    /// The world has ended. The first rank of a host to know passes that on, unless it came from another host.
    pub fn fail(&self, failure: &WorldError, is_first: bool) {
        self.communicator.give_up();
        let mut notices = lock(&self.notices);
        if notices.failure.is_none() {
            notices.failure = Some(failure.clone());
            if is_first {
                notices.queue(&Notice::Failed(failure.clone()), self.distant_ranks());
                self.flush(&mut notices);
            }
        }
    }

    fn flush(&self, notices: &mut Notices) {
        let start = Instant::now();
        while self.communicator.is_usable_here() && start.elapsed() < LAST_WORDS {
            notices.exchange(self);
            if notices.sending.is_empty() {
                break;
            }
            pause(start.elapsed());
        }
    }

    /// Tells those who could wait for this rank that it will make no more calls.
    pub fn leave(&self) {
        let mut notices = lock(&self.notices);
        self.say_goodbye(&mut notices);
        if !notices.unsent.is_empty() {
            self.flush(&mut notices);
        }
    }

    fn say_goodbye(&self, notices: &mut Notices) {
        if !std::mem::replace(&mut notices.has_left, true) && notices.failure.is_none() {
            let contacts = self.contacts();
            let may_wait = |&rank: &usize| contacts.len() <= TELL_ALL_UP_TO || contacts[rank];
            notices.queue(&Notice::Left, self.distant_ranks().filter(may_wait));
            if self.communicator.is_usable_here() {
                notices.exchange(self);
            }
        }
    }

    /// When this rank heard that `peer` had left.
    pub(super) fn departure(&self, peer: usize) -> Option<Instant> {
        lock(&self.notices).departures.get(&peer).copied()
    }

    pub(super) fn tell_of_long_wait(&self, peer: usize, ticket: Ticket, operation: String) {
        let wait = LongWait { ticket, calls: self.calls.load(Relaxed), operation };
        lock(&self.notices).queue(&Notice::Waiting(wait), [peer].into_iter());
    }

    /// A rank that cannot come to this thread's collective call, because it waits for this thread in another call.
    pub(crate) fn stranded_peer(&self) -> Option<(usize, String)> {
        let notices = lock(&self.notices);
        let is_stranded = |wait: &LongWait| wait.calls < self.calls.load(Relaxed) && self.owes(wait.ticket);
        let stranded = notices.long_waits.iter().filter(|(_, wait)| is_stranded(wait));
        stranded.map(|(&peer, wait)| (peer, wait.operation.clone())).min()
    }

    /// MPI must not end with messages unreceived. Once a rank's notices have all been taken it enters a barrier, so
    /// after that barrier there are none. Past the timeout, the waiting is left to MPI and its launcher.
    pub(super) fn close(&self) {
        let mut notices = lock(&self.notices);
        self.say_goodbye(&mut notices);
        self.communicator.close();
        if let Some(lost @ (Timeout { .. } | Silent { .. } | Died { .. })) = &notices.failure {
            log::error!(
                Origin::UNKNOWN,
                World,
                "ending the job, since MPI_Finalize could wait for ever: {lost}"
            );
            self.communicator.abort();
        }
        let (start, mut barrier) = (Stopwatch::start(), None);
        while notices.failure.is_none() && start.elapsed() < self.timeout {
            notices.exchange(self);
            if notices.sending.is_empty() {
                let request = barrier.get_or_insert_with(|| self.communicator.barrier());
                if !request.as_mut().is_ok_and(|request| matches!(request.poll(), Ok(None))) {
                    break;
                }
            }
            pause(start.elapsed());
        }
    }
}
