//! A stand-in for libnccl on the virtual GPU, which scripts/test-nccl builds on its own. Its ranks must be threads.
//!
//! With one rank it queues copies on the stream, as NCCL does, so they can be captured. With more, the data passes
//! through the host, and a capture is refused. Like NCCL, it refuses two ranks on one GPU. With `MOCK_NCCL_WRONG` set,
//! it receives nothing.

#![allow(non_snake_case, unsafe_op_in_unsafe_fn)]

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::ffi::{c_char, c_int};
use std::sync::{Condvar, Mutex};

#[link(name = "cuda")]
unsafe extern "C" {
    fn cuCtxGetDevice(gpu: &mut c_int) -> c_int;
    fn cuStreamIsCapturing(stream: usize, status: &mut c_int) -> c_int;
    fn cuStreamSynchronize(stream: usize) -> c_int;
    fn cuMemcpyDtoDAsync_v2(to: usize, from: usize, bytes: usize, stream: usize) -> c_int;
    fn cuMemcpyDtoHAsync_v2(to: *mut u16, from: usize, bytes: usize, stream: usize) -> c_int;
    fn cuMemcpyHtoDAsync_v2(to: usize, from: *const u16, bytes: usize, stream: usize) -> c_int;
}

const INVALID_USAGE: c_int = 5;
const SUM: c_int = 0;
const BFLOAT16: c_int = 9;

#[repr(C)]
#[derive(PartialEq)]
struct UniqueId([u8; 128]);

const ID: UniqueId = UniqueId([7; 128]);

/// The messages on their way, by sender and receiver.
static MAIL: Mutex<BTreeMap<[c_int; 2], VecDeque<Vec<u16>>>> = Mutex::new(BTreeMap::new());
static POSTED: Condvar = Condvar::new();

struct Comm {
    own: c_int,
    ranks: c_int,
    stream: usize,
}

/// Part of a buffer, and the rank at the other end.
#[derive(Clone, Copy)]
struct Part {
    address: usize,
    len: usize,
    peer: c_int,
}

thread_local! {
    /// The communicator, the sends and the receives of the open group.
    static GROUP: RefCell<(*mut Comm, Vec<Part>, Vec<Part>)> = RefCell::default();
}

impl Comm {
    fn post(&self, to: c_int, data: Vec<u16>) {
        MAIL.lock().unwrap().entry([self.own, to]).or_default().push_back(data);
        POSTED.notify_all();
    }

    fn take(&self, from: c_int) -> Vec<u16> {
        let mail = POSTED
            .wait_while(MAIL.lock().unwrap(), |mail| mail.entry([from, self.own]).or_default().is_empty());
        mail.unwrap().get_mut(&[from, self.own]).unwrap().pop_front().unwrap()
    }

    /// A part for each rank. Each is `stride` elements after the one before.
    fn each(&self, start: usize, len: usize, stride: usize) -> Vec<Part> {
        (0..self.ranks).map(|peer| Part { address: start + 2 * stride * peer as usize, len, peer }).collect()
    }

    /// Sends and receives. What is received at the same address is summed.
    unsafe fn exchange(&self, sends: &[Part], receives: &[Part]) -> c_int {
        if std::env::var_os("MOCK_NCCL_WRONG").is_some() {
            return 0;
        }
        if let (1, [from], [to]) = (self.ranks, sends, receives) {
            return cuMemcpyDtoDAsync_v2(to.address, from.address, 2 * to.len, self.stream);
        }
        let mut is_capturing = 0;
        cuStreamIsCapturing(self.stream, &mut is_capturing);
        if is_capturing != 0 {
            return INVALID_USAGE;
        }
        cuStreamSynchronize(self.stream);
        for &Part { address, len, peer } in sends {
            let mut data = vec![0; len];
            cuMemcpyDtoHAsync_v2(data.as_mut_ptr(), address, 2 * len, self.stream);
            cuStreamSynchronize(self.stream);
            self.post(peer, data);
        }
        let widen = |bits: u16| f32::from_bits(u32::from(bits) << 16);
        let add = |(a, b): (u16, u16)| ((widen(a) + widen(b)).to_bits() >> 16) as u16;
        for terms in receives.chunk_by(|a, b| a.address == b.address) {
            let data = terms.iter().map(|term| self.take(term.peer));
            let total = data.reduce(|a, b| a.into_iter().zip(b).map(add).collect()).unwrap();
            assert_eq!(total.len(), terms[0].len);
            cuMemcpyHtoDAsync_v2(terms[0].address, total.as_ptr(), 2 * total.len(), self.stream);
            cuStreamSynchronize(self.stream);
        }
        0
    }
}

