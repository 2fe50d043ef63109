//! NCCL's collectives on Iris's stream and buffers.

use std::ffi::{CStr, c_char, c_int, c_void};

use iris::prelude::*;

use crate::calls::collective::{Collective, CollectiveCall, ROOT};
use crate::nvidia_library;

/// A value, or why NCCL cannot give it.
pub type Outcome<T = ()> = Result<T, String>;

type Status = c_int;
type Comm = *mut c_void;
type RawStream = *mut c_void;

const SUM: c_int = 0;
const BFLOAT16: c_int = 9;

#[repr(C)]
struct UniqueId([u8; 128]);

/// Declares the functions of nccl.h that are used.
macro_rules! functions {
    ($($name:ident($($parameter:ty),*) -> $result:ty;)*) => {
        #[allow(non_snake_case)]
        struct Functions {
            $($name: unsafe extern "C" fn($($parameter),*) -> $result,)*
        }

        impl Functions {
            fn load() -> Outcome<Self> {
                let library = nvidia_library::open(&["libnccl.so.2"])?;
                Ok(Self {$(
                    // SAFETY: the signature is that of nccl.h.
                    $name: *unsafe { library.get(stringify!($name)) }
                        .map_err(|_| concat!("libnccl has no ", stringify!($name)))?,
                )*})
            }
        }
    };
}

functions! {
    ncclGetVersion(*mut c_int) -> Status;
    ncclGetErrorString(Status) -> *const c_char;
    ncclGetLastError(Comm) -> *const c_char;
    ncclGetUniqueId(*mut UniqueId) -> Status;
    ncclCommInitRank(*mut Comm, c_int, UniqueId, c_int) -> Status;
    ncclCommDestroy(Comm) -> Status;
    ncclGroupStart() -> Status;
    ncclGroupEnd() -> Status;
    ncclAllReduce(*const bf16, *mut bf16, usize, c_int, c_int, Comm, RawStream) -> Status;
    ncclReduceScatter(*const bf16, *mut bf16, usize, c_int, c_int, Comm, RawStream) -> Status;
    ncclAllGather(*const bf16, *mut bf16, usize, c_int, Comm, RawStream) -> Status;
    ncclBroadcast(*const bf16, *mut bf16, usize, c_int, c_int, Comm, RawStream) -> Status;
    ncclReduce(*const bf16, *mut bf16, usize, c_int, c_int, c_int, Comm, RawStream) -> Status;
    ncclSend(*const bf16, usize, c_int, c_int, Comm, RawStream) -> Status;
    ncclRecv(*mut bf16, usize, c_int, c_int, Comm, RawStream) -> Status;
}

impl Functions {
    fn check(&self, call: &str, status: Status) -> Outcome {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: both give C strings, and the second ignores its argument.
        let [kind, details] = unsafe {
            [(self.ncclGetErrorString)(status), (self.ncclGetLastError)(std::ptr::null_mut())]
                .map(|text| CStr::from_ptr(text).to_string_lossy())
        };
        Err(format!("NCCL refuses {call}: {kind}. {details}").trim_end().into())
    }

    fn unique_id(&self) -> Outcome<Vec<u8>> {
        let mut id = UniqueId([0; _]);
        // SAFETY: the call writes one id.
        self.check("ncclGetUniqueId", unsafe { (self.ncclGetUniqueId)(&raw mut id) }).map(|()| id.0.into())
    }
}

/// Gives every rank the first failure of any rank, so that all take the same path. It is collective.
pub fn on_all_ranks<T>(ctx: &Context, outcome: Outcome<T>) -> iris::Result<Outcome<T>> {
    let failures = ctx.all_gather(outcome.as_ref().err().cloned())?;
    Ok(failures.into_iter().flatten().next().map_or(outcome, Err))
}

/// A communicator of the whole world.
pub struct Nccl {
    functions: Functions,
    comm: Comm,
    stream: RawStream,
    own: usize,
}

