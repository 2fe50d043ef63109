//! A connection between a host's first rank and another rank, which carries small messages and file descriptors.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::time::Duration;

use rustix::event::{PollFd, poll};
use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags,
    SendAncillaryBuffer, SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// The most bytes of a message.
pub(crate) const MAX_MESSAGE: usize = 8192;

/// No call on a link waits, and no child process inherits one.
pub(crate) const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// One end of a Unix socket that keeps message boundaries. It closes when its process dies, which is how
/// the other end learns of that.
#[derive(Debug)]
pub(crate) struct Link(pub(crate) OwnedFd);

impl Link {
    pub fn unconnected() -> io::Result<Self> {
        Ok(Self(net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)?))
    }

    /// A socket that accepts links at `address`.
    pub fn listen(address: &SocketAddrUnix) -> io::Result<Self> {
        let listener = Self::unconnected()?;
        net::bind(&listener, address)?;
        net::listen(&listener, libc::SOMAXCONN)?;
        Ok(listener)
    }

    pub fn pair() -> io::Result<(Self, Self)> {
        let (one, other) = net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)?;
        Ok((Self(one), Self(other)))
    }

    /// Whether the process at the other end is this user's.
    pub fn is_same_user(&self) -> bool {
        // Not rustix's call, whose result cannot hold the pid 0 of a peer in another PID namespace.
        let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
        let (socket, mut length) = (self.0.as_raw_fd(), size_of_val(&peer) as libc::socklen_t);
        // SAFETY: the option fills a `ucred`, and `length` is the size of this one.
        let status = unsafe {
            libc::getsockopt(socket, libc::SOL_SOCKET, libc::SO_PEERCRED, (&raw mut peer).cast(), &mut length)
        };
        status == 0 && peer.uid == rustix::process::geteuid().as_raw()
    }

    pub fn send(&self, message: &impl Serialize, descriptor: Option<BorrowedFd>) -> io::Result<()> {
        let bytes = postcard::to_stdvec(message).map_err(io::Error::other)?;
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut ancillary = SendAncillaryBuffer::new(&mut space);
        if descriptor.is_some() {
            ancillary.push(SendAncillaryMessage::ScmRights(descriptor.as_slice()));
        }
        net::sendmsg(self, &[IoSlice::new(&bytes)], &mut ancillary, SendFlags::NOSIGNAL)?;
        Ok(())
    }

    /// The next message, which must have arrived.
    pub fn receive<T: DeserializeOwned>(&self) -> io::Result<(T, Option<OwnedFd>)> {
        let mut bytes = [0; MAX_MESSAGE];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut ancillary = RecvAncillaryBuffer::new(&mut space);
        let received =
            net::recvmsg(self, &mut [IoSliceMut::new(&mut bytes)], &mut ancillary, RecvFlags::CMSG_CLOEXEC)?;
        if received.bytes == 0 {
            return Err(io::ErrorKind::ConnectionReset.into());
        }
        if received.flags.contains(ReturnFlags::CTRUNC) {
            // The kernel drops a descriptor for which the process has no room.
            return Err(Errno::MFILE.into());
        }
        let descriptor = ancillary.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
            _ => None,
        });
        Ok((postcard::from_bytes(&bytes[..received.bytes]).map_err(io::Error::other)?, descriptor))
    }
}

impl AsFd for Link {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Whether `error` means that the other end is gone.
pub(crate) fn is_closed(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset)
}

/// Returns after an event on any of `descriptors`, after a signal, or when `limit` has passed.
pub(crate) fn wait_for_any(descriptors: &mut [PollFd], limit: Duration) -> io::Result<()> {
    match poll(descriptors, limit.try_into().ok().as_ref()) {
        Ok(_) | Err(Errno::INTR) => Ok(()),
        Err(error) => Err(error.into()),
    }
}
