//! The size of a job whose launcher speaks only PMIx. No variable has it, so Iris asks through libpmix.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::OnceLock;
use std::{env, process, ptr};

use libloading::Library;

use super::JobSize;

const LIBRARY: &str = "libpmix.so.2";

/// `PMIX_RANK_WILDCARD`: the job as a whole.
const WHOLE_JOB: u32 = u32::MAX - 1;

/// `PMIX_UINT32`
const UINT32: u16 = 14;

/// `pmix_proc_t`
#[repr(C)]
struct Process {
    namespace: [c_char; 256],
    rank: u32,
}

/// The start of a `pmix_value_t`.
#[repr(C)]
struct Value {
    kind: u16,
    data: Data,
}

#[repr(C, align(8))]
struct Data {
    uint32: u32,
}

type Init = unsafe extern "C" fn(*mut Process, *mut c_void, usize) -> c_int;
type Get =
    unsafe extern "C" fn(*const Process, *const c_char, *const c_void, usize, *mut *mut Value) -> c_int;
type Finalize = unsafe extern "C" fn(*const c_void, usize) -> c_int;

/// The function that ends the session, and the process that opened it. A forked child must not end it.
static SESSION: OnceLock<(Finalize, u32)> = OnceLock::new();

/// Asks the server only once in a process.
pub(super) fn job_size() -> Result<JobSize, String> {
    static SIZE: OnceLock<Result<JobSize, String>> = OnceLock::new();
    SIZE.get_or_init(ask).clone()
}

/// The session stays open until the process exits, because MPI cannot start after one has ended.
fn ask() -> Result<JobSize, String> {
    if !env::vars_os().any(|(name, _)| name.as_encoded_bytes().starts_with(b"PMIX_SERVER_URI")) {
        return Err("no PMIX_SERVER_URI variable names a server to ask".into());
    }
    // SAFETY: the library is trusted as MPI's is, is never unloaded, and its header gives the functions these types.
    let functions = unsafe {
        Library::new(LIBRARY).map(|library| &*Box::leak(Box::new(library))).and_then(|library| {
            let (init, get) = (*library.get::<Init>("PMIx_Init")?, *library.get::<Get>("PMIx_Get")?);
            Ok((init, get, *library.get::<Finalize>("PMIx_Finalize")?))
        })
    };
    let (init, get, finalize) = functions.map_err(|error| {
        let cause = std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string);
        format!("cannot load {LIBRARY}, whose folder LD_LIBRARY_PATH can name: {cause}")
    })?;

    let mut job = Process { namespace: [0; _], rank: 0 };
    // SAFETY: `PMIx_Init` fills in `job`, and is given no options.
    match unsafe { init(&mut job, ptr::null_mut(), 0) } {
        0 => job.rank = WHOLE_JOB,
        status => return Err(format!("the PMIx server cannot be reached (PMIx_Init gave {status})")),
    }
    SESSION.get_or_init(|| (finalize, process::id()));
    // SAFETY: the handler may run at any time from now on. If this fails, the launcher reports the open session.
    unsafe { libc::atexit(end_session) };

    let number = |key: &CStr| {
        let mut value = ptr::null_mut();
        // SAFETY: `value` stays null, or points to a value of the kind that it states. It is never freed.
        let number = unsafe {
            let status = get(&job, key.as_ptr(), ptr::null(), 0, &mut value);
            let found = value.as_ref().filter(|value| status == 0 && value.kind == UINT32);
            found.map(|value| value.data.uint32 as usize)
        };
        number.ok_or_else(|| format!("the PMIx server does not give {key:?}"))
    };
    Ok(JobSize {
        ranks: number(c"pmix.job.size")?,
        local_ranks: Some(number(c"pmix.local.size")?),
        hosts: None,
    })
}

extern "C" fn end_session() {
    if let Some((finalize, _)) = SESSION.get().filter(|(_, opener)| *opener == process::id()) {
        // SAFETY: the session is open, and this is given no options.
        unsafe { finalize(ptr::null(), 0) };
    }
}
