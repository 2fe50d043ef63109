//! The size of a job that MPICH's `mpiexec -pmi-port` started. Only its PMI server knows it.

use std::ffi::c_int;
use std::io::{self, BufRead, BufReader, Write};
use std::net::TcpStream;
use std::sync::OnceLock;
use std::time::Duration;

use super::{JobSize, variable};

/// The server is on this host, and answers without waiting for other ranks.
const ANSWER_WITHIN: Duration = Duration::from_secs(60);

/// Asks the server only once in a process, since MPI may be running by the next `init`.
pub(super) fn job_size() -> Result<JobSize, String> {
    static SIZE: OnceLock<Result<JobSize, String>> = OnceLock::new();
    let find = || {
        if is_mpi_running() {
            return Err(
                "the application's MPI holds this rank's one connection to PMI_PORT. Call `init` first, use \
                        `init_with_communicator`, or leave out -pmi-port"
                    .into(),
            );
        }
        let [address, id] = ["PMI_PORT", "PMI_ID"].map(|name| variable(name).unwrap_or_default());
        let ranks =
            ask(&address, &id).map_err(|error| format!("PMI_PORT, {address}, gave no answer: {error}"))?;
        Ok(JobSize { ranks, local_ranks: None, hosts: None })
    };
    SIZE.get_or_init(find).clone()
}

/// Runs a whole session of the PMI-1 wire protocol. mpiexec kills a job that leaves a session unfinished, but lets MPI
/// start a new one afterwards.
fn ask(address: &str, id: &str) -> io::Result<usize> {
    let server = TcpStream::connect(address)?;
    server.set_read_timeout(Some(ANSWER_WITHIN))?;
    let send = |line: String| (&server).write_all(line.as_bytes());
    let mut lines = BufReader::new(&server).lines();
    let mut rest_of = |start: &str| loop {
        let line = lines.next().ok_or(io::ErrorKind::UnexpectedEof)??;
        if let Some(rest) = line.strip_prefix(start) {
            break io::Result::Ok(rest.trim().to_owned());
        }
    };
    send(format!("cmd=initack pmiid={id}\n"))?;
    let size = rest_of("cmd=set size=")?;
    rest_of("cmd=set debug=")?;
    send("cmd=finalize\n".into())?;
    rest_of("cmd=finalize_ack")?;
    size.parse().map_err(io::Error::other)
}

/// Whether the process has any MPI, with or without Iris's feature, and has started but not finalised it.
fn is_mpi_running() -> bool {
    let process = libloading::os::unix::Library::this();
    let holds = |name: &str| {
        let mut flag = 0;
        // SAFETY: the MPI standard gives both functions this type, and allows them at any time and on any thread.
        unsafe { process.get::<unsafe extern "C" fn(*mut c_int) -> c_int>(name).map(|ask| ask(&mut flag)) }
            .is_ok_and(|_| flag != 0)
    };
    holds("MPI_Initialized") && !holds("MPI_Finalized")
}
