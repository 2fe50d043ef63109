//! The few calls of MPI that Iris makes. None blocks, since nothing could then end the wait.

mod library;

use std::ffi::{c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, ThreadId};

use mpi::ffi;
use mpi::raw::AsRaw;

use crate::error::WorldError;

type Result<T> = std::result::Result<T, WorldError>;

/// One of MPI's handles, which some libraries make a pointer.
#[derive(Clone, Copy)]
struct Handle<T>(T);

// SAFETY: a handle is only a name. `Communicator::is_usable_here` says which threads may call MPI with it.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

/// Iris's own copy of a communicator, on which errors are returned.
///
/// It is never freed. A rank that leaves does not wait for the others, so their notices may still be on the way.
/// Those would reach the next communicator that got the same number.
pub(crate) struct Communicator {
    raw: Handle<ffi::MPI_Comm>,
    /// The one thread that may call MPI, unless any may.
    thread: Option<ThreadId>,
    is_closed: AtomicBool,
}

/// An operation that has been started.
pub(crate) struct Request(Handle<ffi::MPI_Request>);

/// How a request ended.
pub(crate) enum Outcome {
    /// It succeeded. For a receive, this holds the length of the message.
    Done(usize),
    /// The message was longer than the room for it.
    Truncated,
}

/// A message that has arrived, and that no other receive can now take.
pub(crate) struct Arrival {
    raw: ffi::MPI_Message,
    pub from: usize,
    pub bytes: usize,
}

impl Communicator {
    /// Starts to copy the world's communicator, and MPI itself if the application has not.
    pub fn duplicate_world(timeout: std::time::Duration) -> Result<Duplicate> {
        library::start(timeout)?;
        Self::duplicate(&mpi::topology::SimpleCommunicator::world())
    }

    /// Starts to copy an application's communicator.
    pub fn duplicate(original: &impl AsRaw<Raw = ffi::MPI_Comm>) -> Result<Duplicate> {
        let refuse = |reason: &str| Err(WorldError::Start { reason: reason.into() });
        if !mpi::environment::is_initialized() || mpi::environment::is_finalized() {
            return refuse("MPI is not running: it has not been initialised, or has been finalised");
        }
        // SAFETY: MPI is running, and any thread may ask these.
        let (level, is_main) = unsafe {
            (output(|out| ffi::MPI_Query_thread(out))?, output(|out| ffi::MPI_Is_thread_main(out))?)
        };
        let level = mpi::Threading::from(level);
        if level < mpi::Threading::Serialized && is_main == 0 {
            return refuse("MPI was initialised for one thread, and this is another");
        }
        // SAFETY: this thread may call MPI, and the communicator is borrowed.
        if unsafe { output(|out| ffi::MPI_Comm_test_inter(original.as_raw(), out)) }? != 0 {
            return refuse("the communicator is an intercommunicator; merge it first");
        }
        let copy = Box::into_raw(Box::new(original.as_raw()));
        // SAFETY: as above. The copy's place stays until the request has ended.
        let request = unsafe { start(|request| ffi::MPI_Comm_idup(original.as_raw(), copy, request)) }?;
        let thread = (level < mpi::Threading::Multiple).then(|| thread::current().id());
        Ok(Duplicate { copy, request, thread })
    }

    /// Whether this thread may call MPI now. Every other method needs that.
    pub fn is_usable_here(&self) -> bool {
        !self.is_closed.load(Relaxed) && self.thread.is_none_or(|thread| thread == thread::current().id())
    }

    pub fn takes_any_thread(&self) -> bool {
        self.thread.is_none()
    }

    /// Forbids further calls, because MPI is about to end.
    pub fn close(&self) {
        self.is_closed.store(true, Relaxed);
    }

    /// Has the launcher end the job.
    pub fn abort(&self) {
        // SAFETY: the communicator is never freed.
        unsafe { ffi::MPI_Abort(self.raw.0, 1) };
    }

    /// This process's rank, and the number of ranks.
    pub fn rank_and_size(&self) -> Result<(usize, usize)> {
        // SAFETY: the communicator is never freed.
        let [rank, size] =
            [ffi::MPI_Comm_rank, ffi::MPI_Comm_size].map(|ask| unsafe { output(|out| ask(self.raw.0, out)) });
        Ok((rank? as usize, size? as usize))
    }