impl Nccl {
    /// Every rank calls it, and all get the same failure. Iris has bound the rank's GPU to this thread.
    pub fn open(ctx: &Context) -> iris::Result<Outcome<Self>> {
        let loaded = Functions::load().map_err(|reason| format!("NCCL is absent: {reason}"));
        let functions = match on_all_ranks(ctx, loaded)? {
            Ok(functions) => functions,
            Err(reason) => return Ok(Err(reason)),
        };
        let own = ctx.rank().index();
        let id =
            ctx.broadcast(if own == 0 { functions.unique_id() } else { Ok(Vec::new()) }, Rank::new(0))?;
        let mut comm = std::ptr::null_mut();
        let joined = id.and_then(|id| {
            let id = UniqueId(id.try_into().expect("rank 0 has sent a whole id"));
            // SAFETY: the call writes one handle.
            let status = unsafe {
                (functions.ncclCommInitRank)(&raw mut comm, ctx.world_size() as c_int, id, own as c_int)
            };
            functions.check("ncclCommInitRank", status)
        });
        let stream = ctx.default_stream().as_raw().expect("the stream is a GPU's").cast();
        Ok(on_all_ranks(ctx, joined)?.map(|()| Self { functions, comm, stream, own }))
    }

    /// Such as 2.27.3.
    pub fn version(&self) -> String {
        let mut code = 0;
        // SAFETY: the call writes one number.
        unsafe { (self.functions.ncclGetVersion)(&raw mut code) };
        format!("{}.{}.{}", code / 10_000, code / 100 % 100, code % 100)
    }

    /// Queues the collective of `call`, on its buffers.
    pub fn queue(&self, call: &CollectiveCall) -> Outcome {
        let (&Self { functions: ref nccl, comm, stream, own }, layout) = (self, call.layout);
        let (src, dst, len, root, ranks) =
            (call.src.as_ptr(), call.dst.as_ptr(), layout.len, ROOT as c_int, layout.ranks);
        // SAFETY: the buffers have the lengths that the layout asks for, and the caller waits before it drops them.
        let status = unsafe {
            match layout.collective {
                Collective::AllReduce => (nccl.ncclAllReduce)(src, dst, len, BFLOAT16, SUM, comm, stream),
                Collective::ReduceScatter => {
                    (nccl.ncclReduceScatter)(src, dst, layout.block(), BFLOAT16, SUM, comm, stream)
                }
                Collective::AllGather => {
                    (nccl.ncclAllGather)(src, dst, layout.block(), BFLOAT16, comm, stream)
                }
                Collective::Broadcast => (nccl.ncclBroadcast)(src, dst, len, BFLOAT16, root, comm, stream),
                Collective::Reduce => (nccl.ncclReduce)(src, dst, len, BFLOAT16, SUM, root, comm, stream),
                Collective::AllToAll | Collective::AllToAllV => {
                    return self
                        .exchange(call, |peer| [layout.between(own, peer), layout.between(peer, own)]);
                }
                Collective::SendReceive => {
                    let len_if = |is_peer: bool| if is_peer { len } else { 0 };
                    return self.exchange(call, |peer| {
                        [peer == (own + 1) % ranks, own == (peer + 1) % ranks].map(len_if)
                    });
                }
                Collective::Send | Collective::Barrier => unreachable!("these are not compared"),
            }
        };
        nccl.check(&layout.collective.to_string(), status)
    }

    /// Sends to each peer and receives from it in one group, as nccl-tests does. The peers' blocks follow each other, and
    /// `lengths` gives those that are sent and received.
    fn exchange(&self, call: &CollectiveCall, lengths: impl Fn(usize) -> [usize; 2]) -> Outcome {
        let &Self { functions: ref nccl, comm, stream, .. } = self;
        let (mut src, mut dst) = (call.src.as_ptr(), call.dst.as_ptr());
        // SAFETY: the call takes no arguments.
        nccl.check("ncclGroupStart", unsafe { (nccl.ncclGroupStart)() })?;
        let queued = (0..call.layout.ranks).try_for_each(|peer| {
            let [sent, received] = lengths(peer);
            if sent > 0 {
                // SAFETY: the blocks are within the buffer, and the caller waits before it drops that.
                nccl.check("ncclSend", unsafe {
                    (nccl.ncclSend)(src, sent, BFLOAT16, peer as c_int, comm, stream)
                })?;
            }
            if received > 0 {
                // SAFETY: as above.
                nccl.check("ncclRecv", unsafe {
                    (nccl.ncclRecv)(dst, received, BFLOAT16, peer as c_int, comm, stream)
                })?;
            }
            (src, dst) = (src.wrapping_add(sent), dst.wrapping_add(received));
            Ok(())
        });
        // SAFETY: the call takes no arguments.
        queued.and(nccl.check("ncclGroupEnd", unsafe { (nccl.ncclGroupEnd)() }))
    }
}

impl Drop for Nccl {
    fn drop(&mut self) {
        // SAFETY: the communicator is not used again.
        unsafe { (self.functions.ncclCommDestroy)(self.comm) };
    }
}