/// Checks the arguments that every call on a stream has.
fn enter(comm: &mut Comm, dtype: c_int, op: c_int, stream: usize) -> &mut Comm {
    assert_eq!([dtype, op], [BFLOAT16, SUM]);
    comm.stream = stream;
    comm
}

/// Defines functions that give a status.
macro_rules! export {
    ($($name:ident($($parameters:tt)*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($parameters)*) -> c_int $body
    )*};
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetErrorString(_status: c_int) -> *const c_char {
    c"invalid usage".as_ptr()
}

#[unsafe(no_mangle)]
extern "C" fn ncclGetLastError(_comm: usize) -> *const c_char {
    c"The mock takes one rank on each GPU, and captures only one rank".as_ptr()
}

export! {
    ncclGetVersion(version: &mut c_int) { *version = 29_901; 0 }
    ncclGetUniqueId(id: &mut UniqueId) { *id = ID; 0 }
    ncclCommInitRank(out: *mut Box<Comm>, ranks: c_int, id: UniqueId, own: c_int) {
        assert!(id == ID);
        let (comm, mut gpu) = (Comm { own, ranks, stream: 0 }, 0);
        cuCtxGetDevice(&mut gpu);
        (0..ranks).for_each(|peer| comm.post(peer, vec![gpu as u16]));
        if (0..ranks).map(|peer| comm.take(peer)).collect::<std::collections::BTreeSet<_>>().len() < ranks as usize {
            return INVALID_USAGE;
        }
        out.write(Box::new(comm));
        0
    }
    ncclCommDestroy(_comm: Box<Comm>) { 0 }

    ncclAllReduce(src: usize, dst: usize, len: usize, dtype: c_int, op: c_int, comm: &mut Comm, stream: usize) {
        let comm = enter(comm, dtype, op, stream);
        comm.exchange(&comm.each(src, len, 0), &comm.each(dst, len, 0))
    }
    ncclReduceScatter(src: usize, dst: usize, len: usize, dtype: c_int, op: c_int, comm: &mut Comm, stream: usize) {
        let comm = enter(comm, dtype, op, stream);
        comm.exchange(&comm.each(src, len, len), &comm.each(dst, len, 0))
    }
    ncclAllGather(src: usize, dst: usize, len: usize, dtype: c_int, comm: &mut Comm, stream: usize) {
        let comm = enter(comm, dtype, SUM, stream);
        comm.exchange(&comm.each(src, len, 0), &comm.each(dst, len, len))
    }
    ncclBroadcast(src: usize, dst: usize, len: usize, dtype: c_int, root: c_int, comm: &mut Comm, stream: usize) {
        let comm = enter(comm, dtype, SUM, stream);
        let sends = if comm.own == root { comm.each(src, len, 0) } else { Vec::new() };
        comm.exchange(&sends, &[Part { address: dst, len, peer: root }])
    }
    ncclReduce(src: usize, dst: usize, len: usize, dtype: c_int, op: c_int, root: c_int, comm: &mut Comm, stream: usize) {
        let comm = enter(comm, dtype, op, stream);
        let receives = if comm.own == root { comm.each(dst, len, 0) } else { Vec::new() };
        comm.exchange(&[Part { address: src, len, peer: root }], &receives)
    }

    ncclGroupStart() { 0 }
    ncclSend(address: usize, len: usize, dtype: c_int, peer: c_int, comm: &mut Comm, stream: usize) {
        GROUP.with_borrow_mut(|group| group.1.push(Part { address, len, peer }));
        GROUP.with_borrow_mut(|group| group.0 = enter(comm, dtype, SUM, stream));
        0
    }
    ncclRecv(address: usize, len: usize, dtype: c_int, peer: c_int, comm: &mut Comm, stream: usize) {
        GROUP.with_borrow_mut(|group| group.2.push(Part { address, len, peer }));
        GROUP.with_borrow_mut(|group| group.0 = enter(comm, dtype, SUM, stream));
        0
    }
    ncclGroupEnd() {
        let (comm, sends, receives) = GROUP.take();
        comm.as_ref().map_or(0, |comm| comm.exchange(&sends, &receives))
    }
}