    pub fn max_tag(&self) -> Result<usize> {
        /// What the standard promises.
        const MIN_TAG_BOUND: usize = 32_767;
        let mut value: *const c_int = ptr::null();
        // SAFETY: the attribute is a pointer to an integer that lives as long as MPI.
        unsafe {
            let (world, key) = (ffi::RSMPI_COMM_WORLD, ffi::MPI_TAG_UB as c_int);
            let found = output(|found| ffi::MPI_Comm_get_attr(world, key, (&raw mut value).cast(), found))?;
            Ok(if found == 0 { MIN_TAG_BOUND } else { *value as usize })
        }
    }

    /// With `is_confirmed`, the request ends only once the peer has taken the message.
    ///
    /// # Safety
    /// `bytes` must stay readable until the request has ended.
    pub unsafe fn send(
        &self,
        bytes: *const [u8],
        to: usize,
        tag: usize,
        is_confirmed: bool,
    ) -> Result<Request> {
        let send = if is_confirmed { ffi::MPI_Issend } else { ffi::MPI_Isend };
        let (count, to, tag) = (count(bytes)?, to as c_int, tag as c_int);
        // SAFETY: the caller keeps the memory valid until the request has ended.
        unsafe {
            start(|request| send(bytes.cast(), count, ffi::RSMPI_UINT8_T, to, tag, self.raw.0, request))
        }
    }

    /// # Safety
    /// `room` must stay writable until the request has ended.
    pub unsafe fn receive(&self, room: *mut [u8], from: usize, tag: usize) -> Result<Request> {
        let (count, from, tag) = (count(room)?, from as c_int, tag as c_int);
        // SAFETY: the caller keeps the memory valid until the request has ended.
        unsafe {
            start(|request| {
                ffi::MPI_Irecv(room.cast(), count, ffi::RSMPI_UINT8_T, from, tag, self.raw.0, request)
            })
        }
    }

    /// The next message with `tag`, from one rank or from any, if it has begun to arrive.
    pub fn probe(&self, from: Option<usize>, tag: usize) -> Result<Option<Arrival>> {
        let (mut raw, mut status) = (MaybeUninit::uninit(), MaybeUninit::zeroed());
        // SAFETY: MPI fills both if it finds a message.
        unsafe {
            let (from, tag) = (from.map_or(ffi::RSMPI_ANY_SOURCE, |rank| rank as c_int), tag as c_int);
            if output(|found| {
                ffi::MPI_Improbe(from, tag, self.raw.0, found, raw.as_mut_ptr(), status.as_mut_ptr())
            })? == 0
            {
                return Ok(None);
            }
            let status = status.assume_init();
            Ok(Some(Arrival {
                raw: raw.assume_init(),
                from: status.MPI_SOURCE as usize,
                bytes: length(&status)?,
            }))
        }
    }

    /// # Safety
    /// `all` must have room for `own` from every rank. Both must stay valid until
    /// the request has ended.
    pub unsafe fn all_gather(&self, own: *const [u8], all: *mut [u8]) -> Result<Request> {
        let count = count(own)?;
        // SAFETY: the caller keeps the memory valid until the request has ended.
        unsafe {
            let byte = ffi::RSMPI_UINT8_T;
            start(|request| {
                ffi::MPI_Iallgather(own.cast(), count, byte, all.cast(), count, byte, self.raw.0, request)
            })
        }
    }

    pub fn barrier(&self) -> Result<Request> {
        // SAFETY: it touches no memory of the caller's.
        unsafe { start(|request| ffi::MPI_Ibarrier(self.raw.0, request)) }
    }

    /// Has `close` called when anyone finalises MPI, while MPI still works.
    pub fn before_finalize(&self, close: Box<dyn FnOnce() + Send>) -> Result<()> {
        type Close = Box<dyn FnOnce() + Send>;
        unsafe extern "C" fn delete(_: ffi::MPI_Comm, _: c_int, close: *mut c_void, _: *mut c_void) -> c_int {
            // SAFETY: it is the box from below, and MPI deletes an attribute once.
            (unsafe { Box::from_raw(close.cast::<Close>()) })();
            ffi::MPI_SUCCESS as c_int
        }
        unsafe extern "C" fn copy(
            _: ffi::MPI_Comm,
            _: c_int,
            _: *mut c_void,
            _: *mut c_void,
            _: *mut c_void,
            keep: *mut c_int,
        ) -> c_int {
            // SAFETY: MPI passes a place for the answer.
            unsafe { keep.write(0) };
            ffi::MPI_SUCCESS as c_int
        }
        // SAFETY: the callbacks suit the value. The first thing that `MPI_Finalize` does is to delete these attributes.
        unsafe {
            let key =
                output(|key| ffi::MPI_Comm_create_keyval(Some(copy), Some(delete), key, ptr::null_mut()))?;
            check(ffi::MPI_Comm_set_attr(ffi::RSMPI_COMM_SELF, key, Box::into_raw(Box::new(close)).cast()))
        }
    }

    /// Keeps Iris from calling `MPI_Finalize`, which the other ranks of a failed world may never reach.
    pub fn never_finalize(&self) {
        library::never_finalize();
    }
}

/// A communicator that is being copied.
pub(crate) struct Duplicate {
    /// Leaked, since MPI writes it at some time before the request ends, which may be never.
    copy: *mut ffi::MPI_Comm,
    request: Request,
    thread: Option<ThreadId>,
}

impl Duplicate {
    pub fn poll(&mut self) -> Result<Option<Communicator>> {
        if self.request.poll()?.is_none() {
            return Ok(None);
        }
        // SAFETY: the copy is complete.
        let raw = unsafe { *self.copy };
        // SAFETY: it is Iris's own, so the application's errors are handled as before.
        check(unsafe { ffi::MPI_Comm_set_errhandler(raw, ffi::RSMPI_ERRORS_RETURN) })?;
        Ok(Some(Communicator { raw: Handle(raw), thread: self.thread, is_closed: AtomicBool::new(false) }))
    }
}

impl Request {
    /// Lets MPI make progress on every request, and says how this one has ended, if it has.
    pub fn poll(&mut self) -> Result<Option<Outcome>> {
        let (mut is_done, mut status) = (0, MaybeUninit::zeroed());
        // SAFETY: the request is live, or null after it has ended. Zeros are a valid status.
        unsafe {
            match ffi::MPI_Test(&mut self.0.0, &mut is_done, status.as_mut_ptr()) {
                0 if is_done == 0 => Ok(None),
                0 => Ok(Some(Outcome::Done(length(status.assume_init_ref())?))),
                code if output(|class| ffi::MPI_Error_class(code, class))?
                    == ffi::MPI_ERR_TRUNCATE as c_int =>
                {
                    Ok(Some(Outcome::Truncated))
                }
                code => Err(error(code)),
            }
        }
    }
}

impl Arrival {
    /// # Safety
    /// `room` must stay writable until the request has ended.
    pub unsafe fn receive(mut self, room: *mut [u8]) -> Result<Request> {
        let count = count(room)?;
        // SAFETY: the caller keeps the memory valid until the request has ended.
        unsafe {
            start(|request| ffi::MPI_Imrecv(room.cast(), count, ffi::RSMPI_UINT8_T, &mut self.raw, request))
        }
    }
}

fn count(bytes: *const [u8]) -> Result<c_int> {
    let too_long = |_| WorldError::Mpi { cause: format!("one message cannot hold {} bytes", bytes.len()) };
    bytes.len().try_into().map_err(too_long)
}

fn length(status: &ffi::MPI_Status) -> Result<usize> {
    // SAFETY: it only reads the status.
    Ok(unsafe { output(|count| ffi::MPI_Get_count(status, ffi::RSMPI_UINT8_T, count)) }? as usize)
}

/// # Safety
/// `call` must write its argument if it succeeds.
unsafe fn output<T>(call: impl FnOnce(*mut T) -> c_int) -> Result<T> {
    let mut value = MaybeUninit::uninit();
    check(call(value.as_mut_ptr()))?;
    // SAFETY: `call` succeeded, so it wrote the value.
    Ok(unsafe { value.assume_init() })
}

/// # Safety
/// As for [`output`].
unsafe fn start(call: impl FnOnce(*mut ffi::MPI_Request) -> c_int) -> Result<Request> {
    // SAFETY: the caller promises that `call` writes the request.
    Ok(Request(Handle(unsafe { output(call) }?)))
}

fn check(code: c_int) -> Result<()> {
    if code == ffi::MPI_SUCCESS as c_int { Ok(()) } else { Err(error(code)) }
}

#[cold]
fn error(code: c_int) -> WorldError {
    let (mut text, mut len) = ([0_u8; ffi::MPI_MAX_ERROR_STRING as usize], 0);
    // SAFETY: the buffer has the length that MPI asks for.
    unsafe { ffi::MPI_Error_string(code, text.as_mut_ptr().cast(), &mut len) };
    WorldError::Mpi { cause: format!("{} (code {code})", String::from_utf8_lossy(&text[..len as usize])) }
}
